// The product of float64 matrices of any strides. A task takes a block of the dense result, packs
// its columns of B a slab of the depth at a time, and runs a register tile over them.

#define DOUBLE_COLS (2 * WIDE_LANES)
#define DOUBLE_DEPTH 256

PLAN(DoubleGemm, {
    i64 batch[2], m, n, k, a_stride[4], b_stride[4];
    i64 block_m, block_n, block_k;  // a packed block of B fits the workspace
});

// B [depth, cols] as panels [depth, DOUBLE_COLS], with zeros past `cols`.
static void pack_doubles(double *to, const double *b, i64 down, i64 across, i64 depth, i64 cols) {
    const i64 whole = across == 1 ? cols / DOUBLE_COLS * DOUBLE_COLS : 0;
    for (i64 k = 0; k < depth; k++)
        for (i64 col = 0; col < whole; col += DOUBLE_COLS) {
            __builtin_prefetch(b + (k + 4) * down + col);
            memcpy(to + col * depth + k * DOUBLE_COLS, b + k * down + col, 8 * DOUBLE_COLS);
        }
    for (i64 col = whole; col < cols; col += DOUBLE_COLS)
        for (i64 k = 0; k < depth; k++)
            UNROLLED(j, DOUBLE_COLS)
                to[col * depth + k * DOUBLE_COLS + j] =
                    col + j < cols ? b[k * down + (col + j) * across] : 0;
}

// A [rows, depth] as [depth, TILE_ROWS], with zeros past `rows`.
static void pack_double_strip(double *to, const double *a, i64 down, i64 across, i64 rows,
                              i64 depth) {
    for (i64 k = 0; k < depth; k++, to += TILE_ROWS, a += across)
        if (down == 1 && rows == TILE_ROWS)
            memcpy(to, a, 8 * TILE_ROWS), __builtin_prefetch(a + 2 * TILE_ROWS, 0, 2);
        else
            UNROLLED(r, TILE_ROWS) to[r] = r < rows ? a[r * down] : 0;
}

// C = A B, or C += A B if it `adds`, for TILE_ROWS rows of A and a panel. Only `rows` x `cols` of
// that are stored.
INLINE void tile_of_doubles(double *c, i64 pitch, const double *a, i64 a_row, i64 a_step,
                            const double *b, i64 depth, i64 rows, i64 cols, int adds) {
    vf64 sums[TILE_ROWS][2] = {{{0}}};
    UNROLLED(r, TILE_ROWS) __builtin_prefetch(c + r * pitch + DOUBLE_COLS - 1, 1);
    _Pragma("GCC unroll 4") for (i64 k = 0; k < depth; k++, a += a_step, b += DOUBLE_COLS) {
        const vf64 left = (vf64)load(b), right = (vf64)load(b + WIDE_LANES);
        UNROLLED(r, TILE_ROWS)
            sums[r][0] += left * a[r * a_row], sums[r][1] += right * a[r * a_row];
    }
    if (LIKELY(rows == TILE_ROWS && cols == DOUBLE_COLS)) {
        UNROLLED(r, TILE_ROWS)
            UNROLLED(v, 2) {
                double *to = c + r * pitch + v * WIDE_LANES;
                store(to, (vf)(adds ? sums[r][v] + (vf64)load(to) : sums[r][v]));
            }
        return;
    }
    double all[TILE_ROWS][DOUBLE_COLS];
    UNROLLED(r, TILE_ROWS)
        UNROLLED(v, 2) store(all[r] + v * WIDE_LANES, (vf)sums[r][v]);
    for (i64 r = 0; r < rows; r++)
        for (i64 j = 0; j < cols; j++) c[r * pitch + j] = all[r][j] + (adds ? c[r * pitch + j] : 0);
}

static void double_gemm_task(const Call *call, i64 task, const Worker *worker) {
    const DoubleGemm *p = call->plan;
    const i64 *as = p->a_stride, *bs = p->b_stride;
    const i64 down = parts_of(p->m, p->block_m), across = parts_of(p->n, p->block_n);
    const i64 item = task / across / down, top = task / across % down * p->block_m;
    const i64 left = task % across * p->block_n, cols = smaller(p->block_n, p->n - left);
    const i64 outer = item / p->batch[1], inner = item % p->batch[1];
    const double *a = (const double *)call->data[0] + outer * as[0] + inner * as[1];
    const double *b = (const double *)call->data[1] + outer * bs[0] + inner * bs[1] + left * bs[3];
    double *c = (double *)call->data[2] + item * p->m * p->n + left;
    double *panels = (double *)worker->memory, strip[DOUBLE_DEPTH * TILE_ROWS];
    for (i64 start = 0; start < p->k; start += p->block_k) {
        const i64 depth = smaller(p->block_k, p->k - start);
        pack_doubles(panels, b + start * bs[2], bs[2], bs[3], depth, cols);
        for (i64 row = top; row < smaller(top + p->block_m, p->m); row += TILE_ROWS) {
            const i64 rows = smaller(TILE_ROWS, p->m - row);
            const double *from = a + row * as[2] + start * as[3];
            const int in_place = as[3] == 1 && rows == TILE_ROWS;
            if (!in_place) pack_double_strip(strip, from, as[2], as[3], rows, depth);
            for (i64 col = 0; col < cols; col += DOUBLE_COLS)
                tile_of_doubles(c + row * p->n + col, p->n, in_place ? from : strip,
                                in_place ? as[2] : 1, in_place ? 1 : TILE_ROWS,
                                panels + col * depth, depth, rows, smaller(DOUBLE_COLS, cols - col),
                                start > 0);
        }
    }
}

static int double_gemm(Call *call) {
    const DoubleGemm *p = call->plan;
    const i64 blocks = parts_of(p->m, p->block_m) * parts_of(p->n, p->block_n);
    parallel_for(call, p->batch[0] * p->batch[1] * blocks, double_gemm_task);
    return 0;
}
