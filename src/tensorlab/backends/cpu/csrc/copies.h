// Copies between matrices of any strides. The two have one type, or else one of them holds 32-bit
// words, to which the other's halves widen as floats and its short integers as int32.
#pragma once

// As `load_as` and `store_as`, with the short signed integers too.
INLINE vf load_any(const char *at, const i64 dtype) {
    if (dtype == I8) return (vf)((vi)((vu)load_as(at, U8) << 24) >> 24);
    return dtype == I16 ? (vf)((vi)load_as(at, BF16) >> 16) : load_as(at, dtype);
}

INLINE void store_any(char *at, const i64 dtype, vf x) {
    const vh halves = narrow_words((vu)x);
    if (dtype == I16)
        memcpy(at, &halves, sizeof halves);
    else
        store_as(at, dtype == I8 ? U8 : dtype, x);
}

// The low bytes of four vectors of words, in one vector.
INLINE vf packed_bytes(const char *at) {
#if defined(AVX2)
    __m256i words[4];
    UNROLLED(k, 4) words[k] = (__m256i)((vu)load(at + k * sizeof(vf)) & 255);
    const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(words[0], words[1]),
                                              _mm256_packus_epi32(words[2], words[3]));
    return (vf)_mm256_permutevar8x32_epi32(bytes, (__m256i)(vi){0, 4, 1, 5, 2, 6, 3, 7});
#else
    vb bytes[4];
    UNROLLED(k, 4) bytes[k] = narrow_to_bytes((vu)load(at + k * sizeof(vf)));
    return load(bytes);
#endif
}

// Two vectors of floats as bfloat16, in one vector.
INLINE vf packed_bfloat16(const char *at) {
    vu high[2];
    UNROLLED(k, 2) high[k] = (vu)round_to_bfloat16(load(at + k * sizeof(vf))) >> 16;
#if defined(AVX2)
    const __m256i halves = _mm256_packus_epi32((__m256i)high[0], (__m256i)high[1]);
    return (vf)_mm256_permute4x64_epi64(halves, 0xd8);
#else
    const vh halves[] = {narrow_words(high[0]), narrow_words(high[1])};
    return load(halves);
#endif
}

// Converts four vectors of adjacent elements.
INLINE void convert_four(char *to, const i64 to_type, const char *from, const i64 from_type) {
    const i64 out = width_of(to_type) * LANES, in = width_of(from_type) * LANES;
    if (to_type == U8 && from_type == F32)
        store(to, packed_bytes(from));
    else if (to_type == BF16 && from_type == F32)
        UNROLLED(k, 2) store(to + 2 * k * out, packed_bfloat16(from + 2 * k * in));
    else
        UNROLLED(k, 4) store_any(to + k * out, to_type, load_any(from + k * in, from_type));
}

// Steps of LANES over `count`, which is at least LANES. The last step may overlap the one before.
#define EACH_FULL_VECTOR(i, count)                             \
    for (i64 i = 0, i##_last = (count) - LANES; i <= i##_last; \
         i = i == i##_last ? i + 1 : smaller(i + LANES, i##_last))

// At least LANES columns, which are adjacent in `to`. In `from` they are adjacent in either
// direction or all the same, or else at least LANES rows are adjacent.
INLINE void copy_vectors(const Grid *to, const i64 to_type, const Grid *from, const i64 from_type,
                         i64 rows, i64 cols) {
    const i64 out = width_of(to_type), in = width_of(from_type), step = from->col_stride;
    const i64 to_pitch = to->row_stride * out, from_pitch = from->row_stride * in;
    char *target = to->at;
    const char *source = from->at;
    if (step > 1 || step < -1) {
        EACH_FULL_VECTOR(row, rows)
            EACH_FULL_VECTOR(col, cols) {
                vf tile[LANES];
                UNROLLED(i, LANES)
                    tile[i] = load_any(source + ((col + i) * step + row) * in, from_type);
                transpose(tile);
                UNROLLED(i, LANES)
                    store_any(target + (row + i) * to_pitch + col * out, to_type, tile[i]);
            }
        return;
    }
    for (const i64 last = cols - LANES; rows > 0;
         rows--, target += to_pitch, source += from_pitch) {
        if (step == 1) {
            i64 i = 0;
            for (; i + 4 * LANES <= cols; i += 4 * LANES)
                convert_four(target + i * out, to_type, source + i * in, from_type);
            ROLLED for (; i < last; i += LANES)
                store_any(target + i * out, to_type, load_any(source + i * in, from_type));
            store_any(target + last * out, to_type, load_any(source + last * in, from_type));
        } else if (step == 0) {
            uint32_t one[LANES] = {0};
            memcpy(one, source, in);
            const vf all = (vf)((vi){0} + ((vi)load_any((char *)one, from_type))[0]);
            EACH_VECTOR(i, last) store_any(target + i * out, to_type, all);
            store_any(target + last * out, to_type, all);
        } else {
            EACH_FULL_VECTOR(i, cols) {
                const vf x = load_any(source - (i + LANES - 1) * in, from_type);
                store_any(target + i * out, to_type, SHUFFLE(x, x, LANES_REVERSED));
            }
        }
    }
}

// `copy_vectors` with the two types known at compile time. Equal types are moved as integers.
OUT_OF_LINE void copy_by_vectors(const Grid *to, const Grid *from, i64 rows, i64 cols) {
    const i64 out = width_of(to->dtype), in = width_of(from->dtype);
#define COPY(to_type, from_type) copy_vectors(to, to_type, from, from_type, rows, cols)
    if (out == in)
        in == 4 ? COPY(F32, F32) : in == 2 ? COPY(I16, I16) : COPY(U8, U8);
    else if (in == 4)
        out == 1            ? COPY(U8, F32)
        : to->dtype == BF16 ? COPY(BF16, F32)
        : to->dtype == F16  ? COPY(F16, F32)
                            : COPY(I16, F32);
    else if (in == 1)
        from->dtype == U8 ? COPY(F32, U8) : COPY(F32, I8);
    else
        from->dtype == BF16  ? COPY(F32, BF16)
        : from->dtype == F16 ? COPY(F32, F16)
                             : COPY(F32, I16);
#undef COPY
}

// One line of a conversion at any strides, through adjacent elements.
OUT_OF_LINE void convert_slowly(Line to, Line from) {
    enum { RUN = 16 * LANES };
    uint32_t read[RUN], converted[RUN];
    const Grid source = {(char *)read, from.dtype, 0, 1},
               target = {(char *)converted, to.dtype, 0, 1};
    const i64 out = width_of(to.dtype), in = width_of(from.dtype);
    store(read, splat(0));
    for (i64 i = 0; i < to.count; i += RUN) {
        const i64 count = smaller(RUN, to.count - i);
        copy_elements(read, 1, from.at + i * from.stride * in, from.stride, count, in);
        copy_by_vectors(&target, &source, 1, larger(count, LANES));
        copy_elements(to.at + i * to.stride * out, to.stride, converted, 1, count, out);
    }
}

// Rows of `bytes` adjacent bytes, which are at least a vector. The pitches are in bytes too.
INLINE void copy_byte_rows(char *to, i64 to_pitch, const char *from, i64 from_pitch, i64 rows,
                           i64 bytes) {
    const i64 size = sizeof(vf), last = bytes - size;
    for (; rows > 0; rows--, to += to_pitch, from += from_pitch) {
        i64 i = 0;
        for (; i + 3 * size < last; i += 4 * size) convert_four(to + i, F32, from + i, F32);
        ROLLED for (; i < last; i += size) store(to + i, load(from + i));
        store(to + last, load(from + last));
    }
}

// The out-of-line functions take grids by address. Copying a struct that was just written field by
// field stalls the processor, as wide loads cannot be served from several narrow stores.
static void copy_rows(const Grid *to, const Grid *from, i64 rows, i64 cols) {
    const i64 width = width_of(to->dtype), step = from->col_stride;
    const int same = width == width_of(from->dtype), adjacent = to->col_stride == 1;
    const int in_order = (step >= -1 && step <= 1) || (from->row_stride == 1 && rows >= LANES);
    if (same && adjacent && step == 1 && cols * width >= (i64)sizeof(vf))
        return copy_byte_rows(to->at, to->row_stride * width, from->at, from->row_stride * width,
                              rows, cols * width);
    if (adjacent && in_order && cols >= LANES && width < 8)
        return copy_by_vectors(to, from, rows, cols);
    for (i64 row = 0; row < rows; row++) {
        const Line target = line_of(*to, row, cols), source = line_of(*from, row, cols);
        if (same)
            copy_elements(target.at, target.stride, source.at, step, cols, width);
        else
            convert_slowly(target, source);
    }
}

// Converts rows x cols elements.
INLINE void copy_block(Grid to, Grid from, i64 rows, i64 cols) {
    if (to.row_stride == cols * to.col_stride && from.row_stride == cols * from.col_stride) {
        cols *= rows, rows = 1;
    } else if ((cols < 8 && rows > cols) ||  // few long lines beat many short ones
               (to.row_stride == 1 && to.col_stride != 1 && rows >= LANES)) {
        i64 count = rows;
        to = flipped(to), from = flipped(from), rows = cols, cols = count;
    }
    const Grid target = {to.at, to.dtype, to.row_stride, to.col_stride};
    const Grid source = {from.at, from.dtype, from.row_stride, from.col_stride};
    copy_rows(&target, &source, rows, cols);
}

INLINE void copy_line(Line to, Line from) {
    copy_block((Grid){to.at, to.dtype, 0, to.stride}, (Grid){from.at, from.dtype, 0, from.stride},
               1, to.count);
}

// A copy that, on x86, neither reads `to` nor brings it into the caches.
INLINE void stream_bytes(char *to, const char *from, i64 bytes) {
#if defined(AVX2) || defined(AVX512)
    if (((uintptr_t)to | bytes) % 64 == 0) {
        for (i64 i = 0; i < bytes; i += 32)
            _mm256_stream_ps((float *)(to + i), _mm256_loadu_ps((const float *)(from + i)));
        return;
    }
#endif
    memcpy(to, from, bytes);
}

// Other threads are sure to see what was streamed only after this.
INLINE void finish_streams(void) {
#if defined(AVX2) || defined(AVX512)
    _mm_sfence();
#endif
}
