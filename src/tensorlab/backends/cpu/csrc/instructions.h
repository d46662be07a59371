// The instructions of an elementwise program, as X(name, result). A name ends in the type that it
// works on: f for float, i for int32, u for uint32, and w for any 32-bit word. A bool is 0 or 1.
// F(n), I(n) and U(n) are argument n as a vector of that type; LIBM applies a C function by lanes.
#pragma once

#define INSTRUCTIONS(X)                                                                \
    X(move_w, U(0))                                                                    \
    X(where_w, pick(I(0) != 0, F(1), F(2)))                                            \
    X(neg_f, -F(0))                                                                    \
    X(abs_f, magnitude(F(0)))                                                          \
    X(add_f, F(0) + F(1))                                                              \
    X(sub_f, F(0) - F(1))                                                              \
    X(mul_f, F(0) * F(1))                                                              \
    X(div_f, F(0) / F(1))                                                              \
    X(max_f, maximum(F(0), F(1)))                                                      \
    X(min_f, minimum(F(0), F(1)))                                                      \
    X(lt_f, -(F(0) < F(1)))                                                            \
    X(le_f, -(F(0) <= F(1)))                                                           \
    X(eq_f, -(F(0) == F(1)))                                                           \
    X(ne_f, -(F(0) != F(1)))                                                           \
    X(isnan_f, -(F(0) != F(0)))                                                        \
    X(exp_f, vexp(F(0)))                                                               \
    X(log_f, vlog(F(0)))                                                               \
    X(sqrt_f, vsqrt(F(0)))                                                             \
    X(tanh_f, vtanh(F(0)))                                                             \
    X(erf_f, verf(F(0)))                                                               \
    X(round_f, vround(F(0)))                                                           \
    X(floor_f, vfloor(F(0)))                                                           \
    X(ceil_f, -vfloor(-F(0)))                                                          \
    X(trunc_f, with_sign(vfloor(magnitude(F(0))), F(0)))                               \
    X(expm1_f, LIBM(expm1f))                                                           \
    X(log1p_f, LIBM(log1pf))                                                           \
    X(sin_f, LIBM(sinf))                                                               \
    X(cos_f, LIBM(cosf))                                                               \
    X(tan_f, LIBM(tanf))                                                               \
    X(atan2_f, LIBM2(atan2f))                                                          \
    X(pow_f, LIBM2(powf))                                                              \
    X(rem_f, LIBM2(fmodf))                                                             \
    X(sigmoid_f, vsigmoid(F(0)))                                                       \
    X(silu_f, F(0) * vsigmoid(F(0)))                                                   \
    X(silu_slope_f, silu_slope(F(0)))                                                  \
    X(gelu_f, F(0) * normal_cdf(F(0)))                                                 \
    X(gelu_slope_f, normal_cdf(F(0)) + F(0) * 0.39894228f * vexp(-0.5f * F(0) * F(0))) \
    X(gelu_tanh_f, F(0) * gelu_gate(F(0)))                                             \
    X(gelu_tanh_slope_f, gelu_tanh_slope(F(0)))                                        \
    X(neg_w, -U(0))                                                                    \
    X(add_w, U(0) + U(1))                                                              \
    X(sub_w, U(0) - U(1))                                                              \
    X(mul_w, U(0) * U(1))                                                              \
    X(pow_w, whole_power(U(0), U(1)))                                                  \
    X(not_w, ~U(0))                                                                    \
    X(and_w, U(0) & U(1))                                                              \
    X(or_w, U(0) | U(1))                                                               \
    X(xor_w, U(0) ^ U(1))                                                              \
    X(shl_w, U(0) << (U(1) & 31))                                                      \
    X(eq_w, -(U(0) == U(1)))                                                           \
    X(ne_w, -(U(0) != U(1)))                                                           \
    X(abs_i, pick(I(0) < 0, (vf)-U(0), F(0)))                                          \
    X(max_i, pick(I(0) > I(1), F(0), F(1)))                                            \
    X(min_i, pick(I(0) < I(1), F(0), F(1)))                                            \
    X(quot_i, I(0) / I(1))                                                             \
    X(rem_i, I(0) % I(1))                                                              \
    X(shr_i, I(0) >> (I(1) & 31))                                                      \
    X(lt_i, -(I(0) < I(1)))                                                            \
    X(le_i, -(I(0) <= I(1)))                                                           \
    X(max_u, pick(U(0) > U(1), F(0), F(1)))                                            \
    X(min_u, pick(U(0) < U(1), F(0), F(1)))                                            \
    X(quot_u, U(0) / U(1))                                                             \
    X(rem_u, U(0) % U(1))                                                              \
    X(shr_u, U(0) >> (U(1) & 31))                                                      \
    X(lt_u, -(U(0) < U(1)))                                                            \
    X(le_u, -(U(0) <= U(1)))                                                           \
    X(mulhi_u, multiply_high(U(0), U(1)))                                              \
    X(philox_u, philox(U(0), U(1), U(2), U(3), U(4), U(5)))                            \
    X(to_float_i, __builtin_convertvector(I(0), vf))                                   \
    X(to_float_u, __builtin_convertvector(U(0), vf))                                   \
    X(to_int32_f, __builtin_convertvector(F(0), vi))                                   \
    X(to_uint32_f, __builtin_convertvector(F(0), vu))                                  \
    X(to_bool_f, -(F(0) != 0.0f))                                                      \
    X(to_bool_w, -(U(0) != 0))                                                         \
    X(to_float16_f, rounded_to(F(0), F16))                                             \
    X(to_bfloat16_f, rounded_to(F(0), BF16))                                           \
    X(to_uint8_w, U(0) & 255)                                                          \
    X(invert_bool_w, U(0) ^ 1)
