// The instructions of an elementwise program, as X(name, result). A name ends in the type that it
// works on: f for float, i for int32, u for uint32, w for any 32-bit word, d for double, l for
// int64, q for either of those, and b for bytes. A bool is a byte that is 0 or 1.
#pragma once

#define INSTRUCTIONS(X)                                                                \
    SHORT_INSTRUCTIONS(X)                                                              \
    LONG_INSTRUCTIONS(X)                                                               \
    TESTS(X) BYTE_INSTRUCTIONS(X) SHORT_WIDE_INSTRUCTIONS(X) LONG_WIDE_INSTRUCTIONS(X) \
        WIDE_TESTS(X)

// F(n), I(n) and U(n) are argument n as a vector of that type, and BOOL(n) is a bool as int32.
// SAME(n) is a uint32 that is the same for all elements.
// These take so few steps that their loops are unrolled.
#define SHORT_INSTRUCTIONS(X)                            \
    X(move_w, U(0))                                      \
    X(where_w, pick(BOOL(0) == 0, F(2), F(1)))           \
    X(where_lt_f, pick(F(0) < F(1), F(2), F(3)))         \
    X(where_le_f, pick(F(0) <= F(1), F(2), F(3)))        \
    X(where_eq_f, pick(F(0) == F(1), F(2), F(3)))        \
    X(where_lt_i, pick(I(0) < I(1), F(2), F(3)))         \
    X(where_eq_w, pick(I(0) == I(1), F(2), F(3)))        \
    X(neg_f, -F(0))                                      \
    X(abs_f, magnitude(F(0)))                            \
    X(add_f, F(0) + F(1))                                \
    X(sub_f, F(0) - F(1))                                \
    X(mul_f, F(0) * F(1))                                \
    X(max_f, maximum(F(0), F(1)))                        \
    X(min_f, minimum(F(0), F(1)))                        \
    X(at_least_f, at_least(F(0), F(1)))                  \
    X(at_most_f, at_most(F(0), F(1)))                    \
    X(round_f, vround(F(0)))                             \
    X(floor_f, vfloor(F(0)))                             \
    X(ceil_f, -vfloor(-F(0)))                            \
    X(neg_w, -U(0))                                      \
    X(add_w, U(0) + U(1))                                \
    X(sub_w, U(0) - U(1))                                \
    X(mul_w, U(0) * U(1))                                \
    X(not_w, ~U(0))                                      \
    X(and_w, U(0) & U(1))                                \
    X(or_w, U(0) | U(1))                                 \
    X(xor_w, U(0) ^ U(1))                                \
    X(shl_w, U(0) << (U(1) & 31) & (vu)(U(1) >> 5 == 0)) \
    X(shr_i, I(0) >> ((I(1) | (U(1) >> 5 != 0)) & 31))   \
    X(shr_u, U(0) >> (U(1) & 31) & (vu)(U(1) >> 5 == 0)) \
    X(to_float_i, CONVERT(I(0), vf))                     \
    X(to_float_b, CONVERT(BOOL(0), vf))                  \
    X(to_word_b, BOOL(0))

#define LONG_INSTRUCTIONS(X)                                            \
    X(div_f, F(0) / F(1))                                               \
    X(clip_f, at_most(at_least(F(0), F(1)), F(2)))                      \
    X(sign_f, vsign(F(0)))                                              \
    X(exp_f, vexp(F(0)))                                                \
    X(log_f, vlog(F(0)))                                                \
    X(sqrt_f, vsqrt(F(0)))                                              \
    X(tanh_f, vtanh(F(0)))                                              \
    X(erf_f, verf(F(0)))                                                \
    X(trunc_f, with_sign(vfloor(magnitude(F(0))), F(0)))                \
    X(expm1_f, vexpm1(F(0)))                                            \
    X(log1p_f, vlog1p(F(0)))                                            \
    X(atan2_f, vatan2(F(0), F(1)))                                      \
    X(exp2_f, vexp2(F(0)))                                              \
    X(log2_f, logarithm(F(0), 2))                                       \
    X(log10_f, logarithm(F(0), 10))                                     \
    X(sin_f, vcircular(F(0), SINE))                                     \
    X(cos_f, vcircular(F(0), COSINE))                                   \
    X(tan_f, vcircular(F(0), TANGENT))                                  \
    X(rem_f, vfmod(F(0), F(1)))                                         \
    X(remainder_f, vremainder(F(0), F(1)))                              \
    X(floor_divide_f, vfloor_divide(F(0), F(1)))                        \
    X(softplus_f, vsoftplus(F(0)))                                      \
    X(asin_f, inverse_sine(F(0), 0))                                    \
    X(acos_f, inverse_sine(F(0), 1))                                    \
    X(sinh_f, vsinh(F(0)))                                              \
    X(cosh_f, vcosh(F(0)))                                              \
    X(atanh_f, vatanh(F(0)))                                            \
    X(hypot_f, vhypot(F(0), F(1)))                                      \
    X(sigmoid_f, vsigmoid(F(0)))                                        \
    X(silu_f, F(0) * vsigmoid(F(0)))                                    \
    X(silu_slope_f, silu_slope(F(0)))                                   \
    X(gelu_f, F(0) * normal_cdf(F(0)))                                  \
    X(gelu_slope_f, gelu_slope(F(0)))                                   \
    X(gelu_tanh_f, F(0) * gelu_gate(F(0)))                              \
    X(gelu_tanh_slope_f, gelu_tanh_slope(F(0)))                         \
    X(pow_w, whole_power(U(0), U(1)))                                   \
    X(abs_i, pick(I(0) < 0, (vf)-U(0), F(0)))                           \
    X(max_i, pick(I(0) > I(1), F(0), F(1)))                             \
    X(min_i, pick(I(0) < I(1), F(0), F(1)))                             \
    X(max_u, pick(U(0) > U(1), F(0), F(1)))                             \
    X(min_u, pick(U(0) < U(1), F(0), F(1)))                             \
    X(quot_u, U(0) / U(1))                                              \
    X(rem_u, U(0) % U(1))                                               \
    X(mulhi_u, multiply_high(U(0), U(1)))                               \
    X(philox_u, philox(U(0), U(1), SAME(2), SAME(3), SAME(4), SAME(5))) \
    X(to_float_u, CONVERT(U(0), vf))                                    \
    X(to_int32_f, saturated_ints(F(0)))                                 \
    X(to_uint32_f, CONVERT(F(0), vu))                                   \
    X(to_float16_f, rounded_to(F(0), F16))                              \
    X(to_bfloat16_f, rounded_to(F(0), BF16))                            \
    X(to_uint8_w, U(0) & 255)

// Comparisons of words, which give bools.
#define TESTS(X)                              \
    X(lt_f, F(0) < F(1))                      \
    X(le_f, F(0) <= F(1))                     \
    X(eq_f, F(0) == F(1))                     \
    X(ne_f, F(0) != F(1))                     \
    X(isnan_f, F(0) != F(0))                  \
    X(isfinite_f, magnitude(F(0)) < INFINITY) \
    X(eq_w, U(0) == U(1))                     \
    X(ne_w, U(0) != U(1))                     \
    X(lt_i, I(0) < I(1))                      \
    X(le_i, I(0) <= I(1))                     \
    X(lt_u, U(0) < U(1))                      \
    X(le_u, U(0) <= U(1))                     \
    X(to_bool_f, F(0) != 0.0f)                \
    X(to_bool_w, U(0) != 0)

// B(n) is argument n as unsigned bytes. These take four times as many elements at a time.
#define BYTE_INSTRUCTIONS(X)                      \
    X(move_b, B(0))                               \
    X(where_b, PICK_BYTES(B(0) == 0, B(2), B(1))) \
    X(neg_b, -B(0))                               \
    X(add_b, B(0) + B(1))                         \
    X(sub_b, B(0) - B(1))                         \
    X(mul_b, B(0) * B(1))                         \
    X(not_b, ~B(0))                               \
    X(and_b, B(0) & B(1))                         \
    X(or_b, B(0) | B(1))                          \
    X(xor_b, B(0) ^ B(1))                         \
    X(max_b, PICK_BYTES(B(0) > B(1), B(0), B(1))) \
    X(min_b, PICK_BYTES(B(0) < B(1), B(0), B(1))) \
    X(lt_b, (B(0) < B(1)) & 1)                    \
    X(le_b, (B(0) <= B(1)) & 1)                   \
    X(eq_b, (B(0) == B(1)) & 1)                   \
    X(ne_b, (B(0) != B(1)) & 1)                   \
    X(to_bool_b, (B(0) != 0) & 1)                 \
    X(invert_bool_b, B(0) ^ 1)

// These take half as many elements at a time. D(n) and L(n) are argument n as doubles and as int64.
// FD(n) widens floats to doubles, ID(n) int32 to doubles, IL(n) int32 to int64, and BOOL64(n) a
// bool to int64. HALF(n) is int32 as it is.
#define SHORT_WIDE_INSTRUCTIONS(X)                 \
    X(move_q, L(0))                                \
    X(where_q, PICK64(BOOL64(0) == 0, D(2), D(1))) \
    X(neg_d, -D(0))                                \
    X(abs_d, magnitude64(D(0)))                    \
    X(add_d, D(0) + D(1))                          \
    X(sub_d, D(0) - D(1))                          \
    X(mul_d, D(0) * D(1))                          \
    X(neg_l, -L(0))                                \
    X(add_l, L(0) + L(1))                          \
    X(sub_l, L(0) - L(1))                          \
    X(mul_l, L(0) * L(1))                          \
    X(and_l, L(0) & L(1))                          \
    X(to_float64_f, FD(0))                         \
    X(to_float64_i, ID(0))                         \
    X(to_int64_i, IL(0))                           \
    X(to_int64_u, IL(0) & 0xffffffff)              \
    X(to_float_d, FLOATS(D(0)))                    \
    X(to_word_l, CONVERT(L(0), half_vi))

#define LONG_WIDE_INSTRUCTIONS(X)                                  \
    X(div_d, D(0) / D(1))                                          \
    X(max_d, PICK64((D(0) > D(1)) | (D(0) != D(0)), D(0), D(1)))   \
    X(min_d, PICK64((D(0) < D(1)) | (D(0) != D(0)), D(0), D(1)))   \
    X(exp_d, exp64(D(0)))                                          \
    X(expm1_d, expm1_64(D(0)))                                     \
    X(log_d, log64(D(0)))                                          \
    X(log1p_d, log1p_64(D(0)))                                     \
    X(sqrt_d, sqrt64(D(0)))                                        \
    X(tanh_d, tanh64(D(0)))                                        \
    X(sin_d, circular(D(0), SINE))                                 \
    X(cos_d, circular(D(0), COSINE))                               \
    X(tan_d, circular(D(0), TANGENT))                              \
    X(round_d, round64(D(0)))                                      \
    X(floor_d, floor64(D(0)))                                      \
    X(ceil_d, -floor64(-D(0)))                                     \
    X(trunc_d, trunc64(D(0)))                                      \
    X(erf_d, erf64(D(0)))                                          \
    X(atan2_d, LIBRARY(atan2))                                     \
    X(pow_d, LIBRARY(pow))                                         \
    X(rem_d, LIBRARY(fmod))                                        \
    X(abs_l, PICK64(L(0) < 0, -L(0), L(0)))                        \
    X(floor_divide_l, floor_quotient64(L(0), L(1)))                \
    X(remainder_l, floor_remainder64(L(0), L(1)))                  \
    X(quot_l, L(0) / L(1))                                         \
    X(rem_l, L(0) % L(1))                                          \
    X(pow_l, long_power(L(0), L(1)))                               \
    X(max_l, PICK64(L(0) > L(1), L(0), L(1)))                      \
    X(min_l, PICK64(L(0) < L(1), L(0), L(1)))                      \
    X(not_l, ~L(0))                                                \
    X(or_l, L(0) | L(1))                                           \
    X(xor_l, L(0) ^ L(1))                                          \
    X(shl_l, (vu64)L(0) << (vu64)(L(1) & 63))                      \
    X(shr_l, L(0) >> (L(1) & 63))                                  \
    X(to_float64_u, longs_as_doubles(IL(0) & 0xffffffff))          \
    X(to_float64_l, longs_as_doubles(L(0)))                        \
    X(to_float64_b, longs_as_doubles(BOOL64(0)))                   \
    X(to_int64_f, saturated_longs(FD(0)))                          \
    X(to_int64_d, saturated_longs(D(0)))                           \
    X(to_int64_b, BOOL64(0))                                       \
    X(to_float_l, longs_as_floats(L(0)))                           \
    X(to_int32_d, CONVERT(D(0), half_vi))                          \
    X(to_uint32_d, CONVERT(CONVERT(D(0), vi64), half_vu))          \
    X(pow_f, FLOATS(float_power(FD(0), FD(1))))                    \
    X(floor_divide_i, whole_as_ints(floor_quotient(ID(0), ID(1)))) \
    X(remainder_i, whole_as_ints(floor_remainder(ID(0), ID(1))))   \
    X(quot_i, CONVERT(ID(0) / ID(1), half_vi))                     \
    X(rem_i, HALF(0) - CONVERT(ID(0) / ID(1), half_vi) * HALF(1))

#define WIDE_TESTS(X)         \
    X(lt_d, D(0) < D(1))      \
    X(le_d, D(0) <= D(1))     \
    X(eq_d, D(0) == D(1))     \
    X(ne_d, D(0) != D(1))     \
    X(isnan_d, D(0) != D(0))  \
    X(lt_l, L(0) < L(1))      \
    X(le_l, L(0) <= L(1))     \
    X(eq_l, L(0) == L(1))     \
    X(ne_l, L(0) != L(1))     \
    X(to_bool_d, D(0) != 0.0) \
    X(to_bool_l, L(0) != 0)
