// Functions of float vectors, good to a few units in the last place. The polynomials are minimax
// fits on the stated ranges, or Taylor series.
#pragma once

INLINE vf vsqrt(vf x) {
#if defined(AVX512)
    return _mm512_sqrt_ps(x);
#elif defined(AVX2)
    return _mm256_sqrt_ps(x);
#elif defined(NEON)
    return vsqrtq_f32(x);
#else
    for (int l = 0; l < LANES; l++) x[l] = __builtin_sqrtf(x[l]);
    return x;
#endif
}

// x * 2^n, for a whole n from -252 to 254.
INLINE vf times_power_of_two(vf x, vf n) {
#if defined(AVX512)
    return _mm512_scalef_ps(x, n);
#else
    const vu biased = (vu)(n + (0x1.8p23f + 254)), half = biased >> 1;  // in the low bits
    return x * (vf)(half << 23) * (vf)((biased - half) << 23);
#endif
}

// x is n * ln 2 + r for a whole n and |r| < 0.347. These give n, and r with ln 2 in two parts.
INLINE vf halvings(vf x) { return (x * 1.44269504f + 0x1.8p23f) - 0x1.8p23f; }
INLINE vf without_halvings(vf x, vf n) { return (x - n * 0.693359375f) - n * -2.12194440e-4f; }

INLINE vf exp_near_zero(vf r) {
    vf p = ((0.00138145999f * r + 0.00836871541f) * r + 0.0416683879f) * r + 0.166665206f;
    return ((p * r + 0.499999934f) * r + 1.0f) * r + 1.0f;
}

// exp(x) for x from -104 to 89, or NaN.
INLINE vf exp_in_range(vf x) {
    const vf n = halvings(x);
    return times_power_of_two(exp_near_zero(without_halvings(x, n)), n);
}

// The same in fewer steps, for x from -87 to 88, where the power of two is a normal float.
INLINE vf exp_of_moderate(vf x) {
    const vf n = halvings(x), power = (vf)((vu)(n + (0x1.8p23f + 127)) << 23);
    return exp_near_zero(without_halvings(x, n)) * power;
}

INLINE vf vexp(vf x) { return exp_in_range(lesser_of(splat(89), greater_of(splat(-104), x))); }

// exp(x) of a shifted score, x <= 88. Tiny results are 0, as denormals slow some processors.
INLINE vf exp_weight(vf x) {
#if defined(AVX512)
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(x, splat(-80), _CMP_NLT_UQ), exp_in_range(x));
#else
    return pick(x < -80.0f, splat(0), exp_of_moderate(greater_of(splat(-80), x)));
#endif
}

INLINE vf vexp2(vf x) {
    x = lesser_of(splat(129), greater_of(splat(-151), x));
    const vf n = (x + 0x1.8p23f) - 0x1.8p23f;
    return times_power_of_two(exp_near_zero((x - n) * 0.693147181f), n);
}

// Half of exp(x) - 1, which stays finite for as long as sinh does.
INLINE vf half_expm1(vf x) {
    const vf inside = lesser_of(splat(89.5f), greater_of(splat(-20), x)), n = halvings(inside);
    const vf r = without_halvings(inside, n), quarter = times_power_of_two(splat(0.25f), n);
    const vf p =
        (((r * (1.0f / 5040) + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
    const vf rest = r + r * r * (p * r + 0.5f);
    return 2.0f * (quarter * rest + (quarter - 0.25f));
}

INLINE vf vexpm1(vf x) { return pick(magnitude(x) < 0x1p-25f, x, 2.0f * half_expm1(x)); }

INLINE vf vsinh(vf x) {
    const vf half = half_expm1(magnitude(x)), some = lesser_of(splat(1e30f), half);
    return pick(magnitude(x) < 0x1p-12f, x, with_sign(half + some / (2.0f * some + 1.0f), x));
}

INLINE vf vcosh(vf x) {
    const vf size = lesser_of(splat(89.5f), magnitude(x)), n = halvings(size);
    const vf half = times_power_of_two(exp_near_zero(without_halvings(size, n)), n - 1.0f);
    return half + 0.25f / half;
}

// 2 atanh(s), which is log((1 + s) / (1 - s)), for |s| <= 1/3.
INLINE vf twice_atanh(vf s) {
    const vf u = s * s;
    return (((u * 0.280247805f + 0.27999061f) * u + 0.400217054f) * u + 0.66666413f) * u * s +
           (s + s);
}

// The logarithm to the base 2 or 10, or to the base e for a `base` of 0, of x * 2^scale. `x` is
// finite, above 0 and not subnormal.
INLINE vf logarithm_in_range(vf x, vi scale, const int base) {
    // x = m * 2^e with m from sqrt(1/2) to sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
    const vu shifted = (vu)x - 0x3f3504f3;
    const vf m = (vf)((shifted & 0x7fffff) + 0x3f3504f3);
    const vf e = __builtin_convertvector(((vi)shifted >> 23) + scale, vf);
    const vf series = twice_atanh((m - 1.0f) / (m + 1.0f));
    if (base == 2) return e + series * 1.44269504f;
    if (base == 10) return e * 0.30078125f + (e * 2.48745664e-4f + series * 0.434294482f);
    return e * 0.693359375f + (e * -2.12194440e-4f + series);
}

INLINE vf logarithm(vf x, const int base) {
    if (LIKELY(all_lanes((vi)((vu)x + 0x800000) >= 0x1000000)))
        return logarithm_in_range(x, (vi){0}, base);
    const vi tiny = x < 0x1p-126f;
    vf result = logarithm_in_range(pick(tiny, x * 0x1p24f, x), tiny & -24, base);
    result = pick(x < INFINITY, result, x);
    return pick(x < 0.0f, splat(NAN), pick(x == 0.0f, splat(-INFINITY), result));
}

INLINE vf vlog(vf x) { return logarithm(x, 0); }

OUT_OF_LINE vf far_log1p(vi usual, vf result, vf x) { return pick(usual, result, vlog(x + 1.0f)); }

INLINE vf vlog1p(vf x) {
    // 1 + x = (1 + f) * 2^e. The sum would round, so it gives only e.
    const vi e = (vi)((vu)(x + 1.0f) - 0x3f3504f3) >> 23, usual = (x > -1.0f) & (x < 0x1p100f);
    const vf scale = (vf)((vu)(127 - e) << 23), f = x * scale + (scale - 1.0f), n = CONVERT(e, vf);
    vf result = n * 0.693359375f + (n * -2.12194440e-4f + twice_atanh(f / (f + 2.0f)));
    result = pick(magnitude(x) < 0x1p-25f, x, result);
    return LIKELY(all_lanes(usual)) ? result : far_log1p(usual, result, x);
}

INLINE vf vatanh(vf x) {
    const vf size = magnitude(x), result = 0.5f * vlog1p((size + size) / (1.0f - size));
    return with_sign(pick(size > 1.0f, splat(NAN), result), x);
}

INLINE vf vsoftplus(vf x) {
    const vf small = exp_in_range(greater_of(splat(-104), -magnitude(x)));
    const vf rest = pick(small < 0x1p-25f, small, twice_atanh(small / (small + 2.0f)));
    return greater_of(x, splat(0)) + rest;
}

// The inverse sine, or else the inverse cosine. From 1/2 on, acos(x) is 2 asin(sqrt((1 - x) / 2)).
INLINE vf inverse_sine(vf x, const int of_cosine) {
    const vf size = magnitude(x);
    const vi far = size > 0.5f;
    const vf u = pick(far, 0.5f - 0.5f * size, x * x), s = pick(far, vsqrt(u), size);
    const vf p = ((u * 0.0422173319f + 0.0241482654f) * u + 0.0454769863f) * u + 0.0749524234f;
    const vf angle = (p * u + 0.166667539f) * u * s + s, twice = angle + angle;
    if (!of_cosine) return with_sign(pick(far, 1.57079633f - twice, angle), x);
    return pick(far, pick(x < 0.0f, 3.14159265f - twice, twice), 1.57079633f - with_sign(angle, x));
}

INLINE vf vatan2(vf y, vf x) {
    const vf across = magnitude(x), up = magnitude(y);
    // The tangent of the angle to the nearest axis. Two zeros make no angle, two infinities 45
    // degrees.
    const vf ratio = lesser_of(across, up) / greater_of(up, across);
    const vf slope = pick(across == up, pick(up == 0.0f, splat(0), splat(1)), ratio);
    const vi steep = slope > 0.414213562f;  // then measure from the diagonal
    const vf t = pick(steep, (slope - 1.0f) / (slope + 1.0f), slope), u = -(t * t);
    vf series = splat(1.0f / 17);
    UNROLLED(k, 7) series = series * u + 1.0f / (15 - 2 * k);
    vf angle = t + t * u * series + pick(steep, splat(0.785398163f), splat(0));
    angle = pick(up > across, 1.57079633f - angle, angle);
    return with_sign(pick((vi)x < 0, 3.14159265f - angle, angle), y);
}

INLINE vf vsigmoid(vf x) { return 1.0f / (1.0f + vexp(-x)); }

INLINE vf vtanh(vf x) {
    vf u = x * x;  // the polynomial holds for |x| < 0.625
    vf p = (((-0.00571658368f * u + 0.0206501925f) * u - 0.0537433831f) * u + 0.1333149f) * u;
    vf far = 1.0f - 2.0f / (vexp(2.0f * magnitude(x)) + 1.0f);
    return with_sign(pick(u < 0.390625f, x + x * u * (p - 0.333332839f), far), x);
}

INLINE vf verf(vf x) {
    vf u = x * x;  // for |x| < 1
    vf p = ((7.8538577e-05f * u - 0.000801019252f) * u + 0.00518832756f) * u - 0.0268538119f;
    vf near = x * (((p * u + 0.112835851f) * u - 0.376126258f) * u + 1.12837917f);
    vf t = lesser_of(splat(4), magnitude(x)) - 1.0f;  // log erfc, for |x| from 1 to 4
    vf q = ((0.000133162131f * t - 0.00160284626f) * t + 0.00956705444f) * t - 0.0413041217f;
    vf far = 1.0f - exp_of_moderate(((q * t - 0.843167139f) * t - 2.63896284f) * t - 1.84960556f);
    return pick(u < 1.0f, near, with_sign(far, x));
}

// Halves go to the even neighbour. From 2^23 on, every float is whole.
INLINE vf vround(vf x) {
#if defined(AVX2)
    return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(NEON)
    return vrndnq_f32(x);
#else
    vf size = magnitude(x);
    return pick(size < 0x1p23f, with_sign((size + 0x1p23f) - 0x1p23f, x), x);
#endif
}

INLINE vf vfloor(vf x) {
#if defined(AVX2)
    return _mm256_floor_ps(x);
#else
    vf near = vround(x);
    return pick(near > x, near - 1.0f, near);
#endif
}

// GELU's tanh form is x * sigmoid(2u), which cannot overflow.
#define GELU_SCALE 1.59576912f
#define GELU_CUBIC 0.044715f

INLINE vf gelu_gate(vf x) {
    return 1.0f / (1.0f + vexp(x * (x * x * (-GELU_SCALE * GELU_CUBIC) - GELU_SCALE)));
}

INLINE vf gelu_tanh_slope(vf x) {
    x = lesser_of(splat(30), greater_of(splat(-30), x));  // flat from here on; keeps 0 * inf out
    vf s = gelu_gate(x);
    return s + (s - s * s) * x * (x * x * (3 * GELU_SCALE * GELU_CUBIC) + GELU_SCALE);
}

// The tail beyond |x| is 2 to the power of a polynomial. It is right to 4e-8, and 0 from 6 on.
INLINE vf normal_cdf(vf x) {
    const vf a = magnitude(x);
    vf p = ((a * -2.46742893e-6f + 3.53655864e-5f) * a - 1.69053369e-4f) * a - 1.73426199e-4f;
    p = ((((p * a + 7.10445424e-3f) * a - 0.0525198171f) * a - 0.459202022f) * a - 1.15110573f) * a;
    const vf shifted = p + (0x1.8p23f + 126), r = p - (shifted - (0x1.8p23f + 126));
    const vf q = ((r * 1.32645512e-3f + 9.67152393e-3f) * r + 0.0555073433f) * r + 0.240222418f;
    const vf power = ((q * r + 0.693146977f) * r + 1.0f) * (vf)((vu)shifted << 23);
    const vf tail = (vf)((vi)power & ~(a > 6.0f));
    return pick(x < 0.0f, tail, 1.0f - tail);
}

INLINE vf gelu_slope(vf x) { return normal_cdf(x) + x * 0.39894228f * vexp(-0.5f * x * x); }

INLINE vf silu_slope(vf x) {
    vf s = vsigmoid(x);
    return s * (1.0f + x * (1.0f - s));
}

// a * b + c without rounding the product, whatever the compiler contracts.
INLINE vf fused(vf a, vf b, vf c) {
#if defined(AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(NEON)
    return vfmaq_f32(c, a, b);
#else
    typedef double doubles __attribute__((vector_size(8 * LANES)));
    return CONVERT(CONVERT(a, doubles) * CONVERT(b, doubles) + CONVERT(c, doubles), vf);
#endif
}

enum { SINE, COSINE, TANGENT };

// The C library's result in the lanes that are not `usual`.
OUT_OF_LINE vf far_circular(vi usual, vf result, vf x, int which) {
    for (int l = 0; l < LANES; l++)
        if (!usual[l]) result[l] = (float)(which == SINE ? sin : which == COSINE ? cos : tan)(x[l]);
    return result;
}

INLINE vf vcircular(vf x, const int which) {
    // |x| = n * pi / 2 + r with |r| < 0.88, and pi / 2 in three parts.
    const vf size = magnitude(x), shifted = size * 0.636619772f + 0x1.8p23f,
             n = shifted - 0x1.8p23f;
    vf r = fused(n, splat(-0x1.921fb6p0f), size);
    r = fused(n, splat(0x1.ee59dap-50f), fused(n, splat(0x1.777a5cp-25f), r));
    const vf u = r * r;
    const vf odd = ((u * (1.0f / 362880) - 1.0f / 5040) * u + 1.0f / 120) * u - 1.0f / 6;
    const vf even = ((u * (-1.0f / 3628800) + 1.0f / 40320) * u - 1.0f / 720) * u + 1.0f / 24;
    const vf sine = odd * u * r + r, cosine = (even * u - 0.5f) * u + 1.0f;
    const vu quarter = (vu)shifted + (which == COSINE);
    const vi swapped = (vi)(quarter << 31) < 0, usual = ~(size > 1e6f);
    vf result = pick(swapped, cosine, sine);
    if (which == TANGENT) result /= pick(swapped, sine, cosine);
    const vu sign = quarter << (which == TANGENT ? 31 : 30) ^ (which == COSINE ? (vu){0} : (vu)x);
    result = (vf)((vu)result ^ (sign & 0x80000000));
    return LIKELY(all_lanes(usual)) ? result : far_circular(usual, result, x, which);
}

OUT_OF_LINE vf far_pairs(double (*function)(double, double), vi usual, vf result, vf x, vf y) {
    for (int l = 0; l < LANES; l++)
        if (!usual[l]) result[l] = (float)function(x[l], y[l]);
    return result;
}

INLINE vf vhypot(vf x, vf y) {
    const vf squares = x * x + y * y, result = vsqrt(squares);
    const vi usual = ((squares > 0x1p-100f) & (squares < INFINITY)) | ((x == 0.0f) & (y == 0.0f));
    return LIKELY(all_lanes(usual)) ? result : far_pairs(hypot, usual, result, x, y);
}

// Exact, since the rounded ratio is at most one too large.
INLINE vf vfmod(vf x, vf y) {
    const vf a = magnitude(x), b = magnitude(y), ratio = a / b, rest = fused(-vfloor(ratio), b, a);
    const vi usual = (ratio < 0x1p24f) & (b < INFINITY);
    const vf result = with_sign(pick(rest < 0.0f, rest + b, rest), x);
    return LIKELY(all_lanes(usual)) ? result : far_pairs(fmod, usual, result, x, y);
}
