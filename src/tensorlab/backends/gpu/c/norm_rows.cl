#include "norm_sums.cl"
#include "rows.cl"

// Without `centered` the mean is taken as 0. `space` holds 3 * THREADS values.
DEVICE Norm find_norm(
    GLOBAL const x_stored* x, Row row, idx width, bool centered, real eps, LOCAL real* space
) {
    real values[4], rough = 0, sums[3] = {0, 0, 0};
    if (centered) EACH_QUAD(row, c) {
        ROW_LOAD(values, x, row, c, 0);
        FOUR(j) rough = fma(values[j], (real)TERM_SHARE, rough);
    }
    TEAM_REDUCE(&rough, 1, SUM, row.team, 1, space);
    rough = mean_of(rough, width);
    EACH_QUAD(row, c) {
        ROW_LOAD(values, x, row, c, rough);
        FOUR(j) add_gap(sums, values[j] - rough);
    }
    TEAM_REDUCE(sums, 3, SUM, row.team, 1, space);
    return norm_of(rough, sums, width, centered, eps);
}

DEVICE real normalized(Norm norm, real value) {
    return (value - norm.rough - norm.fine) * norm.factor;
}
