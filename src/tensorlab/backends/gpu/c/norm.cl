#include "norm_rows.cl"

// weight, bias: [width].
KERNEL {
    SHARED(real, space, 3 * THREADS);
    const Row row = find_row(GROUP, team, rows, width);
    const Norm norm = find_norm(x, row, width, centered, eps, space);
    EACH_QUAD(row, c) {
        real values[4], gains[4], shifts[4];
        ROW_LOAD(values, x, row, c, 0);
        LOAD4(gains, weight, c, 1, has_weight ? row.end - c : 0, 1);
        LOAD4(shifts, bias, c, 1, has_bias ? row.end - c : 0, 0);
        FOUR(j) values[j] = fma(normalized(norm, values[j]), gains[j], shifts[j]);
        ROW_STORE(y, row, c, values);
    }
}
