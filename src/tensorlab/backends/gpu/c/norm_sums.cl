#include "large_squares.cl"

// A row's mean is `rough + fine`: the second pass finds what rounding left of a large one.
typedef struct {
    real rough, fine, factor;
} Norm;

// Powers of two, which round nothing. They keep the sums of the widest row in range.
#define TERM_SHARE (1 / 1048576.0f)
#define GAP_SHARE (shrink() / 1024)

// `sums` are those of the gaps from the rough mean, of their squares and of their large squares.
DEVICE void add_gap(real* sums, real gap) {
    sums[0] = fma(gap, (real)TERM_SHARE, sums[0]);
    sums[1] = fma(gap, gap, sums[1]);
    sums[2] = add_large_square(sums[2], gap, GAP_SHARE);
}

DEVICE real mean_of(real total, idx width) { return total / ((real)width * TERM_SHARE); }

DEVICE Norm norm_of(real rough, const real* sums, idx width, bool centered, real eps) {
    const bool is_large = sums[1] == real_highest;
    const real fine = centered ? mean_of(sums[0], width) : 0, share = is_large ? GAP_SHARE : 1;
    const real variance = (is_large ? sums[2] : sums[1]) / (real)width - (fine * share) * (fine * share);
    const real unit = variance > 0 ? share : 1;  // in a row of equal values, eps is all there is
    const Norm norm = {rough, fine, unit / sqrt((variance < 0 ? 0 : variance) + eps * unit * unit)};
    return norm;
}
