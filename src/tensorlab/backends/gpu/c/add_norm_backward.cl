#include "held_rows.cl"

// Adds up `values` over the teams, as this group's row of one plane of the partial sums.
#define KEEP(values, plane, wanted) do { \
    TEAM_REDUCE(values, HELD, SUM, teams, team, space); \
    const idx start_ = (plane * groups + GROUP) * width; \
    RELEASE(partials, first, start_, wanted && THREAD < team ? width : 0, values); \
} while (0)

// Each team takes `turns` rows, and keeps the sums of its columns meanwhile.
// partials: [3, groups, width], of dweight, dbias and the rows that were stored last.
KERNEL {
    SHARED(real, space, HELD * THREADS);
    SHARED(real, meeting, 3 * THREADS);
    real dgains[HELD], dshifts[HELD], totals[HELD];
    // dbias waits in shared memory, which leaves registers for two groups on a processor.
    EACH_HELD(i) dgains[i] = totals[i] = space[i * THREADS + THREAD] = 0;
    idx turn = 0;
    do {
        const Row row = find_row(GROUP * turns + turn, team, rows, width);
        real values[HELD], slopes[HELD], others[HELD], means[2] = {0, 0};
        HOLD(values, x, row, row.base, row.end, 0);
        HOLD(slopes, dy, row, row.base, row.end, 0);
        const real factor = normalize_held(values, row, width, centered, eps, meeting);
        HOLD(others, weight, row, 0, has_weight ? row.end : 0, 1);
        EACH_HELD(i) {
            dgains[i] = fma(slopes[i], values[i], dgains[i]);
            space[i * THREADS + THREAD] += slopes[i];
            slopes[i] *= others[i];
            means[0] += slopes[i];
            means[1] = fma(slopes[i], values[i], means[1]);
        }
        HOLD(others, addend, row, row.base, has_addend ? row.end : 0, 0);
        TEAM_REDUCE(means, 2, SUM, team, 1, meeting);
        const real shift = centered ? means[0] / (real)width : 0, tilt = means[1] / (real)width;
        EACH_HELD(i) {  // rounded wherever separate passes would have stored it
            const real own = f32_multiply(slopes[i] - values[i] * tilt - shift, factor);
            slopes[i] = dx_widen(dx_narrow(dx_widen(dx_narrow(own)) + others[i]));
            const real last = has_rounded ? rounded_widen(rounded_narrow(slopes[i])) : slopes[i];
            totals[i] += EXISTS(row, i) ? last : 0;
        }
        RELEASE(dx, row, row.base, row.end, slopes);
        RELEASE(rounded, row, row.base, has_rounded ? row.end : 0, slopes);
    } while (++turn < turns);
    const Row first = find_row(0, team, rows, width);
    const idx teams = THREADS / team;
    EACH_HELD(i) dshifts[i] = space[i * THREADS + THREAD];
    BARRIER;
    KEEP(dgains, 0, has_partials);
    KEEP(dshifts, 1, has_partials);
    KEEP(totals, 2, has_partials);
}
