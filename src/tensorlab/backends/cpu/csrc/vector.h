// The vector types, and loading and storing them from every element type.
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#if defined(__clang__)  // given a count, it unrolls before inlining, when no length is known yet
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define UNROLLED(i, count) UNROLL for (int i = 0; (i) < (count); i++)
#define ROLLED _Pragma("GCC unroll 1")
#define CONVERT(x, type) __builtin_convertvector(x, type)

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));  // a comparison gives 0 or -1
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));
typedef uint8_t vb __attribute__((vector_size(LANES)));

#if LANES == 16
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define LANES_REVERSED 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#elif LANES == 8
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#define LANES_REVERSED 7, 6, 5, 4, 3, 2, 1, 0
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#else
#define LANE_NUMBERS 0, 1, 2, 3
#define LANES_REVERSED 3, 2, 1, 0
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#define EVEN_LANES 0, 2, 4, 6
#endif

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vi){__VA_ARGS__})
#endif

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 larger(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 parts_of(i64 total, i64 part) { return (total + part - 1) / part; }
INLINE i64 round_up(i64 value, i64 step) { return parts_of(value, step) * step; }

INLINE i64 width_of(i64 dtype) {
    static const uint8_t bytes[] = {[F32] = 4, [F16] = 2, [BF16] = 2, [I32] = 4, [U8] = 1,
                                    [I8] = 1,  [I16] = 2, [U32] = 4,  [I64] = 8, [F64] = 8};
    return LIKELY(dtype == F32) ? 4 : bytes[dtype];
}

INLINE vf splat(float x) { return x - (vf){0}; }  // unlike adding 0, this keeps the sign of -0
INLINE vi lane_numbers(void) { return (vi){LANE_NUMBERS}; }
INLINE vf pick(vi mask, vf a, vf b) { return (vf)((mask & (vi)a) | (~mask & (vi)b)); }
INLINE vf magnitude(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf with_sign(vf size, vf sign) { return (vf)((vi)size | ((vi)sign & INT32_MIN)); }

// `x` in its first `count` lanes, and `rest` in the others.
INLINE vf first_lanes(vf x, i64 count, float rest) {
    return LIKELY(count >= LANES) ? x : pick(lane_numbers() < (int32_t)count, x, splat(rest));
}

// These two give `b` if either is NaN.
INLINE vf greater_of(vf a, vf b) {
#if defined(AVX512)
    return _mm512_max_ps(a, b);
#elif defined(AVX2)
    return _mm256_max_ps(a, b);
#else
    return pick(a > b, a, b);
#endif
}

INLINE vf lesser_of(vf a, vf b) {
#if defined(AVX512)
    return _mm512_min_ps(a, b);
#elif defined(AVX2)
    return _mm256_min_ps(a, b);
#else
    return pick(a < b, a, b);
#endif
}

// These two propagate NaN.
INLINE vf maximum(vf a, vf b) { return pick(a != a, a, greater_of(a, b)); }
INLINE vf minimum(vf a, vf b) { return pick(a != a, a, lesser_of(a, b)); }

INLINE float lane_sum(vf x) {
#if defined(AVX512)
    return _mm512_reduce_add_ps(x);
#elif defined(AVX2)
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    return (half[0] + half[2]) + (half[1] + half[3]);
#else
    return (x[0] + x[2]) + (x[1] + x[3]);
#endif
}

// Bit i is set if lane i of the comparison's result is.
INLINE uint32_t lane_bits(vi mask) {
#if defined(AVX2)
    return _mm256_movemask_ps((vf)mask);
#else
    vi bits = mask & (((vi){0} + 1) << lane_numbers());
    UNROLL for (int n = LANES; n > 1; n /= 2) bits =
        SHUFFLE(bits, bits, ZIP_LOW) | SHUFFLE(bits, bits, ZIP_HIGH);
    return bits[0];
#endif
}

INLINE int all_lanes(vi mask) { return lane_bits(mask) == (1u << LANES) - 1; }

INLINE float lane_maximum(vf x) {
    UNROLL for (int n = LANES; n > 1; n /= 2) x =
        maximum(SHUFFLE(x, x, ZIP_LOW), SHUFFLE(x, x, ZIP_HIGH));
    return x[0];
}

INLINE void transpose(vf rows[LANES]) {
#if defined(AVX2)  // a zip across the two halves of a register would take three instructions
    vf pairs[LANES], fours[LANES];
    UNROLLED(i, 4) {
        pairs[2 * i] = _mm256_unpacklo_ps(rows[2 * i], rows[2 * i + 1]);
        pairs[2 * i + 1] = _mm256_unpackhi_ps(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLLED(i, 4) {
        const vf a = pairs[i / 2 * 4 + i % 2], b = pairs[i / 2 * 4 + i % 2 + 2];
        fours[2 * i] = _mm256_shuffle_ps(a, b, 0x44);
        fours[2 * i + 1] = _mm256_shuffle_ps(a, b, 0xee);
    }
    UNROLLED(i, 4) {
        rows[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
#else
    UNROLL for (int n = LANES; n > 1; n /= 2) {
        vf zipped[LANES];
        UNROLLED(i, LANES / 2) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_HIGH);
        }
        UNROLLED(i, LANES) rows[i] = zipped[i];
    }
#endif
}

// A sum that does not drift: float lanes for a few steps at a time, then a double.
typedef struct {
    vf recent;
    double earlier;
    int steps;
} Sum;

INLINE void sum_add(Sum *sum, vf x) {
    sum->recent += x;
    if (LIKELY(++sum->steps < 64)) return;
    *sum = (Sum){.earlier = sum->earlier + lane_sum(sum->recent)};
}

INLINE double sum_total(const Sum *sum) { return sum->earlier + lane_sum(sum->recent); }

// Conversions. Narrowing rounds to the nearest, and a tie to the even one.

INLINE vu widen_halves(vh x) {
#if defined(AVX512)
    return (vu)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(AVX2)
    return (vu)_mm256_cvtepu16_epi32((__m128i)x);
#else
    return __builtin_convertvector(x, vu);
#endif
}

INLINE vh narrow_words(vu x) {
#if defined(AVX512)
    return (vh)_mm512_cvtepi32_epi16((__m512i)x);
#elif defined(AVX2)
    const __m256i low = (__m256i)(x & 0xffff);
    return (vh)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#else
    return __builtin_convertvector(x, vh);
#endif
}

// In one step, gcc would convert the next two lane by lane.
INLINE vu widen_bytes(vb x) {
#if defined(AVX2)
    return (vu)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((i64)x));
#else
    return widen_halves(__builtin_convertvector(x, vh));
#endif
}

INLINE vb narrow_to_bytes(vu x) {
#if defined(AVX2)
    const __m256i packed = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    return (vb)_mm_cvtsi128_si64(
        _mm_unpacklo_epi32(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1)));
#else
    return __builtin_convertvector(narrow_words(x), vb);
#endif
}

INLINE vf round_to_bfloat16(vf x) {
    vu bits = (vu)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (vf)((vu)pick(x != x, (vf)(bits | 0x400000), (vf)rounded) & 0xffff0000);
}

INLINE vf from_float16(vh x) {
#if defined(AVX512)
    return _mm512_cvtph_ps((__m256i)x);
#elif defined(AVX2)
    return _mm256_cvtph_ps((__m128i)x);
#elif defined(NEON)
    return vcvt_f32_f16((float16x4_t)x);
#else
    vu bits = widen_halves(x), size = (bits & 0x7fff) << 13;
    vf finite = (vf)size * 0x1p112f;  // moves the exponent's bias, and normalises small values
    vf value = pick((bits & 0x7c00) == 0x7c00, (vf)(size | 0x7f800000), finite);
    return with_sign(value, (vf)(bits << 16));
#endif
}

INLINE vh to_float16(vf x) {
#if defined(AVX512)
    return (vh)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(AVX2)
    return (vh)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(NEON)
    return (vh)vcvt_f16_f32(x);
#else
    vf size = lesser_of(splat(65536), magnitude(x));  // 65536 has the bits of infinity
    vu bits = (vu)size, normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    vu tiny = (vu)(size + 0.5f) - 0x3f000000;  // beside 0.5, the last place is 2^-24
    vu result = (vu)pick(size < 0x1p-14f, (vf)tiny, (vf)normal);
    result = (vu)pick(x != x, (vf)((vu){0} + 0x7e00), (vf)result);
    return narrow_words(result | ((vu)x >> 16 & 0x8000));
#endif
}

// `x` as it would be after a store as `dtype`.
INLINE vf rounded_to(vf x, i64 dtype) {
    return dtype == F32 ? x : dtype == BF16 ? round_to_bfloat16(x) : from_float16(to_float16(x));
}

// Memory. Integers travel in the lanes of a vf as bits.

INLINE vf load(const void *at) {
    vf x;
    memcpy(&x, at, sizeof x);
    return x;
}

// `x` in a register, where the compiler would load it again for each use.
INLINE vf held(vf x) {
#if defined(AVX512) || defined(AVX2)
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE void store(void *at, vf x) { memcpy(at, &x, sizeof x); }

INLINE vf load_as(const void *at, i64 dtype) {
    if (LIKELY(dtype == F32 || dtype == I32)) return load(at);
    if (dtype == U8) {
        vb bytes;
        memcpy(&bytes, at, sizeof bytes);
        return (vf)widen_bytes(bytes);
    }
    vh halves;
    memcpy(&halves, at, sizeof halves);
    return dtype == BF16 ? (vf)(widen_halves(halves) << 16) : from_float16(halves);
}

INLINE void store_as(void *at, i64 dtype, vf x) {
    if (LIKELY(dtype == F32 || dtype == I32)) {
        store(at, x);
    } else if (dtype == U8) {
        vb bytes = narrow_to_bytes((vu)x);
        memcpy(at, &bytes, sizeof bytes);
    } else {
        vh halves = dtype == BF16 ? narrow_words((vu)round_to_bfloat16(x) >> 16) : to_float16(x);
        memcpy(at, &halves, sizeof halves);
    }
}

INLINE void copy_as(void *to, i64 to_stride, const void *from, i64 from_stride, i64 count,
                    const int width) {
    _Pragma("GCC unroll 4") for (i64 i = 0; i < count; i++) {
        const i64 t = i * to_stride, f = i * from_stride;
        if (width == 1) ((uint8_t *)to)[t] = ((const uint8_t *)from)[f];
        if (width == 2) ((uint16_t *)to)[t] = ((const uint16_t *)from)[f];
        if (width == 4) ((uint32_t *)to)[t] = ((const uint32_t *)from)[f];
        if (width == 8) ((uint64_t *)to)[t] = ((const uint64_t *)from)[f];
    }
}

// Copies `count` elements of `width` bytes. Strides are in elements.
INLINE void copy_elements(void *to, i64 to_stride, const void *from, i64 from_stride, i64 count,
                          i64 width) {
    if (width == 4)
        copy_as(to, to_stride, from, from_stride, count, 4);
    else if (width == 2)
        copy_as(to, to_stride, from, from_stride, count, 2);
    else if (width > 4)
        copy_as(to, to_stride, from, from_stride, count, 8);
    else
        copy_as(to, to_stride, from, from_stride, count, 1);
}

// The first `count` lanes, from elements `stride` apart; zeros in the rest.
OUT_OF_LINE vf load_slowly(const char *at, i64 dtype, i64 stride, i64 count) {
    vf lanes = {0};
#if defined(AVX512)
    if (stride == 1) {
        __mmask64 bytes = _cvtu64_mask64((UINT64_C(2) << (count * width_of(dtype) - 1)) - 1);
        lanes = (vf)_mm512_maskz_loadu_epi8(bytes, at);
        return load_as(&lanes, dtype);
    }
#elif defined(AVX2)
    if (stride == 1 && dtype == F32)
        return _mm256_maskload_ps((const float *)at, (__m256i)(lane_numbers() < (int32_t)count));
#endif
    copy_elements(&lanes, 1, at, stride, count, width_of(dtype));
    return load_as(&lanes, dtype);
}

OUT_OF_LINE void store_slowly(char *at, i64 dtype, i64 stride, i64 count, vf x) {
    vf lanes = {0};
    store_as(&lanes, dtype, x);
#if defined(AVX512)
    if (stride == 1) {
        __mmask64 bytes = _cvtu64_mask64((UINT64_C(2) << (count * width_of(dtype) - 1)) - 1);
        _mm512_mask_storeu_epi8(at, bytes, (__m512i)lanes);
        return;
    }
#endif
    copy_elements(at, stride, &lanes, 1, count, smaller(width_of(dtype), sizeof(float)));
}

// `count` elements of any type, `stride` apart.
typedef struct {
    char *at;
    i64 dtype, stride, count;
} Line;

// Row `row` of a dense matrix.
INLINE Line row_of(const void *matrix, i64 dtype, i64 row, i64 count) {
    return (Line){(char *)matrix + row * count * width_of(dtype), dtype, 1, count};
}

// The vector at element `i`, which is within the line. Lanes past its end are 0.
INLINE vf get(Line line, i64 i) {
    const char *at = line.at + i * line.stride * width_of(line.dtype);
    if (LIKELY(line.stride == 1 && i + LANES <= line.count)) return load_as(at, line.dtype);
#if defined(AVX512)
    if (line.stride == 1 && line.dtype == F32)
        return _mm512_maskz_loadu_ps((__mmask16)((1 << (line.count - i)) - 1), at);
#endif
    return load_slowly(at, line.dtype, line.stride, smaller(line.count - i, LANES));
}

INLINE void put(Line line, i64 i, vf x) {
    char *at = line.at + i * line.stride * width_of(line.dtype);
    if (LIKELY(line.stride == 1 && i + LANES <= line.count)) store_as(at, line.dtype, x);
#if defined(AVX512)
    else if (line.stride == 1 && line.dtype == F32)
        _mm512_mask_storeu_ps(at, (__mmask16)((1 << (line.count - i)) - 1), x);
#endif
    else
        store_slowly(at, line.dtype, line.stride, smaller(line.count - i, LANES), x);
}

INLINE float get_one(Line line, i64 i) {
    if (LIKELY(line.dtype == F32)) return ((const float *)line.at)[i * line.stride];
    return load_slowly(line.at + i * line.stride * width_of(line.dtype), line.dtype, 1, 1)[0];
}

INLINE void put_one(Line line, i64 i, float x) {
    if (LIKELY(line.dtype == F32))
        ((float *)line.at)[i * line.stride] = x;
    else
        store_slowly(line.at + i * line.stride * width_of(line.dtype), line.dtype, 1, 1, splat(x));
}

#define EACH_VECTOR(i, count) for (i64 i = 0; i < (count); i += LANES)

// A matrix of any type and strides.
typedef struct {
    char *at;
    i64 dtype, row_stride, col_stride;
} Grid;

INLINE Grid grid_from(Grid grid, i64 row, i64 col) {
    grid.at += (row * grid.row_stride + col * grid.col_stride) * width_of(grid.dtype);
    return grid;
}

INLINE Grid flipped(Grid g) { return (Grid){g.at, g.dtype, g.col_stride, g.row_stride}; }

INLINE Line line_of(Grid grid, i64 row, i64 count) {
    return (Line){grid_from(grid, row, 0).at, grid.dtype, grid.col_stride, count};
}

// The range of `total` items that task `index` takes, at `each` a task.
#define EACH_OF_TASK(i, index, each, total) \
    for (i64 i = (index) * (each), i##_end = smaller(i + (each), total); i < i##_end; i++)
