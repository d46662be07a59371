// Runs of elements of every type, for the kernels that add in doubles and 64-bit integers.
#pragma once

#define WIDE_RUN 1024  // the most elements that one call converts

typedef union {
    double real;
    i64 whole;
} Wide;

INLINE int is_real(i64 dtype) { return dtype <= BF16 || dtype == F64; }

#define WITH_TYPE(type, ...) \
    {                        \
        typedef type T;      \
        __VA_ARGS__;         \
    }                        \
    break

// The cases of a switch over a dtype that run a statement with T as its C type.
#define SHORT_INTEGER_CASES(...)               \
    case U8: WITH_TYPE(uint8_t, __VA_ARGS__);  \
    case I8: WITH_TYPE(int8_t, __VA_ARGS__);   \
    case I16: WITH_TYPE(int16_t, __VA_ARGS__); \
    case I32: WITH_TYPE(int32_t, __VA_ARGS__); \
    case U32: WITH_TYPE(uint32_t, __VA_ARGS__)

// Reads a line as doubles if `as_real`, and else as integers, which it must then hold.
static void widen_run(Wide *restrict to, int as_real, const char *at, i64 dtype, i64 stride,
                      i64 count) {
    float floats[WIDE_RUN];
    if (dtype == F16 || dtype == BF16) {
        EACH_VECTOR(i, count) store(floats + i, get((Line){(char *)at, dtype, stride, count}, i));
        at = (const char *)floats, dtype = F32, stride = 1;
    }
#define READ(type)                                                                   \
    if (stride == 1)                                                                 \
        for (i64 i = 0; i < count; i++) ((type *)to)[i] = ((const T *)at)[i];        \
    else                                                                             \
        for (i64 i = 0; i < count; i++) ((type *)to)[i] = ((const T *)at)[i * stride]
    switch (dtype) {
        SHORT_INTEGER_CASES(READ(i64));
        case I64: WITH_TYPE(i64, READ(i64));
        case F32: WITH_TYPE(float, READ(double));
        case F64: WITH_TYPE(double, READ(double));
    }
#undef READ
    if (!as_real || is_real(dtype)) return;
    i64 i = 0;
    for (; i + WIDE_LANES <= count; i += WIDE_LANES)
        store(to + i, (vf)longs_as_doubles((vi64)load(to + i)));
    for (; i < count; i++) to[i].real = (double)to[i].whole;
}

// Writes adjacent elements of a float type, or of an integer type of 32 bits or more.
static void narrow_run(char *restrict at, i64 dtype, const Wide *from, i64 count) {
    if (dtype >= I64) {
        memcpy(at, from, 8 * count);
    } else if (!is_real(dtype)) {
        for (i64 i = 0; i < count; i++) ((uint32_t *)at)[i] = (uint32_t)((const i64 *)from)[i];
    } else {
        float floats[WIDE_RUN], *to = dtype == F32 ? (float *)at : floats;
        for (i64 i = 0; i < count; i++) to[i] = (float)((const double *)from)[i];
        if (dtype != F32) EACH_VECTOR(i, count) put((Line){at, dtype, 1, count}, i, load(to + i));
    }
}

// Runs one step of a kernel in `pieces` tasks, which find `job` in place of the plan.
INLINE void in_pieces(const Call *call, const void *job, i64 pieces, Task *task) {
    const Call step = {.plan = job, .data = call->data, .threads = call->threads};
    if (pieces == 1)
        task(&step, 0, NULL);
    else
        parallel_for_shares(&step, pieces, task);
}

// Where piece `index` of `total` elements starts. All pieces but the last are whole vectors.
INLINE i64 piece_start(i64 index, i64 pieces, i64 total) {
    return index == 0 ? 0 : index == pieces ? total : total * index / pieces / LANES * LANES;
}

#define EACH_OF_PIECE(i, piece, pieces, total)              \
    for (i64 i = piece_start(piece, pieces, total),         \
             i##_end = piece_start(piece + 1, pieces, total); \
         i < i##_end; i++)
