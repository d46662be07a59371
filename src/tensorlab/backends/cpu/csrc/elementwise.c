// The elementwise op: cuts its operands into blocks for the interpreter.
#include "interpreter.c"

// The last two of at least two axes are cut into blocks.
PLAN(Elementwise, {
    i64 axes, shape[MAX_AXES];
    i64 block_rows, block_cols, blocks, task_blocks;
    i64 only_copies;  // its one input to its one output, so blocks need not fit a register
    Program program;
});

static void elementwise_task(const Call *call, i64 task, const Worker *worker) {
    const Elementwise *e = call->plan;
    const i64 rows = e->shape[e->axes - 2], cols = e->shape[e->axes - 1];
    const i64 across = parts_of(cols, e->block_cols), down = parts_of(rows, e->block_rows);
    char *regs = worker->memory;
    set_constants(&e->program, call->scalars, regs, e->block_rows * e->block_cols);
    Grid grids[MAX_REGISTERS];
    Loaded loaded[MAX_REGISTERS];
    memset(loaded, 0, e->program.inputs * sizeof *loaded);
    i64 first = task * e->task_blocks, matrix = first / (across * down), located = -1;
    i64 row = first / across % down * e->block_rows, col = first % across * e->block_cols;
    EACH_OF_TASK(block, task, e->task_blocks, e->blocks) {
        if (located != matrix)
            locate(&e->program, call->data, e->shape, e->axes - 2, located = matrix, grids);
        const i64 height = smaller(e->block_rows, rows - row),
                  width = smaller(e->block_cols, cols - col);
        if (e->only_copies)
            copy_block(grid_from(grids[1], row, col), grid_from(grids[0], row, col), height, width);
        else
            run_block_after(loaded, &e->program, regs, grids, row, col, height, width,
                            (uint32_t)((matrix * rows + row) * cols + col));
        if ((col += e->block_cols) >= cols) col = 0, row += e->block_rows;
        if (row >= rows) row = 0, matrix++;
    }
    if (e->program.streams) finish_streams();
}

static int elementwise(Call *call) {
    const Elementwise *e = call->plan;
    parallel_for_shares(call, parts_of(e->blocks, e->task_blocks), elementwise_task);
    return 0;
}
