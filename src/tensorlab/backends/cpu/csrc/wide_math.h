// Vectors of 64-bit values, which have half the lanes, and functions of doubles. A function's
// `terms` or `full` chooses between double precision and just enough to round well to a float.
#pragma once

#define WIDE_LANES (LANES / 2)

typedef double vf64 __attribute__((vector_size(4 * LANES)));
typedef i64 vi64 __attribute__((vector_size(4 * LANES)));
typedef uint64_t vu64 __attribute__((vector_size(4 * LANES)));
// As many 32-bit values as those hold.
typedef float half_vf __attribute__((vector_size(2 * LANES), aligned(4)));
typedef int32_t half_vi __attribute__((vector_size(2 * LANES), aligned(4)));
typedef uint32_t half_vu __attribute__((vector_size(2 * LANES), aligned(4)));

// gcc would widen these in two halves.
#if defined(AVX2)
INLINE vf64 floats_widened(half_vf x) { return _mm256_cvtps_pd(x); }
INLINE vf64 ints_as_doubles(half_vi x) { return _mm256_cvtepi32_pd((__m128i)x); }
INLINE vi64 ints_widened(half_vi x) { return (vi64)_mm256_cvtepi32_epi64((__m128i)x); }
#else
INLINE vf64 floats_widened(half_vf x) { return CONVERT(x, vf64); }
INLINE vf64 ints_as_doubles(half_vi x) { return CONVERT(x, vf64); }
INLINE vi64 ints_widened(half_vi x) { return CONVERT(x, vi64); }
#endif

INLINE vf64 splat64(double x) { return x - (vf64){0}; }
INLINE vf64 magnitude64(vf64 x) { return (vf64)((vi64)x & INT64_MAX); }
INLINE vf64 with_sign64(vf64 size, vf64 sign) {
    return (vf64)((vi64)size | ((vi64)sign & INT64_MIN));
}

// `mask` is a comparison of doubles or of 64-bit integers, and `a` and `b` are either.
#define PICK64(mask, a, b) ((vf64)pick((vi)(mask), (vf)(a), (vf)(b)))

// NaN stays.
INLINE vf64 clamped64(vf64 x, double low, double high) {
    return PICK64(x < low, splat64(low), PICK64(x > high, splat64(high), x));
}

// Adding this rounds a small double to a whole number, which then lies in the low bits.
#define ROUNDER 0x1.8p52

INLINE vf64 round64(vf64 x) {
#if defined(AVX2)
    return _mm256_round_pd(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    const vf64 size = magnitude64(x);
    return PICK64(size < 0x1p52, with_sign64((size + 0x1p52) - 0x1p52, x), x);
#endif
}

INLINE vf64 floor64(vf64 x) {
#if defined(AVX2)
    return _mm256_floor_pd(x);
#else
    const vf64 near = round64(x);
    return PICK64(near > x, near - 1.0, near);
#endif
}

INLINE vf64 trunc64(vf64 x) { return with_sign64(floor64(magnitude64(x)), x); }

// Only AVX-512 and NEON have an instruction for this. The sum of the two words rounds once.
INLINE vf64 longs_as_doubles(vi64 x) {
    const vf64 high = (vf64)((vu64)x >> 32 ^ 0x4530000080000000),
               low = (vf64)((x & 0xffffffff) | 0x4330000000000000);
    return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
}

INLINE vf64 sqrt64(vf64 x) {
#if defined(AVX2)
    return _mm256_sqrt_pd(x);
#else
    for (int l = 0; l < WIDE_LANES; l++) x[l] = __builtin_sqrt(x[l]);
    return x;
#endif
}

// The C library's function in the lanes that are `odd`, and `usual` in the others.
OUT_OF_LINE vf64 from_library(double (*function)(double), vi64 odd, vf64 usual, vf64 x) {
    for (int l = 0; l < WIDE_LANES; l++)
        if (odd[l]) usual[l] = function(x[l]);
    return usual;
}

OUT_OF_LINE vf64 pairs_from_library(double (*function)(double, double), vi64 odd, vf64 usual,
                                    vf64 x, vf64 y) {
    for (int l = 0; l < WIDE_LANES; l++)
        if (odd[l]) usual[l] = function(x[l], y[l]);
    return usual;
}

static const double inverse_factorials[] = {
    1.0,
    1.0,
    1.0 / 2,
    1.0 / 6,
    1.0 / 24,
    1.0 / 120,
    1.0 / 720,
    1.0 / 5040,
    1.0 / 40320,
    1.0 / 362880,
    1.0 / 3628800,
    1.0 / 39916800,
    1.0 / 479001600,
    1.0 / 6227020800,
    1.0 / 87178291200,
    1.0 / 1307674368000,
    1.0 / 20922789888000,
    1.0 / 355687428096000,
};

// The sum of x^k / (first + k * step)! over k below `terms`.
INLINE vf64 taylor(vf64 x, const int first, const int step, const int terms) {
    vf64 sum = splat64(inverse_factorials[first + (terms - 1) * step]);
    UNROLLED(k, terms - 1) sum = sum * x + inverse_factorials[first + (terms - 2 - k) * step];
    return sum;
}

#define LN2_HIGH 0x1.62e42feep-1  // short, so that its multiples are exact
#define LN2_LOW 0x1.a39ef35793c76p-33

INLINE vf64 power_of_two(vf64 n) { return (vf64)((vu64)(n + (ROUNDER + 1023)) << 52); }

// Splits exp(x) into 2^n * (1 + the result).
INLINE vf64 exp_parts(vf64 x, vf64 *n, const int full) {
    *n = (x * 1.4426950408889634 + ROUNDER) - ROUNDER;
    const vf64 r = (x - *n * LN2_HIGH) - *n * LN2_LOW;  // |r| < 0.347
    return r + r * r * taylor(r, 2, 1, full ? 12 : 7);
}

INLINE vf64 exp64(vf64 x) {
    vf64 n;
    const vf64 rest = exp_parts(clamped64(x, -746, 710), &n, 1),
               half = (n * 0.5 + ROUNDER) - ROUNDER;
    return (1.0 + rest) * power_of_two(half) * power_of_two(n - half);
}

INLINE vf64 expm1_64(vf64 x) {
    vf64 n;
    const vf64 rest = exp_parts(clamped64(x, -50, 710), &n, 1), half = power_of_two(n - 1.0);
    return PICK64(magnitude64(x) < 0x1p-54, x, 2.0 * (half * rest + (half - 0.5)));
}

INLINE vf64 tanh64(vf64 x) {
    const vf64 t = expm1_64(2.0 * clamped64(magnitude64(x), 0, 20));
    return with_sign64(t / (t + 2.0), x);
}

// For a finite x that is above 0 and not subnormal. The method is that of `vlog`.
INLINE vf64 log_in_range(vf64 x, const int terms) {
    const uint64_t root = 0x3fe6a09e667f3bcd;  // sqrt(1/2)
    const vu64 shifted = (vu64)x + (0x3ff0000000000000 - root);
    const vf64 m = (vf64)((shifted & 0xfffffffffffff) + root);
    const vf64 e = (vf64)(shifted >> 52 | 0x4330000000000000) - (0x1p52 + 1023);
    const vf64 f = m - 1.0, s = f / (m + 1.0), u = s * s;
    vf64 sum = splat64(2.0 / (2 * terms + 1));
    UNROLLED(k, terms - 1) sum = sum * u + 2.0 / (2 * (terms - k) - 1);
    return e * LN2_HIGH + (e * LN2_LOW + (f - s * (f - sum * u)));  // 2s = f - sf
}

INLINE vf64 log64(vf64 x) {
    const vi64 odd = ~(vi64)((x >= 0x1p-1022) & (x < INFINITY));
    const vf64 usual = log_in_range(x, 10);
    return LIKELY(!lane_bits((vi)odd)) ? usual : from_library(log, odd, usual, x);
}

// The second term is what rounding 1 + x lost.
INLINE vf64 log1p_64(vf64 x) {
    const vf64 u = 1.0 + x,
               lost = PICK64((u > 0.0) & (u < INFINITY), (x - (u - 1.0)) / u, splat64(0));
    return PICK64(magnitude64(x) < 0x1p-54, x, log64(u) + lost);
}

INLINE vf64 circular(vf64 x, const int which) {
    // x = n * pi / 2 + r. The first two parts of pi / 2 have 33 bits, and n has at most 20.
    const vf64 shifted = x * 0.6366197723675814 + ROUNDER, n = shifted - ROUNDER;
    const vf64 r = ((x - n * 0x1.921fb544p0) - n * 0x1.0b4611a6p-34) - n * 0x1.3198a2e037073p-69;
    const vf64 u = -(r * r), sine = r * taylor(u, 1, 2, 9), cosine = taylor(u, 0, 2, 9);
    const vu64 quarter = (vu64)shifted + (which == COSINE);
    const vi64 swapped = -(vi64)(quarter & 1), odd = (vi64)(magnitude64(x) > 1e6);
    vf64 usual = PICK64(swapped, cosine, sine);
    if (which == TANGENT)
        usual /= PICK64(swapped, -sine, cosine);
    else
        usual = (vf64)((vu64)usual ^ (quarter & 2) << 62);
    if (LIKELY(!lane_bits((vi)odd))) return usual;
    return from_library(which == SINE ? sin : which == COSINE ? cos : tan, odd, usual, x);
}

// Of floats, whose powers doubles have the digits for.
INLINE vf64 float_power(vf64 x, vf64 y) {
    const vf64 size = magnitude64(x), reach = magnitude64(y);
    const vf64 logarithm = PICK64(size == 0.0, splat64(-1e300), log_in_range(size, 5));
    vf64 n;
    const vf64 rest = exp_parts(clamped64(y * logarithm, -200, 200), &n, 0);
    const vf64 usual = (1.0 + rest) * power_of_two(n);
    const vi64 odd = ~(vi64)((size < INFINITY) & (reach < 0x1p51));
    if (LIKELY(!lane_bits((vi)(odd | ((vi64)x < 0))))) return usual;
    const vf64 shifted = reach + ROUNDER;  // an odd power keeps the sign
    const vi64 whole = (vi64)(shifted - ROUNDER == reach);
    const vf64 sign = (vf64)((vi64)x & whole & (vi64)((vu64)shifted << 63));
    const vf64 result = PICK64((vi64)(x < 0.0) & ~whole, splat64(NAN), with_sign64(usual, sign));
    return lane_bits((vi)odd) ? pairs_from_library(pow, odd, result, x, y) : result;
}
