// Sums and extremes of floats. x: [outer, length, inner] -> out: [outer, inner].

enum { REDUCE_SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD };

#define REDUCE_COLS 1024
#define REDUCE_RUN 32  // steps added in float before the sum moves to a double

PLAN(Reduce, {
    i64 kind, dtype, out_dtype;
    i64 outer, length, inner, stride[3];
    i64 by_columns;  // vectors run along `inner`, rather than along `length`
    i64 item_cols;   // an item is this many results along `inner`, at most REDUCE_COLS
    i64 items, task_items;
    i64 pieces;    // `length` is cut into these; with several, scratch is 64-bit [pieces, results]
    i64 averages;  // whether each sum is divided by `length`
    i64 checks;    // whether a sum of integers that does not fit is a fault
});

// One piece of one item.
typedef struct {
    Grid x;  // [rows, cols]
    i64 rows, cols;
    i64 position;  // of its first result
    void *share;   // its place in the scratch
} ReduceItem;

INLINE ReduceItem reduce_item(const Call *call, i64 index, i64 piece) {
    const Reduce *r = call->plan;
    const i64 across = parts_of(r->inner, r->item_cols), outer = index / across;
    const i64 col = index % across * r->item_cols, position = outer * r->inner + col;
    const i64 first = r->length * piece / r->pieces, end = r->length * (piece + 1) / r->pieces;
    const Grid x = {call->data[0] + outer * r->stride[0] * width_of(r->dtype), r->dtype,
                    r->stride[1], r->stride[2]};
    char *share =
        r->pieces == 1 ? NULL : call->data[2] + 8 * (piece * r->outer * r->inner + position);
    return (ReduceItem){grid_from(x, first, col), end - first,
                        smaller(r->item_cols, r->inner - col), position, share};
}

// The line as adjacent float32: where it lies, or else in `buffer`.
INLINE Line as_floats(Line x, float *buffer) {
    const int plain = x.dtype == F32 && x.stride == 1;
    if (!plain) copy_line(row_of(buffer, F32, 0, x.count), x);
    return row_of(plain ? x.at : (char *)buffer, F32, 0, x.count);
}

// A minimum is the maximum of the negated values, and is negated back when it is stored.
INLINE vf signed_for(i64 kind, vf x) { return (vf)((vi)x ^ (kind == REDUCE_MIN ? INT32_MIN : 0)); }

INLINE double combine(i64 kind, double a, double b) {
    return kind == REDUCE_SUM ? a + b : a > b || a != a ? a : b;
}

// The elements past the last whole vector of a dense line, with `rest` in the other lanes.
INLINE vf last_lanes(const char *at, const int dtype, i64 count, float rest) {
    if (count < LANES) return first_lanes(load_slowly(at, dtype, 1, count), count, rest);
    const vf x = load_as(at + (count - LANES) * width_of(dtype), dtype);
    return pick(lane_numbers() >= (int32_t)(LANES - count % LANES), x, splat(rest));
}

// Reduces a dense line to one vector. Four go side by side, so that no step waits for the last.
INLINE vf reduce_run(const int kind, const char *at, const int dtype, i64 count) {
    const float neutral = kind == REDUCE_SUM ? 0 : kind == REDUCE_MAX ? -INFINITY : INFINITY;
    vf lanes[4];
    vi is_nan = {0};
#define JOINED(a, b) \
    (kind == REDUCE_SUM ? a + b : kind == REDUCE_MAX ? greater_of(a, b) : lesser_of(a, b))
#define TAKE(k, x)                                                    \
    {                                                                 \
        const vf value = x;                                           \
        lanes[k] = JOINED(lanes[k], value), is_nan |= value != value; \
    }
    UNROLLED(k, 4) lanes[k] = splat(neutral);
    i64 i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        UNROLLED(k, 4) TAKE(k, load_as(at + (i + k * LANES) * width_of(dtype), dtype));
    UNROLLED(k, 3)
        if (i + (k + 1) * LANES <= count)
            TAKE(k, load_as(at + (i + k * LANES) * width_of(dtype), dtype));
    if (count % LANES) TAKE(3, last_lanes(at, dtype, count, neutral));
    const vf low = JOINED(lanes[0], lanes[1]), high = JOINED(lanes[2], lanes[3]);
    const vf all = JOINED(low, high);
    return kind == REDUCE_SUM ? all : pick(is_nan, splat(NAN), signed_for(kind, all));
#undef TAKE
#undef JOINED
}

// `dtype` is bfloat16 for dense lines of that type. Any others are read as floats.
INLINE void reduce_lines_as(const int kind, const int dtype, Grid x, i64 count, i64 length,
                            double *totals) {
    enum { RUN = REDUCE_RUN * 4 * LANES };
    float buffer[RUN];
    const int in_place = dtype == BF16 || (x.dtype == F32 && x.col_stride == 1);
    const i64 pitch = x.row_stride * width_of(x.dtype);
#define REDUCED(first, size)                                                                       \
    reduce_run(                                                                                    \
        kind, in_place ? first : as_floats((Line){first, x.dtype, x.col_stride, size}, buffer).at, \
        dtype, size)
    for (i64 row = 0; length > RUN && row < count; row++)
        for (i64 i = 0; i < length; i += RUN) {
            const vf run = REDUCED(grid_from(x, row, i).at, smaller(RUN, length - i));
            const double total = kind == REDUCE_SUM ? lane_sum(run) : lane_maximum(run);
            totals[row] = i ? combine(kind, totals[row], total) : total;
        }
    // The vectors of LANES short lines are transposed, so that nothing is joined across lanes.
    for (i64 row = 0; length <= RUN && row < count; row += LANES) {
        const i64 lines = smaller(LANES, count - row);
        vf runs[LANES];
        for (i64 k = 0; k < LANES; k++)
            runs[k] = k < lines ? REDUCED(x.at + (row + k) * pitch, length) : splat(0);
        transpose(runs);
        UNROLL for (int n = LANES / 2; n; n /= 2) UNROLLED(k, n) runs[k] =
            kind == REDUCE_SUM ? runs[k] + runs[k + n] : maximum(runs[k], runs[k + n]);
        float results[LANES];
        store(results, runs[0]);
        for (i64 k = 0; k < lines; k++) totals[row + k] = results[k];
    }
#undef REDUCED
}

// Reduces each of the `count` rows of `x`.
static void reduce_lines(i64 kind, Grid x, i64 count, i64 length, double *totals) {
    if (kind == REDUCE_SUM && x.dtype == BF16 && x.col_stride == 1)
        reduce_lines_as(REDUCE_SUM, BF16, x, count, length, totals);
    else if (kind == REDUCE_SUM)
        reduce_lines_as(REDUCE_SUM, F32, x, count, length, totals);
    else if (kind == REDUCE_MAX)
        reduce_lines_as(REDUCE_MAX, F32, x, count, length, totals);
    else
        reduce_lines_as(REDUCE_MIN, F32, x, count, length, totals);
}

// Takes `count` rows, one or four, into `run`. `dtype` is as in `reduce_lines_as`.
INLINE void take_rows(i64 kind, const int dtype, Grid x, const int count, i64 cols, float *run) {
    float buffers[4][REDUCE_COLS];
    const char *rows[4];
    UNROLLED(k, count) {
        const Line row = line_of(x, k, cols);
        rows[k] = dtype == BF16 ? row.at : as_floats(row, buffers[k]).at;
    }
#define TAKE(read)                                                             \
    {                                                                          \
        vf total = load(run + i);                                              \
        if (kind == REDUCE_SUM)                                                \
            UNROLLED(k, count) total += read;                                  \
        else                                                                   \
            UNROLLED(k, count) total = maximum(total, signed_for(kind, read)); \
        store(run + i, total);                                                 \
    }
    i64 i = 0;
    for (; i + LANES <= cols; i += LANES) TAKE(load_as(rows[k] + i * width_of(dtype), dtype));
    if (i < cols) TAKE(load_slowly(rows[k] + i * width_of(dtype), dtype, 1, cols - i));
#undef TAKE
}

static void reduce_columns(i64 kind, Grid x, i64 rows, i64 cols, double *totals) {
    if (cols < 32 && rows >= 1024 && x.row_stride == cols && x.col_stride == 1) {
        // Short rows are laid side by side to fill the vectors.
        const i64 side = 32 / cols * LANES, height = rows / side;
        double wide[32 * LANES];
        reduce_columns(kind, (Grid){x.at, x.dtype, side * cols, 1}, height, side * cols, wide);
        reduce_columns(kind, grid_from(x, height * side, 0), rows % side, cols, totals);
        for (i64 k = 0; k < side; k++)
            for (i64 i = 0; i < cols; i++) totals[i] = combine(kind, totals[i], wide[k * cols + i]);
        return;
    }
    float run[REDUCE_COLS];
    for (i64 start = 0; start == 0 || start < rows; start += REDUCE_RUN) {
        EACH_VECTOR(i, cols) store(run + i, splat(kind == REDUCE_SUM ? 0 : -INFINITY));
        const i64 end = smaller(start + REDUCE_RUN, rows);
        i64 row = start;
        if (kind == REDUCE_SUM && x.dtype == BF16 && x.col_stride == 1 && cols % LANES == 0)
            for (; row + 4 <= end; row += 4)
                take_rows(REDUCE_SUM, BF16, grid_from(x, row, 0), 4, cols, run);
        for (; row + 4 <= end; row += 4) take_rows(kind, F32, grid_from(x, row, 0), 4, cols, run);
        for (; row < end; row++) take_rows(kind, F32, grid_from(x, row, 0), 1, cols, run);
        if (start == 0)
            for (i64 i = 0; i < cols; i++) totals[i] = run[i];
        else
            for (i64 i = 0; i < cols; i++) totals[i] = combine(kind, totals[i], run[i]);
    }
}

static void store_reduced(const Reduce *r, char *out, i64 position, double *totals, i64 count) {
    for (i64 i = 0; i < (r->kind == REDUCE_MIN ? count : 0); i++) totals[i] = -totals[i];
    for (i64 i = 0; i < (r->averages ? count : 0); i++) totals[i] /= r->length;
    narrow_run(out + position * width_of(r->out_dtype), r->out_dtype, (const Wide *)totals, count);
}

// An item's elements, which are moved to the workspace if its columns are short lines.
INLINE Grid by_rows(const ReduceItem *item, const Worker *worker) {
    if (!has_short_columns(item->x, item->rows)) return item->x;
    read_rows((float *)worker->memory, &item->x, item->rows, item->cols);
    return (Grid){worker->memory, F32, item->cols, 1};
}

static void reduce_task(const Call *call, i64 task, const Worker *worker) {
    const Reduce *r = call->plan;
    double totals[REDUCE_COLS];
    EACH_OF_TASK(index, task / r->pieces, r->task_items, r->items) {
        const ReduceItem item = reduce_item(call, index, task % r->pieces);
        if (r->by_columns)
            reduce_columns(r->kind, by_rows(&item, worker), item.rows, item.cols, totals);
        else
            reduce_lines(r->kind, flipped(item.x), item.cols, item.rows, totals);
        if (r->pieces == 1)
            store_reduced(r, call->data[1], item.position, totals, item.cols);
        else
            memcpy(item.share, totals, 8 * item.cols);
    }
}

// Joins the pieces' totals, and stores them.
static void store_pieces(const Reduce *r, char *out, double *totals) {
    const i64 results = r->outer * r->inner;
    for (i64 piece = 1; piece < r->pieces; piece++)
        for (i64 i = 0; i < results; i++)
            totals[i] = combine(r->kind, totals[i], totals[piece * results + i]);
    for (i64 i = 0; i < results; i += REDUCE_COLS)
        store_reduced(r, out, i, totals + i, smaller(REDUCE_COLS, results - i));
}

static int reduce(Call *call) {
    const Reduce *r = call->plan;
    parallel_for_shares(call, parts_of(r->items, r->task_items) * r->pieces, reduce_task);
    if (r->pieces > 1) store_pieces(r, call->data[1], (double *)call->data[2]);
    return 0;
}

// The results lie side by side, each with its best value so far.
static void arg_reduce_columns(i64 kind, const ReduceItem *item, int32_t *out) {
    const i64 cols = item->cols;
    float best[REDUCE_COLS], places[REDUCE_COLS], buffer[REDUCE_COLS];
    EACH_VECTOR(i, cols) store(best + i, splat(-INFINITY)), store(places + i, splat(0));
    for (int32_t row = 0; row < item->rows; row++) {
        const Line x = as_floats(line_of(item->x, row, cols), buffer);
        EACH_VECTOR(i, cols) {
            const vf value = signed_for(kind, get(x, i)), old = load(best + i);
            const vi wins = ~(value <= old) & (old == old);
            store(best + i, pick(wins, value, old));
            store(places + i, pick(wins, (vf)((vi){0} + row), load(places + i)));
        }
    }
    memcpy(out, places, 4 * cols);
}

// Finds the extreme, then its first place. NaN is the extreme of any line that holds one.
static void arg_reduce_lines(i64 kind, const ReduceItem *item, int32_t *out) {
    double extremes[REDUCE_COLS];
    reduce_lines(kind, flipped(item->x), item->cols, item->rows, extremes);
    for (i64 col = 0; col < item->cols; col++) {
        const Line x = line_of(flipped(item->x), col, item->rows);
        const vf best = signed_for(kind, splat((float)extremes[col]));
        EACH_VECTOR(i, x.count) {
            const vf values = get(x, i);
            const uint32_t found = lane_bits((values == best) | (values != values));
            if (!found) continue;
            out[col] = (int32_t)(i + __builtin_ctz(found));
            break;
        }
    }
}

static void arg_reduce_task(const Call *call, i64 task, const Worker *worker) {
    const Reduce *r = call->plan;
    EACH_OF_TASK(index, task, r->task_items, r->items) {
        ReduceItem item = reduce_item(call, index, 0);
        if (r->by_columns) item.x = by_rows(&item, worker);
        (r->by_columns ? arg_reduce_columns : arg_reduce_lines)(
            r->kind, &item, (int32_t *)call->data[1] + item.position);
    }
}

static int arg_reduce(Call *call) {
    const Reduce *r = call->plan;
    parallel_for_shares(call, parts_of(r->items, r->task_items), arg_reduce_task);
    return 0;
}
