// The sums of an elementwise program's float32 results, which never leave the first-level cache.

// Operands are [outer, length, inner], with the first three strides. The output's are not used.
PLAN(Summed, {
    Reduce reduce;
    Program program;
});

#define SUMMED_TILE 4096  // results that wait to be added

// Runs the program on [lines, length] elements from (first, start) on, into `tile`.
static void fill_tile(const Program *p, void *regs, const Grid *grids, Grid tile, i64 first,
                      i64 start, i64 lines, i64 length) {
    Grid moved[MAX_REGISTERS];
    for (i64 i = 0; i < p->inputs; i++) moved[i] = grid_from(grids[i], first, start);
    moved[p->inputs] = tile;
    const i64 cols = smaller(length, BLOCK), most = BLOCK / cols;
    const i64 rows = cols % LANES && most > LANES ? most / LANES * LANES : most;
    for (i64 row = 0; row < lines; row += rows)
        for (i64 col = 0; col < length; col += cols)
            run_block(p, regs, moved, row, col, smaller(rows, lines - row),
                      smaller(cols, length - col), 0);
}

static void summed_task(const Call *call, i64 task, const Worker *worker) {
    const Reduce *r = call->plan;
    const Program *p = &((const Summed *)call->plan)->program;
    set_constants(p, call->scalars, (void *)worker->memory, BLOCK);
    _Alignas(64) float results[SUMMED_TILE];
    double totals[REDUCE_COLS], part[REDUCE_COLS];
    const i64 across = parts_of(r->inner, r->item_cols), piece = task % r->pieces;
    const i64 begin = r->length * piece / r->pieces, end = r->length * (piece + 1) / r->pieces;
    const i64 results_in_all = r->outer * r->inner, out = p->operand[p->inputs].position;
    EACH_OF_TASK(index, task / r->pieces, r->task_items, r->items) {
        const i64 outer = index / across, col = index % across * r->item_cols;
        const i64 cols = smaller(r->item_cols, r->inner - col), step = SUMMED_TILE / cols;
        Grid grids[MAX_REGISTERS];
        for (i64 i = 0; i < p->inputs; i++) {
            const Operand *o = &p->operand[i];
            char *at = call->data[o->position] + outer * o->stride[0] * width_of(o->dtype);
            const Grid x = {at, o->dtype, o->stride[1], o->stride[2]};
            grids[i] = r->by_columns ? x : flipped(x);
        }
        for (i64 row = begin; row < end; row += step) {
            const i64 rows = smaller(step, end - row);
            const Grid tile = {(char *)results, F32, r->by_columns ? cols : rows, 1};
            double *into = row == begin ? totals : part;
            if (r->by_columns) {
                fill_tile(p, worker->memory, grids, tile, row, col, rows, cols);
                reduce_columns(REDUCE_SUM, tile, rows, cols, into);
            } else {
                fill_tile(p, worker->memory, grids, tile, col, row, cols, rows);
                reduce_lines(REDUCE_SUM, tile, cols, rows, into);
            }
            for (i64 i = 0; i < (row == begin ? 0 : cols); i++) totals[i] += part[i];
        }
        const i64 position = outer * r->inner + col;
        if (r->pieces == 1)
            store_reduced(r, call->data[out], position, totals, cols);
        else
            memcpy((double *)call->data[out + 1] + piece * results_in_all + position, totals,
                   8 * cols);
    }
}

static int summed(Call *call) {
    const Reduce *r = call->plan;
    const Program *p = &((const Summed *)call->plan)->program;
    char *const *out = call->data + p->operand[p->inputs].position;
    parallel_for_shares(call, parts_of(r->items, r->task_items) * r->pieces, summed_task);
    if (r->pieces > 1) store_pieces(r, out[0], (double *)out[1]);
    return 0;
}
