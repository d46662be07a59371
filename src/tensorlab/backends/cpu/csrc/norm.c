// Layer norm and RMS norm, with a Rows plan whose option says whether to centre.

// A row is normalised as ((x - mean) - residue) * factor.
typedef struct {
    float mean, residue, factor;
} Moments;

INLINE vf normalized(vf x, Moments m) { return ((x - m.mean) - m.residue) * m.factor; }

// For a row whose sums have left float32's range.
static Moments moments_in_doubles(Line x, i64 centered, float eps) {
    double mean = 0, squares = 0;
    for (i64 i = 0; centered && i < x.count; i++) mean += get_one(x, i);
    mean /= x.count;
    for (i64 i = 0; i < x.count; i++) squares += (get_one(x, i) - mean) * (get_one(x, i) - mean);
    return (Moments){(float)mean, (float)(mean - (float)mean),
                     (float)(1 / __builtin_sqrt(squares / x.count + eps))};
}

// The mean is taken out before squaring, so a large one does not cancel. What rounding leaves of
// it is the residue.
INLINE Moments moments_of(Line x, i64 centered, float eps) {
    const double share = 1.0 / x.count;
    Sum sum = {0}, gaps = {0}, squares = {0};
    EACH_VECTOR(i, centered ? x.count : 0) sum_add(&sum, get(x, i));
    const float mean = (float)(sum_total(&sum) * share);
    EACH_VECTOR(i, x.count) {
        vf gap = first_lanes(get(x, i) - mean, x.count - i, 0);
        sum_add(&gaps, gap);
        sum_add(&squares, gap * gap);
    }
    const double residue = centered ? sum_total(&gaps) * share : 0;
    const float variance = (float)(sum_total(&squares) * share - residue * residue);
    if (!LIKELY(isfinite(variance))) return moments_in_doubles(x, centered, eps);
    return (Moments){mean, (float)residue,
                     1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + eps)};
}

#define ANY_TYPE (-1)

// `line`, known at compile time to be whole vectors of the type `plain`, unless that is ANY_TYPE.
INLINE Line assuming(Line line, const int plain) {
    return plain == ANY_TYPE ? line : (Line){line.at, plain, 1, line.count / LANES * LANES};
}

// Whether the first `operands` are whole vectors of `dtype`, or absent.
INLINE int all_plain(const Call *call, int operands, i64 dtype) {
    const Rows *p = call->plan;
    int plain = p->cols % LANES == 0;
    for (int i = 0; i < operands; i++) plain &= !call->data[i] || p->dtype[i] == dtype;
    return plain;
}

// x, weight?, bias? -> y
INLINE void norm_rows(const Call *call, i64 task, const int plain) {
    const Rows *p = call->plan;
    const Line weight = assuming(operand_row(call, 1, 0), plain);
    const Line bias = assuming(operand_row(call, 2, 0), plain);
    EACH_OF_TASK(row, task, p->task_rows, p->rows) {
        const Line x = assuming(operand_row(call, 0, row), plain);
        const Line y = assuming(operand_row(call, 3, row), plain);
        const Moments m = moments_of(x, p->option, (float)call->scalars[0]);
        EACH_VECTOR(i, x.count) {
            vf value = normalized(get(x, i), m);
            if (weight.at) value *= get(weight, i);
            put(y, i, bias.at ? value + get(bias, i) : value);
        }
    }
}

static void norm_task(const Call *call, i64 task, const Worker *worker) {
    if (all_plain(call, 4, F32))
        norm_rows(call, task, F32);
    else if (all_plain(call, 4, BF16))
        norm_rows(call, task, BF16);
    else
        norm_rows(call, task, ANY_TYPE);
}

static int norm(Call *call) { return run_rows(call, norm_task); }

// x, weight?, dy -> dx, dweight?, dbias?. Scratch is [tasks, 2, padded cols]: each task's share of
// the last two.
INLINE void norm_backward_rows(const Call *call, i64 task, const int plain) {
    const Rows *p = call->plan;
    const i64 padded = round_up(p->cols, LANES);
    const Line weight = assuming(operand_row(call, 1, 0), plain);
    float *dweight = (float *)call->data[6] + 2 * task * padded, *dbias = dweight + padded;
    memset(dweight, 0, 2 * padded * sizeof *dweight);
    EACH_OF_TASK(row, task, p->task_rows, p->rows) {
        const Line x = assuming(operand_row(call, 0, row), plain);
        const Line dy = assuming(operand_row(call, 2, row), plain);
        const Line dx = assuming(operand_row(call, 3, row), plain);
        const Moments m = moments_of(x, p->option, (float)call->scalars[0]);
        Sum plain_sum = {0}, along_sum = {0};
        EACH_VECTOR(i, x.count) {
            vf y = first_lanes(normalized(get(x, i), m), x.count - i, 0), g = get(dy, i);
            store(dweight + i, load(dweight + i) + g * y);
            store(dbias + i, load(dbias + i) + g);
            if (weight.at) g *= get(weight, i);
            sum_add(&plain_sum, g);
            sum_add(&along_sum, g * y);
        }
        const float mean = p->option ? (float)sum_total(&plain_sum) / p->cols : 0;
        const float along = (float)sum_total(&along_sum) / p->cols;
        EACH_VECTOR(i, x.count) {
            // The zero has the product rounded, as it was for the mean, so that equal ones cancel.
            vf g = weight.at ? get(dy, i) * get(weight, i) + 0.0f : get(dy, i);
            put(dx, i, (g - mean - normalized(get(x, i), m) * along) * m.factor);
        }
    }
}

static void norm_backward_task(const Call *call, i64 task, const Worker *worker) {
    if (all_plain(call, 4, F32))
        norm_backward_rows(call, task, F32);
    else
        norm_backward_rows(call, task, ANY_TYPE);
}

static int norm_backward(Call *call) {
    const Rows *p = call->plan;
    const i64 padded = round_up(p->cols, LANES), tasks = parts_of(p->rows, p->task_rows);
    run_rows(call, norm_backward_task);
    for (int which = 0; which < 2; which++) {
        const Line out = operand_row(call, 4 + which, 0);
        const Grid shares = {call->data[6] + which * padded * sizeof(float), F32, 2 * padded, 1};
        for (i64 col = 0; out.at && col < p->cols; col += REDUCE_COLS) {
            double totals[REDUCE_COLS];
            const i64 cols = smaller(REDUCE_COLS, p->cols - col);
            reduce_columns(REDUCE_SUM, grid_from(shares, 0, col), tasks, cols, totals);
            for (i64 i = 0; i < cols; i++) put_one(out, col + i, (float)totals[i]);
        }
    }
    return 0;
}
