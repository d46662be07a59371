#include "large_squares.cl"
#include "slots.cl"

#if MOMENTS == 0
#define TAKE_MOMENTS(s)
#elif MOMENTS == 1
#define TAKE_MOMENTS(s) CHOOSE(s, m, m_##s);
#else
#define TAKE_MOMENTS(s) CHOOSE(s, m, m_##s), CHOOSE(s, v, v_##s);
#endif
#if REMAINDERS
#define TAKE_REMAINDER(s) CHOOSE(s, r, r_##s);
#else
#define TAKE_REMAINDER(s)
#endif
#define TAKE(s) \
    CHOOSE_SLOT(s, slot), CHOOSE(s, g, g_##s), CHOOSE(s, p, p_##s); \
    TAKE_MOMENTS(s) TAKE_REMAINDER(s)

// The rule of `kernels.StepScalars`, for gradients g, parameters p, moments m and v, and
// remainders r.
KERNEL {
    GLOBAL const g_stored* g = g_0;
    GLOBAL p_stored* p = p_0;
#if MOMENTS > 0
    GLOBAL m_stored* m = m_0;
#endif
#if MOMENTS > 1
    GLOBAL v_stored* v = v_0;
#endif
#if REMAINDERS
    GLOBAL r_stored* r = r_0;
#endif
    Slot slot = {0, 0};
    EACH_SLOT(TAKE)
    const Share share = find_share(GROUP, slot);
    real clip = 1;
    if (has_total_squares) {
        const real squares = LOAD(total_squares, 0), shrunk = LOAD(total_squares, totals > 1);
        if (!(fabs(shrunk) < real_highest)) return;
        const real ratio = max_norm / (squares < real_highest ? sqrt(squares) : sqrt(shrunk) / shrink());
        if (ratio < 1) clip = ratio;
    }
#if MOMENTS == 2
    const real factor1 = totals > 2 ? LOAD(total_squares, 2) : unbias1;
    const real factor2 = totals > 2 ? LOAD(total_squares, 3) : unbias2;
#endif
    EACH_QUAD(share, at) {
        real values[4], direction[4];
        LOAD4(values, p, at, 1, share.end - at, 0);
#if REMAINDERS
        real rest[4];
        LOAD4(rest, r, at, 1, share.end - at, 0);
        FOUR(j) {
            const real whole = values[j] + rest[j];
            if (p_widen(p_narrow(whole)) == values[j]) values[j] = whole;
        }
#endif
        LOAD4(direction, g, at, 1, share.end - at, 0);
        FOUR(j) direction[j] = direction[j] * clip + l2 * values[j];
#if MOMENTS == 1
        real first[4];
        LOAD4(first, m, at, 1, share.end - at, 0);
        FOUR(j) direction[j] += beta1 * first[j];
        STORE4(m, at, 1, share.end - at, direction);
#elif MOMENTS == 2
        real first[4], second[4];
        LOAD4(first, m, at, 1, share.end - at, 0);
        LOAD4(second, v, at, 1, share.end - at, 0);
        FOUR(j) {
            first[j] = beta1 * first[j] + rest1 * direction[j];
            second[j] = beta2 * second[j] + rest2 * direction[j] * direction[j];
            direction[j] = first[j] * factor1 / (sqrt(second[j] * factor2) + eps);
        }
        STORE4(m, at, 1, share.end - at, first);
        STORE4(v, at, 1, share.end - at, second);
#endif
        FOUR(j) values[j] = values[j] * keep - lr * direction[j];
        STORE4(p, at, 1, share.end - at, values);
#if REMAINDERS
        FOUR(j) rest[j] = values[j] - p_widen(p_narrow(values[j]));
        STORE4(r, at, 1, share.end - at, rest);
#endif
    }
}
