// Softmax and cross-entropy. A row stays in the cache, so reading it again costs less than saving
// anything about it would.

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
    parallel_for(call, parts_of(p->rows, p->task_rows), task);
    return 0;
}

typedef struct {
    float largest, total;  // total is the sum of exp(x - largest)
} Spread;

// With `powers`, this also stores each exp(x - largest) there.
INLINE Spread spread_as(Line x, const Line *powers) {
    vf best = splat(-INFINITY);
    EACH_VECTOR(i, x.count) best = greater_of(first_lanes(get(x, i), x.count - i, -INFINITY), best);
    const float largest = lane_greatest(best);  // a NaN shows in the total
    Sum sum = {0};
    EACH_VECTOR(i, x.count) {
        const vf power = exp_weight(get(x, i) - largest);
        if (powers) put(*powers, i, power);
        sum_add(&sum, first_lanes(power, x.count - i, 0));
    }
    return (Spread){largest, (float)sum_total(&sum)};
}

// A dense row, known at compile time to be float32.
INLINE Line of_floats(Line x) { return (Line){x.at, F32, 1, x.count}; }

INLINE Spread spread_of(Line x) {
    return x.dtype == F32 ? spread_as(of_floats(x), NULL) : spread_as(x, NULL);
}

// If `y` is float32 it `keeps` the powers, which are then not computed twice.
INLINE void softmax_row(Line x, Line y, i64 logarithm, const int keeps) {
    const Spread s = keeps && !logarithm ? spread_as(x, &y) : spread_of(x);
    const float factor = logarithm ? logf(s.total) : 1 / s.total;
    if (logarithm)
        EACH_VECTOR(i, x.count) put(y, i, (get(x, i) - s.largest) - factor);
    else
        EACH_VECTOR(i, x.count)
            put(y, i, (keeps ? get(y, i) : exp_weight(get(x, i) - s.largest)) * factor);
}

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

// Rows of halves go through the workspace as floats, if they fit.
static void softmax_task(const Call *call, i64 task, const Worker *worker) {
    const Rows *p = call->plan;
    EACH_OF_TASK(row, task, p->task_rows, p->rows) {
        const Line x = operand_row(call, 0, row), y = operand_row(call, 1, row);
        if (x.dtype == F64) {
            softmax_doubles((const double *)x.at, (double *)y.at, x.count, p->option);
            continue;
        }
        if (4 * x.count > WORKSPACE_BYTES && (x.dtype != F32 || y.dtype != F32)) {
            softmax_row(x, y, p->option, 0);
            continue;
        }
        const Line floats = row_of(y.dtype == F32 ? y.at : worker->memory, F32, 0, x.count);
        softmax_row(as_floats(x, (float *)worker->memory), floats, p->option, 1);
        if (y.dtype != F32) copy_line(y, floats);
    }
}

static void softmax_backward_task(const Call *call, i64 task, const Worker *worker) {
    const Rows *p = call->plan;
    EACH_OF_TASK(row, task, p->task_rows, p->rows) {
        const Line y = operand_row(call, 0, row);
        const Line dy = operand_row(call, 1, row);
        const Line dx = operand_row(call, 2, row);
        Sum sum = {0};
        EACH_VECTOR(i, y.count) sum_add(&sum, p->option ? get(dy, i) : get(dy, i) * get(y, i));
        const float total = (float)sum_total(&sum);
        if (p->option)
            EACH_VECTOR(i, y.count) put(dx, i, get(dy, i) - exp_weight(get(y, i)) * total);
        else
            EACH_VECTOR(i, y.count) put(dx, i, get(y, i) * (get(dy, i) - total));
    }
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

static void cross_entropy_task(const Call *call, i64 task, const Worker *worker) {
    const Rows *p = call->plan;
    float *losses = (float *)call->data[2], *counted = (float *)call->data[3];
    EACH_OF_TASK(row, task, p->task_rows, p->rows) {
        const i64 target = ((const int32_t *)call->data[1])[row];
        losses[row] = counted[row] = 0;
        if (target == p->option) continue;
        const Line x = operand_row(call, 0, row);
        const Spread s = spread_of(x);
        losses[row] = logf(s.total) - (get_one(x, target) - s.largest), counted[row] = 1;
    }
}

static void cross_entropy_backward_task(const Call *call, i64 task, const Worker *worker) {
    const Rows *p = call->plan;
    EACH_OF_TASK(row, task, p->task_rows, p->rows) {
        const i64 target = ((const int32_t *)call->data[1])[row];
        const Line x = operand_row(call, 0, row), dx = operand_row(call, 3, row);
        if (target == p->option) {
            memset(dx.at, 0, dx.count * width_of(dx.dtype));
            continue;
        }
        const Spread s = spread_of(x);
        const float dloss = get_one((Line){call->data[2], p->dtype[2], p->stride, p->rows}, row);
        const float factor = dloss / s.total;
        EACH_VECTOR(i, x.count) put(dx, i, exp_weight(get(x, i) - s.largest) * factor);
        put_one(dx, target,
                (exp_weight(splat(get_one(x, target) - s.largest))[0] / s.total - 1) * dloss);
    }
}

static int cross_entropy(Call *call) {
    return has_bad_target(call) || run_rows(call, cross_entropy_task);
}

static int cross_entropy_backward(Call *call) {
    return has_bad_target(call) || run_rows(call, cross_entropy_backward_task);
}
