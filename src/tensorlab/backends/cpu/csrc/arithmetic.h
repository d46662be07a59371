// The arithmetic of the interpreter's instructions that is more than one operator. Corner cases are
// as core/expr.py settles them.
#pragma once

typedef uint8_t many_bytes __attribute__((vector_size(4 * LANES), aligned(1)));
typedef uint8_t few_bytes __attribute__((vector_size(LANES), aligned(1)));

// The results of four comparisons, as bools in one vector.
INLINE vf four_as_bools(vi a, vi b, vi c, vi d) {
#if defined(AVX2)
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b),
                                             _mm256_packs_epi32((__m256i)c, (__m256i)d));
    const vi order = {0, 4, 1, 5, 2, 6, 3, 7};
    return (vf)((vi)_mm256_permutevar8x32_epi32(bytes, (__m256i)order) & 0x01010101);
#else
    const vi masks[] = {a, b, c, d};
    return (vf)((vi)packed_bytes((const char *)masks) & 0x01010101);
#endif
}

INLINE vi64 bytes_widened(const char *at) {
#if defined(AVX2)
    int32_t four;
    memcpy(&four, at, sizeof four);
    return (vi64)_mm256_cvtepu8_epi64(_mm_cvtsi32_si128(four));
#else
    vi64 lanes;
    UNROLLED(l, WIDE_LANES) lanes[l] = (uint8_t)at[l];
    return lanes;
#endif
}

// The low word of each lane of `a`, and then of `b`.
INLINE vi both_low_words(vi64 a, vi64 b) { return SHUFFLE((vi)a, (vi)b, EVEN_LANES); }

// NaN in either stays, and so does `x` where the two are equal.
INLINE vf at_least(vf x, vf low) { return pick(low != low, low, greater_of(low, x)); }
INLINE vf at_most(vf x, vf high) { return pick(high != high, high, lesser_of(high, x)); }

INLINE vf vsign(vf x) { return pick(x != x, x, CONVERT((x < 0.0f) - (x > 0.0f), vf)); }

// Conversions to integers stop at the type's limits, and NaN becomes 0.

INLINE vi saturated_ints(vf x) {
    const vi over = x >= 0x1p31f;
    const vf inside = (vf)((vi)greater_of(x, splat(-0x1p31f)) & (x < 0x1p31f));
    return CONVERT(inside, vi) | (over & INT32_MAX);
}

INLINE vi64 saturated_longs(vf64 x) {
    if (LIKELY(all_lanes((vi)(magnitude64(x) < 0x1p31)))) return ints_widened(CONVERT(x, half_vi));
    const vf64 inside = PICK64(x < 0x1p63, clamped64(x, -0x1p63, INFINITY), splat64(0));
    return CONVERT(inside, vi64) | ((vi64)(x >= 0x1p63) & INT64_MAX);
}

// Integers below 2^50 go to and from doubles in two steps, in all lanes at once.
INLINE int are_small(vi64 a, vi64 b) {
    const uint64_t reach = UINT64_C(1) << 50;
    return all_lanes((vi)((((vu64)a + reach) | ((vu64)b + reach)) >> 51 == 0));
}

INLINE vf64 small_as_doubles(vi64 x) { return (vf64)(x + (vi64)splat64(ROUNDER)) - ROUNDER; }
INLINE vi64 small_as_longs(vf64 x) { return (vi64)(x + ROUNDER) - (vi64)splat64(ROUNDER); }

INLINE half_vi whole_as_ints(vf64 x) {
    const vi words = both_low_words((vi64)(x + ROUNDER), (vi64)(x + ROUNDER));
    return *(const half_vi *)&words;
}

INLINE half_vf longs_as_floats(vi64 x) {
    return LIKELY(are_small(x, x)) ? CONVERT(small_as_doubles(x), half_vf) : CONVERT(x, half_vf);
}

// Python's a // b and a % b, but 0 where b is. Doubles give them exactly for small integers.

INLINE vf64 floor_quotient(vf64 a, vf64 b) { return PICK64(b == 0.0, splat64(0), floor64(a / b)); }

INLINE vf64 floor_remainder(vf64 a, vf64 b) {
    return PICK64(b == 0.0, splat64(0), a - floor64(a / b) * b);
}

OUT_OF_LINE vi64 large_floor_quotient(vi64 a, vi64 b) {
    for (int l = 0; l < WIDE_LANES; l++) {
        const i64 x = a[l], y = b[l];  // dividing by 0, or the lowest integer by -1, traps
        a[l] = y == 0 || y == -1 ? x * y : x / y - (x % y != 0 && (x < 0) != (y < 0));
    }
    return a;
}

INLINE vi64 floor_quotient64(vi64 a, vi64 b) {
    if (!LIKELY(are_small(a, b))) return large_floor_quotient(a, b);
    return small_as_longs(floor_quotient(small_as_doubles(a), small_as_doubles(b)));
}

INLINE vi64 floor_remainder64(vi64 a, vi64 b) {
    if (!LIKELY(are_small(a, b))) return (a - large_floor_quotient(a, b) * b) & (b != 0);
    return small_as_longs(floor_remainder(small_as_doubles(a), small_as_doubles(b)));
}

// Floor division of floats, given what fmod leaves of it.

INLINE vi is_overshot(vf rest, vf y) { return (rest != 0.0f) & ((rest < 0.0f) ^ (y < 0.0f)); }

INLINE vf vremainder(vf x, vf y) {
    const vf rest = vfmod(x, y), moved = pick(is_overshot(rest, y), rest + y, rest);
    return pick(moved == 0.0f, with_sign(splat(0), y), moved);
}

INLINE vf vfloor_divide(vf x, vf y) {
    const vf rest = vfmod(x, y), ratio = x / y;
    vf whole = pick(y == 0.0f, ratio, vround((x - rest) / y));
    whole = pick(is_overshot(rest, y), whole - 1.0f, whole);
    return pick(whole == 0.0f, with_sign(splat(0), ratio), whole);
}

OUT_OF_LINE vi64 long_power(vi64 base, vi64 exponent) {
    vi64 result = (vi64){0} + 1;
    for (vu64 rest = (vu64)exponent; lane_bits((vi)(rest != 0)); rest >>= 1, base *= base)
        result = (vi64)PICK64((rest & 1) != 0, result * base, result);
    return result;
}

OUT_OF_LINE vu whole_power(vu base, vu exponent) {
    vu result = (vu){0} + 1;
    for (int bit = 0; bit < 32; bit++, base *= base)
        result = (vu)pick((exponent >> bit & 1) != 0, (vf)(result * base), (vf)result);
    return result;
}
