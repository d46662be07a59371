#include "eight_elements.cl"
#include "norm_sums.cl"
#include "rows.cl"

// A team holds a row in registers, so memory is read once: each thread has RUNS times 8 elements.
#define HELD (8 * RUNS)
#define EACH_RUN(r) UNROLL for (int r = 0; r < RUNS; r++)
#define EACH_HELD(i) UNROLL for (int i = 0; i < HELD; i++)
#define COLUMN(row, r) (8 * (row.lane + (r) * row.team))
#define EXISTS(row, i) (COLUMN(row, i / 8) + i % 8 < row.end)

// These move the `count` elements of p from `base`.
#define HOLD(values, p, row, base, count, fill) \
    EACH_RUN(r_) LOAD8(values + 8 * r_, p, base + COLUMN(row, r_), 1, (count) - COLUMN(row, r_), fill)
#define RELEASE(p, row, base, count, values) \
    EACH_RUN(r_) STORE8(p, base + COLUMN(row, r_), 1, (count) - COLUMN(row, r_), values + 8 * r_)

// Normalizes `values` as norm_rows.cl does, and gives the factor. Those past the end stay 0.
// `space` holds 3 * THREADS values.
DEVICE real normalize_held(
    real* values, Row row, idx width, bool centered, real eps, LOCAL real* space
) {
    real rough = 0, sums[3] = {0, 0, 0};
    if (centered) EACH_HELD(i) rough = fma(values[i], (real)TERM_SHARE, rough);
    TEAM_REDUCE(&rough, 1, SUM, row.team, 1, space);
    rough = mean_of(rough, width);
    EACH_HELD(i) {
        values[i] = EXISTS(row, i) ? values[i] - rough : 0;
        add_gap(sums, values[i]);
    }
    TEAM_REDUCE(sums, 3, SUM, row.team, 1, space);
    const Norm norm = norm_of(rough, sums, width, centered, eps);
    EACH_HELD(i) values[i] = EXISTS(row, i) ? (values[i] - norm.fine) * norm.factor : 0;
    return norm.factor;
}
