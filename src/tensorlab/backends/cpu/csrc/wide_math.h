// Vectors of 64-bit values, which have half the lanes, and functions of doubles.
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
#if defined(AVX2)
    return _mm256_max_pd(splat64(low), _mm256_min_pd(splat64(high), x));
#else
    return PICK64(x < low, splat64(low), PICK64(x > high, splat64(high), x));
#endif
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

// The sum of c[k * step] * x^k over k below `terms`. The higher terms go in two chains, since one
// would keep the processor waiting.
INLINE vf64 polynomial(vf64 x, const double *c, const int step, const int terms) {
    const vf64 square = x * x;
    vf64 sum[2];
    UNROLL for (int k = terms - 1; k > 0; k--) sum[k % 2] =
        k > terms - 3 ? splat64(c[k * step]) : sum[k % 2] * square + c[k * step];
    return (sum[0] * x + sum[1]) * x + c[0];
}

// The sum of x^k / (first + k * step)! over k below `terms`.
INLINE vf64 taylor(vf64 x, const int first, const int step, const int terms) {
    return polynomial(x, inverse_factorials + first, step, terms);
}

#define LN2_HIGH 0x1.62e42feep-1  // short, so that its multiples are exact
#define LN2_LOW 0x1.a39ef35793c76p-33

INLINE vf64 power_of_two(vf64 n) { return (vf64)((vu64)(n + (ROUNDER + 1023)) << 52); }

// Splits exp(x) into 2^n * (1 + the result).
INLINE vf64 exp_parts(vf64 x, vf64 *n) {
    *n = (x * 1.4426950408889634 + ROUNDER) - ROUNDER;
    const vf64 r = (x - *n * LN2_HIGH) - *n * LN2_LOW;  // |r| < 0.347
    return r + r * r * taylor(r, 2, 1, 12);
}

INLINE vf64 exp64(vf64 x) {
    vf64 n;
    const vf64 rest = exp_parts(clamped64(x, -746, 710), &n), half = (n * 0.5 + ROUNDER) - ROUNDER;
    return (1.0 + rest) * power_of_two(half) * power_of_two(n - half);
}

INLINE vf64 expm1_64(vf64 x) {
    vf64 n;
    const vf64 rest = exp_parts(clamped64(x, -50, 710), &n), half = power_of_two(n - 1.0);
    return PICK64(magnitude64(x) < 0x1p-54, x, 2.0 * (half * rest + (half - 0.5)));
}

INLINE vf64 tanh64(vf64 x) {
    const vf64 t = expm1_64(2.0 * clamped64(magnitude64(x), 0, 20));
    return with_sign64(t / (t + 2.0), x);
}

// Splits x into 2^e times the result, which is from sqrt(1/2) to sqrt(2). x is finite, above 0 and
// not subnormal.
INLINE vf64 mantissa64(vf64 x, vf64 *e) {
    const uint64_t root = 0x3fe6a09e667f3bcd;  // sqrt(1/2)
    const vu64 shifted = (vu64)x + (0x3ff0000000000000 - root);
    *e = (vf64)(shifted >> 52 | 0x4330000000000000) - (0x1p52 + 1023);
    return (vf64)((shifted & 0xfffffffffffff) + root);
}

// The method is that of `vlog`.
INLINE vf64 log_in_range(vf64 x) {
    static const double series[] = {2.0 / 3,  2.0 / 5,  2.0 / 7,  2.0 / 9,  2.0 / 11,
                                    2.0 / 13, 2.0 / 15, 2.0 / 17, 2.0 / 19, 2.0 / 21};
    vf64 e;
    const vf64 m = mantissa64(x, &e), f = m - 1.0, s = f / (m + 1.0), u = s * s;
    const vf64 sum = polynomial(u, series, 1, 10);
    return e * LN2_HIGH + (e * LN2_LOW + (f - s * (f - sum * u)));  // 2s = f - sf
}

INLINE vf64 log64(vf64 x) {
    const vi64 odd = ~(vi64)((x >= 0x1p-1022) & (x < INFINITY));
    const vf64 usual = log_in_range(x);
    return LIKELY(!lane_bits((vi)odd)) ? usual : from_library(log, odd, usual, x);
}

// The second term is what rounding 1 + x lost.
INLINE vf64 log1p_64(vf64 x) {
    const vf64 u = 1.0 + x,
               lost = PICK64((u > 0.0) & (u < INFINITY), (x - (u - 1.0)) / u, splat64(0));
    return PICK64(magnitude64(x) < 0x1p-54, x, log64(u) + lost);
}

// Minimax fits: of erf(x) / x in x^2 below 1, and of erfc(x) * exp(x^2) in (x - 3) / (x + 3) above.
INLINE vf64 erf64(vf64 x) {
    static const double near[] = {
        1.1283791670955126,      -0.37612638903183543,    0.1128379167094513,
        -0.026866170643256995,   0.005223977607269946,    -0.0008548325982543225,
        0.00012055295112667001,  -1.4924740785377576e-05, 1.6447471190594618e-06,
        -1.6208829856810202e-07, 1.3721520406351094e-08,  -7.798543850549947e-10};
    static const double far[] = {
        0.17900115118135163,   -0.32623356004593435,   0.24560380166598256,
        -0.15011593628867184,  0.07166585084806089,    -0.024392322571250517,
        0.004270378503093181,  0.0007132505070340603,  -0.0005809422267065317,
        7.658301703344195e-05, 0.00010308858984691073, 1.5246631376129868e-05};
    const vf64 size = clamped64(magnitude64(x), 0, 6), u = size * size;
    vf64 n;
    const vf64 rest = exp_parts(-u, &n), gauss = (1.0 + rest) * power_of_two(n);
    const vf64 tail = gauss * polynomial((size - 3.0) / (size + 3.0), far, 1, 12);
    return with_sign64(PICK64(size < 1.0, size * polynomial(u, near, 1, 12), 1.0 - tail), x);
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
    // Minimax fits, good to 5e-11: of log2((1 + s) / (1 - s)) / s in s^2, and of 2^r for |r| <=
    // 1/2.
    static const double log2_series[] = {2.885390081790143, 0.9617966732802428, 0.5770835953910719,
                                         0.411672153741049, 0.340739685146506};
    static const double exp2_series[] = {1,
                                         0.6931471807056295,
                                         0.24022651067665865,
                                         0.05550410362954258,
                                         0.009618038005803967,
                                         0.0013333937260616303,
                                         0.0001546679000352954,
                                         1.5195686666929086e-05};
    const vf64 size = magnitude64(x), reach = magnitude64(y);
    vf64 e;
    const vf64 m = mantissa64(size, &e), s = (m - 1.0) / (m + 1.0);
    const vf64 logarithm =
        polynomial(s * s, log2_series, 1, 5) * s + PICK64(size == 0.0, splat64(-1e200), e);
    const vf64 exponent = clamped64(y * logarithm, -200, 200), n = (exponent + ROUNDER) - ROUNDER;
    const vf64 usual = polynomial(exponent - n, exp2_series, 1, 8) * power_of_two(n);
    const vi64 odd = ~(vi64)((size < INFINITY) & (reach < 0x1p51));
    if (LIKELY(!lane_bits((vi)(odd | ((vi64)x < 0))))) return usual;
    const vf64 shifted = reach + ROUNDER;  // an odd power keeps the sign
    const vi64 whole = (vi64)(shifted - ROUNDER == reach);
    const vf64 sign = (vf64)((vi64)x & whole & (vi64)((vu64)shifted << 63));
    const vf64 result = PICK64((vi64)(x < 0.0) & ~whole, splat64(NAN), with_sign64(usual, sign));
    return lane_bits((vi)odd) ? pairs_from_library(pow, odd, result, x, y) : result;
}
