// C = epilogue(A B). A task takes a block of C and packs its own part of B, a pass of the depth at
// a time. That part stays in the second-level cache while strips of a few rows of A pass by;
// each finished strip goes through the epilogue while it is still in the first-level cache.

#define A_BAND 48  // rows of A that are taken, and if need be packed, at a time

// A float32 extra that the tile adds in its registers.
PLAN(Addend, {
    i64 position, stride[4];  // position is -1 if there is none
});

PLAN(Gemm, {
    i64 batch[2], m, n, k;
    i64 a_position, a_dtype, a_stride[4];
    i64 b_position, b_dtype, b_stride[4];
    i64 operands, pairs, prepacked;
    i64 matrix_unit;  // only with pairs, and with neither `addend` nor `direct`
    i64 block_m, block_n, block_k;
    i64 prefetch;  // the operands are too large to be in the cache, and so worth helpers
    Addend bias, addend;
    i64 direct;        // the sums are the only output, so they go straight there
    Program epilogue;  // over [batch0, batch1, m, n]; its first input is the sums
});

// The block of one task.
typedef struct {
    i64 rows, cols, col;
    Grid a, b, bias, addend;
    Grid grids[MAX_REGISTERS];  // of the epilogue's operands
} Block;

// One pass over a block: the products with the part of B that starts at the depth `first`.
typedef struct {
    const Gemm *plan;
    Block block;
    i64 first, panel_stride;
    const float *panels;
    Grid sums;  // of the whole block; null if each strip is finished at once
} Pass;

INLINE Grid matrix_at(char *at, i64 dtype, const i64 stride[4], const Gemm *g, i64 batch) {
    i64 offset = batch / g->batch[1] * stride[0] + batch % g->batch[1] * stride[1];
    return (Grid){at + offset * width_of(dtype), dtype, stride[2], stride[3]};
}

INLINE i64 strip_rows(const Gemm *g) { return g->matrix_unit ? UNIT_SIDE : TILE_ROWS; }
INLINE i64 band_rows(const Gemm *g) { return g->matrix_unit ? UNIT_SIDE : A_BAND; }

// The words that hold `depth` values. For the matrix unit, zeros fill the last vector.
INLINE i64 words_of(const Gemm *g, i64 depth) {
    return round_up(parts_of(depth, 1 + g->pairs), g->matrix_unit ? LANES : 1);
}

INLINE i64 gemm_tasks(const Gemm *g) {
    return g->batch[0] * g->batch[1] * parts_of(g->m, g->block_m) * parts_of(g->n, g->block_n);
}

static void find_block(const Call *call, i64 task, Block *block) {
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
    Grid *found[] = {&block->bias, &block->addend};
    for (int i = 0; i < 2; i++) {
        *found[i] = (Grid){0};
        if (added[i]->position < 0) continue;
        Grid whole = matrix_at(call->data[added[i]->position], F32, added[i]->stride, g, batch);
        *found[i] = grid_from(whole, row, col);
    }
}

// Sends `rows` rows of sums, which belong at `row` of the block, through the epilogue.
INLINE void run_epilogue(const Program *p, Register *regs, const Block *block, Grid sums, i64 row,
                         i64 rows) {
    const i64 cols = block->cols, step = cols > BLOCK / 4 ? 1 : BLOCK / cols;
    Grid grids[MAX_REGISTERS];
    grids[0] = grid_from(sums, -row, 0);
    for (i64 i = 1; i < p->inputs + p->outputs; i++) grids[i] = block->grids[i];
    for (i64 r = row; r < row + rows; r += step)
        for (i64 c = 0; c < cols; c += BLOCK)
            run_block(p, regs, grids, r, c, smaller(step, row + rows - r), smaller(BLOCK, cols - c),
                      0);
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
INLINE void want_for_strip(Ahead *ahead, const Gemm *g, const Block *block, int pack_a, i64 row,
                           i64 first) {
    const Grid addend = block->addend;
    const Program *epilogue = &g->epilogue;
    const i64 strip = strip_rows(g), band = band_rows(g);
    const i64 rows = block->rows, cols = block->cols, now = smaller(strip, rows - row);
    const i64 depth = smaller(g->block_k, g->k - first);
    const i64 next_depth = smaller(g->block_k, g->k - first - depth);
    const i64 next_rows = smaller(strip, rows - row - now), band_row = row / band * band;
    ahead->next = ahead->count = 0;
    for (i64 i = 1; !g->direct && !next_depth && i < epilogue->inputs + epilogue->outputs; i++)
        want(ahead, grid_from(block->grids[i], row, 0), now, cols);
    if (g->direct)
        want(ahead, grid_from(block->grids[epilogue->inputs], row + now, 0), next_rows, cols);
    if (addend.at && !first) want(ahead, grid_from(addend, row + now, 0), next_rows, cols);
    if (pack_a) {
        const int wraps = band_row + band >= rows;
        const i64 next_row = wraps ? 0 : band_row + band;
        want_share(ahead, grid_from(block->a, next_row, wraps ? first + depth : first),
                   smaller(band, rows - next_row), wraps ? next_depth : depth,
                   (row - band_row) / strip, parts_of(smaller(band, rows - band_row), strip));
    } else {
        want(ahead, grid_from(block->a, row + now, first), next_rows, depth);
    }
    // The next part of B comes last of all, so that it is not pushed out again.
    const i64 strips = parts_of(rows, strip);
    const i64 late = smaller(strips, 32);
    const i64 left = strips - row / strip;
    if (next_depth && !g->prepacked && left <= late)
        want_share(ahead, grid_from(block->b, first + depth, 0), next_depth, cols, late - left,
                   late);
}

// A thread's own memory. The planner's block sizes keep all of it within the workspace.
typedef struct {
    Register *regs;
    float *packed_b, *band, *sums;
    i64 band_stride;
} Workspace;

static Workspace prepare_workspace(const Call *call, const Worker *worker) {
    const Gemm *g = call->plan;
    const i64 words = words_of(g, g->block_k);
    // One vector more than needed, so that the rows of a band do not share cache sets.
    Workspace w = {(Register *)worker->memory, .band_stride = round_up(words, LANES) + LANES};
    w.packed_b = w.regs[g->epilogue.registers];
    w.band = w.packed_b + (words + 1) * round_up(g->block_n, TILE_COLS);
    w.sums = w.band + A_BAND * w.band_stride;
    set_constants(&g->epilogue, call->scalars, w.regs, BLOCK);
    return w;
}

// Copies a band of a transposed float32 A as [strip][depth + 1][TILE_ROWS], which takes no
// shuffles.
static void copy_strips(float *to, const float *a, i64 step, i64 rows, i64 depth) {
    typedef float Eight __attribute__((vector_size(32), aligned(4)));
    const i64 apart = (depth + 1) * TILE_ROWS;
    for (i64 k = 0; k < depth; k++, to += TILE_ROWS, a += step) {
        if (LIKELY(rows == A_BAND)) {
            // Eight floats are one move, and the next step overwrites the two too many.
            UNROLLED(strip, A_BAND / TILE_ROWS)
                if (strip < A_BAND / TILE_ROWS - 1)
                    *(Eight *)(to + strip * apart) = *(const Eight *)(a + strip * TILE_ROWS);
                else
                    memcpy(to + strip * apart, a + strip * TILE_ROWS, TILE_ROWS * sizeof *a);
            continue;
        }
        float *strip = to;
        i64 row = 0;
        for (; row + TILE_ROWS <= rows; row += TILE_ROWS, strip += apart)
            memcpy(strip, a + row, TILE_ROWS * sizeof *a);
        UNROLLED(r, TILE_ROWS - 1)
            if (row + r < rows) strip[r] = a[row + r];
    }
}

static void gemm_band(const void *shared, i64 band, const void *own) {
    const Pass *pass = shared;
    const Workspace *w = own;
    const Gemm *g = pass->plan;
    const Block *block = &pass->block;
    const i64 first = pass->first, depth = smaller(g->block_k, g->k - first), cols = block->cols;
    const i64 top = band * band_rows(g), bottom = smaller(top + band_rows(g), block->rows);
    const Grid a = grid_from(block->a, top, first), bias = block->bias, addend = block->addend;
    const int pack_a =
        a.col_stride != 1 || g->a_dtype != g->operands || g->matrix_unit ||
        (g->pairs ? g->k % 2 || a.row_stride % 2 || (uintptr_t)a.at % 4 : g->a_dtype != F32);
    Ahead ahead;
    Tile tile = {.depth = words_of(g, depth),
                 .cols = cols,
                 .b = pass->panels,
                 .a = pack_a ? w->band : (float *)a.at,
                 .a_row = pack_a ? w->band_stride : a.row_stride >> g->pairs,
                 .a_step = 1,
                 .b_step = TILE_COLS,
                 .ahead = g->prefetch ? &ahead : NULL};
    i64 row_words = tile.a_row;
    if (pack_a && a.row_stride == 1 && g->a_dtype == F32 && g->operands == F32) {
        copy_strips(w->band, (float *)a.at, a.col_stride, bottom - top, depth);
        tile.a_row = 1, tile.a_step = TILE_ROWS, row_words = depth + 1;
    } else if (pack_a) {
        pack(plain_rows(w->band, w->band_stride), a, bottom - top, depth,
             g->pairs ? COLUMN_PAIRS : SINGLE, g->operands);
    }

    for (i64 row = top, now; row < bottom; row += now, tile.a += now * row_words) {
        now = smaller(strip_rows(g), bottom - row);
        if (g->prefetch) {
            want_for_strip(&ahead, g, block, pack_a, row, first);
            spread_fetches(&tile, parts_of(cols, TILE_COLS));
        }
        const Grid strip = pass->sums.at
                               ? grid_from(pass->sums, row, 0)
                               : (Grid){(char *)w->sums, F32, round_up(cols, TILE_COLS), 1};
        tile.c = (float *)strip.at, tile.c_row = strip.row_stride;
        if (first) {
            tile.add = tile.c, tile.add_row = tile.c_row;
        } else {
            tile.bias = (float *)bias.at;
            tile.add = addend.at ? (float *)grid_from(addend, row, 0).at : NULL;
            tile.add_row = addend.row_stride;
        }
        if (g->matrix_unit)
            run_unit_strip(tile, pass->panel_stride);
        else
            run_strip(&tile, pass->panel_stride, now, g->pairs);
        if (!g->direct && first + depth == g->k)
            run_epilogue(&g->epilogue, w->regs, block, strip, row, now);
    }
}

static void run_passes(const Call *call, i64 task, Offer *offer, const Workspace *w) {
    const Gemm *g = call->plan;
    Pass pass;
    pass.plan = g;
    find_block(call, task, &pass.block);
    const Block *block = &pass.block;
    const i64 bands = parts_of(block->rows, band_rows(g));
    pass.sums = (Grid){NULL, F32, round_up(block->cols, TILE_COLS), 1};
    if (g->k > g->block_k) pass.sums.at = (char *)w->sums;
    if (g->direct) pass.sums = block->grids[g->epilogue.inputs];
    announce(offer, &pass);

    for (pass.first = 0; pass.first < g->k; pass.first += g->block_k) {
        const i64 depth = smaller(g->block_k, g->k - pass.first);
        if (g->prepacked) {
            pass.panel_stride = g->k * TILE_COLS;
            pass.panels = (float *)call->data[2] + block->col * g->k + pass.first * TILE_COLS;
        } else {
            // One row more than needed, so that the panels do not share cache sets.
            pass.panel_stride = (words_of(g, depth) + 1) * TILE_COLS;
            pass.panels = w->packed_b;
            const i64 filled = parts_of(depth, 1 + g->pairs) * TILE_COLS;
            for (i64 panel = 0; panel * TILE_COLS < block->cols; panel++)
                memset(w->packed_b + panel * pass.panel_stride + filled, 0,
                       (words_of(g, depth) * TILE_COLS - filled) * sizeof(float));
            pack((Panels){w->packed_b, TILE_COLS, TILE_COLS, pass.panel_stride},
                 grid_from(block->b, pass.first, 0), depth, block->cols,
                 g->pairs ? ROW_PAIRS : SINGLE, g->operands);
        }
        run_bands(offer, bands, pass.first + depth == g->k, gemm_band, w);
    }
}

static void gemm_task(const Call *call, i64 task, const Worker *worker) {
    SharedCall *shared = (SharedCall *)call;
    const Workspace w = prepare_workspace(call, worker);
    const int matrix_unit = ((const Gemm *)call->plan)->matrix_unit;
    if (matrix_unit) start_matrix_unit();
    if (task < shared->tasks)
        run_passes(call, task, &shared->offers[worker->slot], &w);
    else
        help(shared, worker->slot, gemm_band, &w);
    if (matrix_unit) stop_matrix_unit();
}

static int gemm(Call *call) {
    const Gemm *g = call->plan;
    return run_shared(call, gemm_tasks(g), g->prefetch, gemm_task);
}
