#include "held_rows.cl"

// total = x + addend, and y is its norm. weight, bias: [width].
KERNEL {
    SHARED(real, space, 3 * THREADS);
    const Row row = find_row(GROUP, team, rows, width);
    real values[HELD], others[HELD];
    HOLD(values, x, row, row.base, row.end, 0);
    if (has_addend) {
        HOLD(others, addend, row, row.base, row.end, 0);
        EACH_HELD(i) values[i] = x_widen(x_narrow(values[i] + others[i]));
        RELEASE(total, row, row.base, row.end, values);
    }
    normalize_held(values, row, width, centered, eps, space);
    real gains[HELD];
    HOLD(gains, weight, row, 0, has_weight ? row.end : 0, 1);
    HOLD(others, bias, row, 0, has_bias ? row.end : 0, 0);
    EACH_HELD(i) values[i] = fma(values[i], gains[i], others[i]);
    RELEASE(y, row, row.base, row.end, values);
}
