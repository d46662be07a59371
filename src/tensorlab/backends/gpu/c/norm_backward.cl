#include "norm_rows.cl"

// The normalized `values` of x at column c, and the `slopes` with respect to them.
#define LOAD_SLOPES(values, slopes, norm, row, c) do { \
    real gains_[4]; \
    ROW_LOAD(values, x, row, c, norm.rough); \
    ROW_LOAD(slopes, dy, row, c, 0); \
    LOAD4(gains_, weight, c, 1, has_weight ? row.end - c : 0, 1); \
    FOUR(j) { \
        values[j] = normalized(norm, values[j]); \
        slopes[j] *= gains_[j]; \
    } \
} while (0)

// moments: [rows, 4], what norm_parameters needs to normalize each row again.
KERNEL {
    SHARED(real, space, 3 * THREADS);
    const Row row = find_row(GROUP, team, rows, width);
    const Norm norm = find_norm(x, row, width, centered, eps, space);
    real values[4], slopes[4], means[2] = {0, 0};
    EACH_QUAD(row, c) {
        LOAD_SLOPES(values, slopes, norm, row, c);
        FOUR(j) {
            means[0] += slopes[j];
            means[1] = fma(slopes[j], values[j], means[1]);
        }
    }
    TEAM_REDUCE(means, 2, SUM, team, 1, space);
    const real shift = centered ? means[0] / (real)width : 0, tilt = means[1] / (real)width;
    EACH_QUAD(row, c) {
        LOAD_SLOPES(values, slopes, norm, row, c);
        FOUR(j) slopes[j] = (slopes[j] - values[j] * tilt - shift) * norm.factor;
        ROW_STORE(dx, row, c, slopes);
    }
    if (has_moments && row.lane == 0 && row.number < rows) {
        const real saved[4] = {norm.rough, norm.fine, norm.factor, 0};
        STORE4(moments, 4 * row.number, 1, 4, saved);
    }
}
