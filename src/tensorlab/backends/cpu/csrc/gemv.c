// A product with at most GEMV_ROWS rows in A. Its time goes into reading B, so B is read once,
// where it lies and in its own type. It takes a Gemm plan without addends.

#define GEMV_ROWS 4
#define GEMV_DEPTH 8192
#define GEMV_LINES 4  // lines of B in flight

// B is contiguous in depth, as a linear layer's weight is: each result is a dot product.
INLINE void add_dots(const float *a, Grid b, float *sums, i64 sums_row, i64 cols, i64 depth,
                     const int rows, const i64 dtype) {
    const i64 whole = depth / LANES * LANES, width = width_of(dtype);
    // The lines lie far apart, so that each is one long stream for the hardware to prefetch.
    const i64 gap = parts_of(cols, GEMV_LINES);
    for (i64 col = 0; col < gap; col++) {
        const char *line[GEMV_LINES];
        vf sum[GEMV_ROWS][GEMV_LINES];
        UNROLLED(l, GEMV_LINES) {
            line[l] = b.at + smaller(col + l * gap, cols - 1) * b.col_stride * width;
            UNROLLED(r, rows) sum[r][l] = (vf){0};
        }
        for (i64 i = 0; i < whole; i += LANES)
            UNROLLED(l, GEMV_LINES) {
                // Into the second-level cache, which can wait for more lines than the first.
                if (i * width % 64 == 0) __builtin_prefetch(line[l] + i * width + 2048, 0, 2);
                vf x = load_as(line[l] + i * width, dtype);
                UNROLLED(r, rows) sum[r][l] += x * load(a + r * GEMV_DEPTH + i);
            }
        UNROLLED(l, GEMV_LINES) {
            if (col + l * gap >= cols) break;
            if (whole < depth) {
                vf x = load_slowly(line[l] + whole * width, dtype, 1, depth - whole);
                UNROLLED(r, rows) sum[r][l] += x * load(a + r * GEMV_DEPTH + whole);
            }
            UNROLLED(r, rows) sums[r * sums_row + col + l * gap] += lane_sum(sum[r][l]);
        }
    }
}

INLINE void add_dots_of(const float *a, Grid b, float *sums, i64 sums_row, i64 cols, i64 depth,
                        const int rows) {
    if (b.dtype == F32)
        add_dots(a, b, sums, sums_row, cols, depth, rows, F32);
    else if (b.dtype == BF16)
        add_dots(a, b, sums, sums_row, cols, depth, rows, BF16);
    else
        add_dots(a, b, sums, sums_row, cols, depth, rows, F16);
}

// B is contiguous along its rows: each is scaled and added to the results. `part` has room for
// them, and takes a run of rows at a time so that long sums do not drift.
static void add_scaled_rows(const float *a, Grid b, float *sums, float *part, i64 sums_row,
                            i64 rows, i64 cols, i64 depth) {
    for (i64 first = 0; first < depth; first += 256) {
        const i64 end = smaller(first + 256, depth);
        memset(part, 0, rows * sums_row * sizeof *part);
        for (i64 k = first; k < end; k += GEMV_LINES) {
            Line line[GEMV_LINES];
            UNROLLED(l, GEMV_LINES) line[l] = line_of(b, smaller(k + l, end - 1), cols);
            EACH_VECTOR(i, cols) {
                vf x[GEMV_LINES];
                UNROLLED(l, GEMV_LINES) x[l] = k + l < end ? get(line[l], i) : (vf){0};
                for (i64 r = 0; r < rows; r++) {
                    vf sum = load(part + r * sums_row + i);
                    UNROLLED(l, GEMV_LINES) sum += x[l] * a[r * GEMV_DEPTH + k + l];
                    store(part + r * sums_row + i, sum);
                }
            }
        }
        EACH_VECTOR(i, rows * sums_row) store(sums + i, load(sums + i) + load(part + i));
    }
}

static void gemv_task(const Call *call, i64 task, const Worker *worker) {
    const Gemm *g = call->plan;
    Block block;
    find_block(call, task, &block);
    const i64 rows = block.rows, cols = block.cols, sums_row = round_up(cols, LANES);
    Register *regs = (Register *)worker->memory;
    float *a = regs[g->epilogue.registers], *sums = a + GEMV_ROWS * GEMV_DEPTH;
    memset(sums, 0, rows * sums_row * sizeof *sums);
    for (i64 first = 0; first < g->k; first += GEMV_DEPTH) {
        const i64 depth = smaller(GEMV_DEPTH, g->k - first);
        const Grid b = grid_from(block.b, first, 0);
        pack(plain_rows(a, GEMV_DEPTH), grid_from(block.a, 0, first), rows, depth, SINGLE,
             g->operands);
        if (b.row_stride != 1)
            add_scaled_rows(a, b, sums, sums + rows * sums_row, sums_row, rows, cols, depth);
        else if (rows == 1)
            add_dots_of(a, b, sums, sums_row, cols, depth, 1);
        else if (rows == 2)
            add_dots_of(a, b, sums, sums_row, cols, depth, 2);
        else if (rows == 3)
            add_dots_of(a, b, sums, sums_row, cols, depth, 3);
        else
            add_dots_of(a, b, sums, sums_row, cols, depth, 4);
    }
    set_constants(&g->epilogue, call->scalars, regs, rows * cols);
    run_epilogue(&g->epilogue, regs, &block, (Grid){(char *)sums, F32, sums_row, 1}, 0, rows);
}

static int gemv(Call *call) {
    parallel_for(call, gemm_tasks(call->plan), gemv_task);
    return 0;
}
