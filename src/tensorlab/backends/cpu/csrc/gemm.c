// C = epilogue(A B). A task takes a block of C and packs its own part of B, so tasks never wait for
// each other. That part stays in the second-level cache while strips of TILE_ROWS rows of A pass
// by; each finished strip goes through the epilogue while it is still in the first-level cache.

#define A_BAND 48  // rows of A packed at a time, where A cannot be read as it lies

// A float32 extra that the tile adds in its registers.
typedef struct {
    i64 position, stride[4];  // position is -1 if there is none
} Addend;

typedef struct {
    i64 batch[2], m, n, k;
    i64 a_position, a_dtype, a_stride[4];
    i64 b_position, b_dtype, b_stride[4];
    i64 operands, pairs, prepacked;
    i64 block_m, block_n, block_k;
    i64 prefetch;  // the operands are too large to be in the cache already
    Addend bias, addend;
    i64 direct;        // the sums are the only output, so they go straight there
    Program epilogue;  // over [batch0, batch1, m, n]; its first input is the sums
} Gemm;

// The block of one task.
typedef struct {
    i64 rows, cols, col;
    Grid a, b;
    Grid grids[MAX_REGISTERS];  // of the epilogue's operands
} Block;

INLINE Grid matrix_at(char *at, i64 dtype, const i64 stride[4], const Gemm *g, i64 batch) {
    i64 offset = batch / g->batch[1] * stride[0] + batch % g->batch[1] * stride[1];
    return (Grid){at + offset * width_of(dtype), dtype, stride[2], stride[3]};
}

INLINE i64 gemm_tasks(const Gemm *g) {
    return g->batch[0] * g->batch[1] * parts_of(g->m, g->block_m) * parts_of(g->n, g->block_n);
}

static void find_block(const Call *call, i64 task, Block *block, Grid *bias, Grid *addend) {
    const Gemm *g = call->plan;
    const i64 down = parts_of(g->m, g->block_m), across = parts_of(g->n, g->block_n);
    const i64 batch = task / (down * across), row = task / across % down * g->block_m;
    const i64 col = block->col = task % across * g->block_n;
    block->rows = smaller(g->block_m, g->m - row), block->cols = smaller(g->block_n, g->n - col);
    block->a =
        grid_from(matrix_at(call->data[g->a_position], g->a_dtype, g->a_stride, g, batch), row, 0);
    block->b =
        grid_from(matrix_at(call->data[g->b_position], g->b_dtype, g->b_stride, g, batch), 0, col);
    locate(&g->epilogue, call->data, g->batch, 2, batch, block->grids);
    for (i64 i = 1; i < g->epilogue.inputs + g->epilogue.outputs; i++)
        block->grids[i] = grid_from(block->grids[i], row, col);
    const Addend *added[] = {&g->bias, &g->addend};
    Grid *found[] = {bias, addend};
    for (int i = 0; i < 2; i++) {
        if (added[i]->position < 0) continue;
        Grid whole = matrix_at(call->data[added[i]->position], F32, added[i]->stride, g, batch);
        *found[i] = grid_from(whole, row, col);
    }
}

// Sends `rows` rows of sums, which belong at `row` of the block, through the epilogue.
INLINE void run_epilogue(const Program *p, Register *regs, Block *block, Grid sums, i64 row,
                         i64 rows) {
    const i64 cols = block->cols, step = cols > BLOCK / 4 ? 1 : BLOCK / cols;
    block->grids[0] = grid_from(sums, -row, 0);
    for (i64 r = row; r < row + rows; r += step)
        for (i64 c = 0; c < cols; c += BLOCK)
            run_block(p, regs, block->grids, r, c, smaller(step, row + rows - r),
                      smaller(BLOCK, cols - c), 0);
}

// Queues the share of a rows x cols matrix that is due before strip `strip` of `strips`.
INLINE void want_share(Ahead *ahead, Grid grid, i64 rows, i64 cols, i64 strip, i64 strips) {
    if (grid.col_stride != 1) {
        i64 count = rows;
        grid = flipped(grid), rows = cols, cols = count;
    }
    i64 first = rows * strip / strips;
    want(ahead, grid_from(grid, first, 0), rows * (strip + 1) / strips - first, cols);
}

// Queues what the epilogue of the strip at (row, first) and the strips after it will touch, to be
// fetched while that strip is multiplied.
INLINE void want_for_strip(Ahead *ahead, const Gemm *g, const Block *block, Grid addend, int pack_a,
                           i64 row, i64 first) {
    const Program *epilogue = &g->epilogue;
    const i64 rows = block->rows, cols = block->cols, now = smaller(TILE_ROWS, rows - row);
    const i64 depth = smaller(g->block_k, g->k - first);
    const i64 next_depth = smaller(g->block_k, g->k - first - depth);
    const i64 next_rows = smaller(TILE_ROWS, rows - row - now), band_row = row / A_BAND * A_BAND;
    ahead->next = ahead->count = 0;
    for (i64 i = 1; !g->direct && !next_depth && i < epilogue->inputs + epilogue->outputs; i++)
        want(ahead, grid_from(block->grids[i], row, 0), now, cols);
    if (g->direct)
        want(ahead, grid_from(block->grids[epilogue->inputs], row + now, 0), next_rows, cols);
    if (addend.at && !first) want(ahead, grid_from(addend, row + now, 0), next_rows, cols);
    if (pack_a) {
        const int wraps = band_row + A_BAND >= rows;
        const i64 next_row = wraps ? 0 : band_row + A_BAND;
        want_share(ahead, grid_from(block->a, next_row, wraps ? first + depth : first),
                   smaller(A_BAND, rows - next_row), wraps ? next_depth : depth,
                   (row - band_row) / TILE_ROWS,
                   parts_of(smaller(A_BAND, rows - band_row), TILE_ROWS));
    } else {
        want(ahead, grid_from(block->a, row + now, first), next_rows, depth);
    }
    // The next part of B comes last of all, so that it is not pushed out again.
    const i64 strips = parts_of(rows, TILE_ROWS);
    const i64 late = smaller(strips, 32);
    const i64 left = strips - row / TILE_ROWS;
    if (next_depth && !g->prepacked && left <= late)
        want_share(ahead, grid_from(block->b, first + depth, 0), next_depth, cols, late - left,
                   late);
}

static void gemm_task(const Call *call, i64 task, const Worker *worker) {
    const Gemm *g = call->plan;
    const Program *epilogue = &g->epilogue;
    Block block;
    Grid bias = {0}, addend = {0};
    find_block(call, task, &block, &bias, &addend);
    const i64 rows = block.rows, cols = block.cols, padded_cols = round_up(cols, TILE_COLS);
    const i64 per_word = g->pairs ? 2 : 1, block_words = parts_of(g->block_k, per_word);
    const int pack_a = block.a.col_stride != 1 || g->a_dtype != g->operands ||
                       (g->pairs ? g->k % 2 || block.a.row_stride % 2 || (uintptr_t)block.a.at % 4
                                 : g->a_dtype != F32);
    // One vector more than needed, so that the rows of a band do not share cache sets.
    const i64 band_stride = round_up(block_words, LANES) + LANES;

    // The planner's block sizes keep all of this within the workspace.
    Register *regs = (Register *)worker->memory;
    float *packed_b = regs[epilogue->registers], *band = packed_b + block_words * padded_cols;
    Grid sums = {(char *)(band + A_BAND * band_stride), F32, padded_cols, 1};
    if (g->direct) sums = block.grids[epilogue->inputs];
    const int keep_sums = g->direct || g->k > g->block_k;  // else one strip of them is enough
    set_constants(epilogue, call->scalars, regs, BLOCK);
    Ahead ahead;
    Tile tile = {.a_step = 1,
                 .b_step = TILE_COLS,
                 .c_row = sums.row_stride,
                 .ahead = g->prefetch ? &ahead : NULL};

    for (i64 first = 0; first < g->k; first += g->block_k) {
        const i64 depth = smaller(g->block_k, g->k - first), words = parts_of(depth, per_word);
        const float *panels = packed_b;
        i64 panel_stride = words * TILE_COLS;
        if (g->prepacked) {
            panel_stride = g->k * TILE_COLS;
            panels = (float *)call->data[2] + block.col * g->k + first * TILE_COLS;
        } else {
            pack((Panels){packed_b, TILE_COLS, TILE_COLS, panel_stride},
                 grid_from(block.b, first, 0), depth, cols, g->pairs ? ROW_PAIRS : SINGLE,
                 g->operands);
        }

        for (i64 row = 0; row < rows; row += TILE_ROWS) {
            const i64 now = smaller(TILE_ROWS, rows - row), band_row = row / A_BAND * A_BAND;
            const Grid a = grid_from(block.a, row, first);
            tile.depth = words, tile.a = (float *)a.at, tile.a_row = a.row_stride >> g->pairs;
            if (pack_a) {
                if (row == band_row)
                    pack(plain_rows(band, band_stride), a, smaller(A_BAND, rows - row), depth,
                         g->pairs ? COLUMN_PAIRS : SINGLE, g->operands);
                tile.a = band + (row - band_row) * band_stride, tile.a_row = band_stride;
            }

            if (g->prefetch) want_for_strip(&ahead, g, &block, addend, pack_a, row, first);

            const Grid strip = grid_from(sums, keep_sums ? row : 0, 0);
            for (i64 col = 0; col < cols; col += TILE_COLS) {
                tile.cols = smaller(TILE_COLS, cols - col);
                tile.b = panels + col / TILE_COLS * panel_stride;
                tile.c = (float *)strip.at + col;
                if (first) {
                    tile.bias = NULL, tile.add = tile.c, tile.add_row = tile.c_row;
                } else {
                    tile.bias = bias.at ? (float *)bias.at + col : NULL;
                    tile.add = addend.at ? (float *)grid_from(addend, row, col).at : NULL;
                    tile.add_row = addend.row_stride;
                }
                run_tile(&tile, now, g->pairs);
            }
            if (!g->direct && first + depth == g->k)
                run_epilogue(epilogue, regs, &block, strip, row, now);
        }
    }
}

static int gemm(Call *call) {
    parallel_for(call, gemm_tasks(call->plan), gemm_task);
    return 0;
}
