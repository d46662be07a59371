// Reads weights in the layout of runtime/contract/quantized.py: the words of 16 rows lie side by
// side, so a lane is a row and nothing is ever summed across lanes.
#pragma once

#define CODE_PANEL 16
// How far reads are asked for in advance: enough to cover the wait for memory at full speed.
#define WORDS_AHEAD 48
#define SCALES_AHEAD 1536  // bytes

PLAN(Quantized, {
    i64 form, m, n, k;
    i64 zero, offsets, nested, scale_dtype;
    i64 lead, words, scales, blocks;  // in a row
    i64 block, block_words;
    i64 dtype, bias_dtype;  // bias_dtype is -1 without a bias
    i64 pairs, matrix_unit, block_m, block_n, block_k;
    i64 byte_dot, parts, tasks;  // for few rows; the parts of the depth are summed apart
    i64 adds;                    // whether there is an addend
});

// A form is how codes become values: NF4's table, 4, 5 or 6 bits less `zero`, or 8 signed bits.
// Each has its own loops, made by CASE(form).
#define NF4 0
#define EACH_FORM(CASE) CASE(NF4) CASE(4) CASE(5) CASE(6) CASE(8)

INLINE int codes_of_word(int form) { return form == 8 ? 4 : 8; }
INLINE int has_high_word(int form) { return form == 5 || form == 6; }
INLINE int low_words(int form) { return form == 5 ? 4 : form == 6 ? 2 : 1; }  // of a unit
INLINE int unit_words(int form) { return low_words(form) + has_high_word(form); }

static const float nf4_table[16] __attribute__((aligned(64))) = {
    -1.0f,
    -0.6961928009986877f,
    -0.5250730514526367f,
    -0.39491748809814453f,
    -0.28444138169288635f,
    -0.18477343022823334f,
    -0.09105003625154495f,
    0.0f,
    0.07958029955625534f,
    0.16093020141124725f,
    0.24611230194568634f,
    0.33791524171829224f,
    0.44070982933044434f,
    0.5626170039176941f,
    0.7229568362236023f,
    1.0f,
};

// LANES rows of the weight.
typedef struct {
    const float *words;
    const char *scales;
} PackedRows;

INLINE PackedRows packed_rows(const Quantized *q, char *const *weight, i64 row) {
    const i64 panel = row / CODE_PANEL * CODE_PANEL, lane = row % CODE_PANEL;
    return (PackedRows){(const float *)weight[0] + panel * q->words + lane,
                        weight[1] + (panel * q->scales + lane) * width_of(q->scale_dtype)};
}

INLINE void want_word(PackedRows rows, i64 word) {
    __builtin_prefetch(rows.words + (word + WORDS_AHEAD) * CODE_PANEL);
}

INLINE vu word_of(PackedRows rows, i64 word) {
    return (vu)held(load(rows.words + word * CODE_PANEL));
}

INLINE vf signed_byte(vu words, int i) {
    return __builtin_convertvector((vi)(words << (24 - 8 * i)) >> 24, vf);
}

INLINE vf factor_as(PackedRows rows, uint64_t i, i64 dtype, int nested) {
    const uint64_t number = nested ? i / 16 * 2 + i % 2 : i;
    const char *at = rows.scales + number * CODE_PANEL * width_of(dtype);
    __builtin_prefetch(at + SCALES_AHEAD);
    const vf value = load_as(at, dtype);
    return nested ? value * signed_byte(word_of(rows, i / 4), i % 4) : value;
}

INLINE vf factor_of(const Quantized *q, PackedRows rows, uint64_t i) {
    return factor_as(rows, i, q->scale_dtype, q->nested);
}

// The values of the codes. AVX-512 looks them all up: 32 floats, or 64 as bfloat16, which is exact
// for integers.
typedef struct {
    vf low, high;
} Table;

INLINE Table table_for(const Quantized *q, const int form, const int pairs) {
#if defined(AVX512)
    vf values[4];
    UNROLLED(i, 4) {
        const vi codes = lane_numbers() + (has_high_word(form) ? i * LANES : 0);
        values[i] =
            form == NF4 ? load(nf4_table) : __builtin_convertvector(codes - (int32_t)q->zero, vf);
    }
    if (!pairs && form != 6) return (Table){values[0], values[1]};
    vh halves[4];
    UNROLLED(i, 4) store_as(&halves[i], BF16, values[i]);
    return (Table){load(halves), load(halves + 2)};
#else
    return (Table){splat(q->zero)};
#endif
}

// Whether the codes are 4 bits that are their own values. On AVX2, a loop that is compiled for a
// Table of zeros then subtracts nothing.
INLINE int is_bare(const Quantized *q) { return LANES == 8 && q->form == 4 && q->zero == 0; }

// A word's codes, each at the bottom of a byte. Other bits lie above it, but for integers on AVX2.
typedef struct {
    vu even, odd;
} Codes;

INLINE vu with_high_nibbles(vu low, vu high) {
#if defined(AVX512)
    return (vu)_mm512_ternarylogic_epi32((__m512i)low, (__m512i)high, _mm512_set1_epi8(15), 0xe4);
#else
    return (low & 0x0f0f0f0f) | (high & 0xf0f0f0f0);
#endif
}

// `high` is the last word of the unit, shifted to line up with `words`.
INLINE Codes codes_of(vu words, vu high, const int form) {
#if defined(AVX2)
    const uint32_t high_bits = 0x10101010 * ((1 << form % 4) - 1);
    if (form != NF4 && form != 8)
        return (Codes){(words & 0x0f0f0f0f) | (high << 4 & high_bits),
                       (words >> 4 & 0x0f0f0f0f) | (high & high_bits)};
#endif
    if (!has_high_word(form)) return (Codes){words, words >> 4};
    return (Codes){with_high_nibbles(words, high << 4), with_high_nibbles(words >> 4, high)};
}

INLINE vu code_at(Codes codes, const int i) {
    return (i % 2 ? codes.odd : codes.even) >> i / 2 * 8;
}

// The value of code `i`, before its scale.
INLINE vf code_value(Table table, Codes codes, const int i, const int form) {
    if (form == 8) return signed_byte(codes.even, i);
    const vu code = code_at(codes, i);
#if defined(AVX512)
    if (form == 5) return _mm512_permutex2var_ps(table.low, (__m512i)code, table.high);
    if (form != 6) return _mm512_permutexvar_ps((__m512i)code, table.low);
    const vu upper = i < 4 ? code_at(codes, i % 2) << (16 - i / 2 * 8) : code_at(codes, i - 4);
    return (vf)_mm512_maskz_permutex2var_epi16(0xaaaaaaaa, (__m512i)table.low, (__m512i)upper,
                                               (__m512i)table.high);
#elif defined(AVX2)
    // A shuffle takes an inner byte in one instruction. An index with its top bit set gives zero.
    const vu bytes = i % 2 ? codes.odd : codes.even;
    const vu place = ((vu)lane_numbers() % 4 * 4 + i / 2) | 0x80808000;
    const vu inner = (vu)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)place);
    if (form != NF4)
        return __builtin_convertvector((vi)(i < 2 ? code & 255 : i < 6 ? inner : code), vf) -
               table.low;
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(nf4_table), (__m256i)code),
                            _mm256_permutevar8x32_ps(load(nf4_table + 8), (__m256i)code),
                            (vf)(codes.even << (28 - 4 * i)));
#else
    if (form != NF4) return __builtin_convertvector((vi)code & ((1 << form) - 1), vf) - table.low;
#if defined(NEON)
    const uint8_t *bytes = (const uint8_t *)nf4_table;
    const uint8x16x4_t all = {
        {vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)}};
    return (vf)vqtbl4q_u8(all, (uint8x16_t)((code & 15) * 0x04040404 + 0x03020100));
#else
    vf values;
    UNROLLED(lane, LANES) values[lane] = nf4_table[code[lane] & 15];
    return values;
#endif
#endif
}

// With `pairs`, the values of code `i` and of the one half a word above it, as two bfloat16.
INLINE vf code_values(Table table, Codes codes, const int i, const int form, const int pairs) {
#if defined(AVX512)
    if (pairs && form == 8)
        return (vf)((vu)signed_byte(codes.even, i) >> 16 | (vu)signed_byte(codes.even, i + 2));
    const __m512i code = (__m512i)code_at(codes, i);
    if (pairs && form == 6)
        return (vf)_mm512_permutex2var_epi16((__m512i)table.low, code, (__m512i)table.high);
    if (pairs) return (vf)_mm512_permutexvar_epi16(code, (__m512i)table.low);
#endif
    return code_value(table, codes, i, form);
}
