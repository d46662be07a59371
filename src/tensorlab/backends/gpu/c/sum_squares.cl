#include "large_squares.cl"
#include "slots.cl"

#define TAKE(s) CHOOSE_SLOT(s, slot), CHOOSE(s, x, x_##s);

// out: [groups, sums], where the second sum is that of the large squares.
KERNEL {
    SHARED(real, space, 2 * THREADS);
    GLOBAL const x_stored* x = x_0;
    Slot slot = {0, 0};
    EACH_SLOT(TAKE)
    const Share share = find_share(GROUP, slot);
    real values[4], totals[2] = {0, 0};
    EACH_QUAD(share, at) {
        LOAD4(values, x, at, 1, share.end - at, 0);
        FOUR(j) {
            totals[0] = fma(values[j], values[j], totals[0]);
            totals[1] = add_large_square(totals[1], values[j], shrink());
        }
    }
    TEAM_REDUCE(totals, 2, SUM, THREADS, 1, space);
    if (THREAD < sums) out[GROUP * sums + THREAD] = THREAD ? totals[1] : totals[0];
}
