// Softmax and cross-entropy, on the passes of statistics.c. A batch of rows stays in the cache, so
// reading it again costs less than saving anything about it would. A row of halves must fit the
// workspace as floats.

// The plan of a kernel that works on each row of dense [rows, cols] operands.
PLAN(Rows, {
    i64 rows, cols, task_rows;
    i64 option;    // the op's attribute
    i64 stride;    // of an operand with one value for each row
    i64 dtype[6];  // of each operand
});

INLINE Line operand_row(const Call *call, int position, i64 row) {
    const Rows *p = call->plan;
    return row_of(call->data[position], p->dtype[position], row, p->cols);
}

static int run_rows(Call *call, Task *task) {
    const Rows *p = call->plan;
    parallel_for_shares(call, parts_of(p->rows, p->task_rows), task);
    return 0;
}

// `line`, known at compile time to be dense float32 if `plain`.
INLINE Line of_floats(Line x, const int plain) { return plain ? (Line){x.at, F32, 1, x.count} : x; }

// An operand from `row` on.
INLINE Grid operand_rows(const Call *call, int position, i64 row) {
    const Line first = operand_row(call, position, row);
    return (Grid){first.at, first.dtype, first.count, 1};
}

// The rows of a task, in batches of `count` from `row` on.
#define EACH_BATCH(row, count, p, task)                                                     \
    for (i64 row = (task) * (p)->task_rows, end = smaller(row + (p)->task_rows, (p)->rows), \
             most = smaller(parts_of(4096, (p)->cols), REDUCE_COLS), count;                 \
         (count = smaller(most, end - row)) > 0; row += count)

// A row of doubles. Its last vector is filled up with -inf.
static void softmax_doubles(const double *x, double *y, i64 count, i64 logarithm) {
    const int most = OF_DOUBLES + REDUCE_MAX, sum = OF_DOUBLES + REDUCE_SUM;
    const i64 whole = count / WIDE_LANES * WIDE_LANES;
    vf64 last = splat64(-INFINITY);
    for (i64 i = whole; i < count; i++) last[i - whole] = x[i];
    vf64 best = last;
    for (i64 i = 0; i < whole; i += WIDE_LANES) {
        const vf64 value = (vf64)load(x + i);
        best = PICK64(value > best, value, best);  // a NaN shows in the total
    }
    const double largest = folded_lanes(most, best).real;
    if (whole < count) last = exp64(last - largest);
    double total = whole < count ? folded_lanes(sum, last).real : 0;
    for (i64 start = 0; start < whole; start += WIDE_RUN) {
        vf64 run = {0};
        for (i64 i = start; i < smaller(start + WIDE_RUN, whole); i += WIDE_LANES) {
            const vf64 power = exp64((vf64)load(x + i) - largest);
            store(y + i, (vf)power), run += power;
        }
        total += folded_lanes(sum, run).real;
    }
    for (i64 i = whole; i < count; i++) y[i] = last[i - whole];
    const double factor = logarithm ? log(total) : 1 / total;
    for (i64 i = 0; i < count; i++) y[i] = logarithm ? (x[i] - largest) - factor : y[i] * factor;
}

static void softmax_task(const Call *call, i64 task, const Worker *worker) {
    const Rows *p = call->plan;
    if (p->dtype[0] == F64) {
        EACH_OF_TASK(row, task, p->task_rows, p->rows)
            softmax_doubles((const double *)operand_row(call, 0, row).at,
                            (double *)operand_row(call, 1, row).at, p->cols, p->option);
        return;
    }
    EACH_BATCH(row, count, p, task)
    rescale_columns(p->option ? RESCALE_LOG_SOFTMAX : RESCALE_SOFTMAX,
                    flipped(operand_rows(call, 0, row)), flipped(operand_rows(call, 1, row)),
                    p->cols, count, p->cols < 16, 0, worker);
}

INLINE void softmax_backward_rows(const Call *call, i64 task, const int plain) {
    const Rows *p = call->plan;
    EACH_OF_TASK(row, task, p->task_rows, p->rows) {
        const Line y = of_floats(operand_row(call, 0, row), plain);
        const Line dy = of_floats(operand_row(call, 1, row), plain);
        const Line dx = of_floats(operand_row(call, 2, row), plain);
        Sum sum = {0};
        EACH_VECTOR(i, y.count) sum_add(&sum, p->option ? get(dy, i) : get(dy, i) * get(y, i));
        const float total = (float)sum_total(&sum);
        if (p->option)
            EACH_VECTOR(i, y.count) put(dx, i, get(dy, i) - exp_weight(get(y, i)) * total);
        else
            EACH_VECTOR(i, y.count) put(dx, i, get(y, i) * (get(dy, i) - total));
    }
}

static void softmax_backward_task(const Call *call, i64 task, const Worker *worker) {
    const i64 *dtype = ((const Rows *)call->plan)->dtype;
    if (dtype[0] == F32 && dtype[1] == F32 && dtype[2] == F32)
        softmax_backward_rows(call, task, 1);
    else
        softmax_backward_rows(call, task, 0);
}

static int softmax(Call *call) { return run_rows(call, softmax_task); }
static int softmax_backward(Call *call) { return run_rows(call, softmax_backward_task); }

static int has_bad_target(Call *call) {
    const Rows *p = call->plan;
    for (i64 row = 0; row < p->rows; row++) {
        i64 target = ((const int32_t *)call->data[1])[row];
        if (target != p->option && (target < 0 || target >= p->cols))
            return call->bad_index = target, 1;
    }
    return 0;
}

INLINE int ignores_all(const Rows *p, const int32_t *targets, i64 count) {
    while (count && targets[count - 1] == p->option) count--;
    return !count;
}

static void cross_entropy_task(const Call *call, i64 task, const Worker *worker) {
    const Rows *p = call->plan;
    EACH_BATCH(row, count, p, task) {
        const int32_t *targets = (const int32_t *)call->data[1] + row;
        float *losses = (float *)call->data[2] + row, *counted = (float *)call->data[3] + row;
        for (i64 i = 0; i < count; i++) losses[i] = 0, counted[i] = targets[i] != p->option;
        if (ignores_all(p, targets, count)) continue;
        const Grid logits = operand_rows(call, 0, row);
        const Floats x = read_floats(&logits, count, p->cols, worker);
        Summary s;
        summarize(STATISTIC_LOGSUMEXP, &x, 0, NULL, &s);
        float logs[REDUCE_COLS];
        for (i64 i = 0; i < count; i++) logs[i] = (float)s.total[i];
        take_logs(logs, count);
        for (i64 i = 0; i < count; i++)
            if (counted[i])
                losses[i] = logs[i] - (x.at[i * x.pitch + targets[i]] - (float)s.centre[i]);
    }
}

static void cross_entropy_backward_task(const Call *call, i64 task, const Worker *worker) {
    const Rows *p = call->plan;
    const Line dlosses = {call->data[2], p->dtype[2], p->stride, p->rows};
    EACH_BATCH(row, count, p, task) {
        const int32_t *targets = (const int32_t *)call->data[1] + row;
        const Grid logits = operand_rows(call, 0, row), out = operand_rows(call, 3, row);
        if (ignores_all(p, targets, count)) {
            memset(out.at, 0, count * p->cols * width_of(out.dtype));
            continue;
        }
        const Floats x = read_floats(&logits, count, p->cols, worker);
        const Floats dx = floats_for(out, count, p->cols, worker);
        Summary s;
        summarize(RESCALE_SOFTMAX, &x, 0, &dx, &s);
        for (i64 i = 0; i < count; i++) {
            float *powers = dx.at + i * dx.pitch;
            if (targets[i] == p->option) {
                memset(powers, 0, 4 * p->cols);
                continue;
            }
            const float dloss = get_one(dlosses, row + i), total = (float)s.total[i];
            const float own = (powers[targets[i]] / total - 1) * dloss, factor = dloss / total;
            for (i64 j = 0; j < p->cols; j++) powers[j] *= factor;
            powers[targets[i]] = own;
        }
        write_floats(&out, dx);
    }
}

static int cross_entropy(Call *call) {
    return has_bad_target(call) || run_rows(call, cross_entropy_task);
}

static int cross_entropy_backward(Call *call) {
    return has_bad_target(call) || run_rows(call, cross_entropy_backward_task);
}
