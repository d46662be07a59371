// Statistics of floats along the axis of a Reduce plan, and the ops that rescale by one. An item
// fits the cache, so only the first of its passes waits for memory.
//
// Squares are added in doubles, where no float's square overflows or vanishes.

enum {
    STATISTIC_VAR,
    STATISTIC_STD,
    STATISTIC_NORM,
    STATISTIC_LOGSUMEXP,
    RESCALE_NORMALIZE,  // from here on, the output is like x, and there is one piece
    RESCALE_SOFTMAX,
    RESCALE_LOG_SOFTMAX,
};

// An item that is not dense float32 must fit the workspace. Scratch is double [2, pieces, results].
PLAN(Statistic, {
    Reduce reduce;
    i64 number;  // the bits of a double: a variance's divisor, or the least norm to divide by
    i64 out_stride[3];
});

// Dense lines of floats. A statistic runs along each line, or down each column.
typedef struct {
    float *at;
    i64 pitch, lines, length;
} Floats;

// For each result: a mean and the sum of the squared gaps from it, or 0 and the sum of the squares,
// or the largest value and the sum of exp(x - largest).
typedef struct {
    double centre[REDUCE_COLS], total[REDUCE_COLS];
} Summary;

INLINE Grid floats_grid(Floats x) { return (Grid){(char *)x.at, F32, x.pitch, 1}; }

// `x` itself if it is such lines, and else room for them in the workspace.
INLINE Floats floats_for(Grid x, i64 lines, i64 length, const Worker *worker) {
    const int in_place = x.dtype == F32 && x.col_stride == 1;
    return in_place ? (Floats){(float *)x.at, x.row_stride, lines, length}
                    : (Floats){(float *)worker->memory, length, lines, length};
}

// The sums of the gaps from a line's first value, and of their squares, give its mean and the sum
// of the squared gaps from that. A large mean does not cancel.
INLINE void settle_gaps(double first, double gaps, double squares, double share, double *mean,
                        double *total) {
    const double rest = squares - gaps * gaps * share;
    *mean = first + gaps * share, *total = rest < 0 ? 0 : rest;
}

// `share` is 1 / count.
INLINE void squares_of_line(const float *x, i64 count, const int centred, double share,
                            double *mean, double *total) {
    const double first = centred ? x[0] : 0;
    vf64 gaps[4] = {{0}}, squares[4] = {{0}};
#define TAKE(k, i)                                                   \
    {                                                                \
        const vf64 gap = load_wide((const char *)x, F32, i) - first; \
        gaps[k] += gap, squares[k] += gap * gap;                     \
    }
    i64 i = 0;
    for (; i + 4 * WIDE_LANES <= count; i += 4 * WIDE_LANES)
        UNROLLED(k, 4) TAKE(k, i + k * WIDE_LANES);
    for (; i + WIDE_LANES <= count; i += WIDE_LANES) TAKE(0, i);
#undef TAKE
    const int op = OF_DOUBLES + REDUCE_SUM;
    double gap_sum = folded_lanes(op, (gaps[0] + gaps[1]) + (gaps[2] + gaps[3])).real;
    double square_sum =
        folded_lanes(op, (squares[0] + squares[1]) + (squares[2] + squares[3])).real;
    for (; i < count; i++) gap_sum += x[i] - first, square_sum += (x[i] - first) * (x[i] - first);
    settle_gaps(first, centred ? gap_sum : 0, square_sum, share, mean, total);
}

INLINE void squares_of_columns(Floats x, const int centred, Summary *s) {
    double gaps[REDUCE_COLS], *first = s->centre, *squares = s->total;
    for (i64 i = 0; i < x.length; i++) first[i] = centred ? x.at[i] : 0, gaps[i] = squares[i] = 0;
    i64 line = 0;
#define TAKE_LINES(count)                                                                      \
    for (; line + count <= x.lines; line += count) {                                           \
        const float *at = x.at + line * x.pitch;                                               \
        i64 i = 0;                                                                             \
        for (; i + WIDE_LANES <= x.length; i += WIDE_LANES) {                                  \
            const vf64 centre = centred ? (vf64)load(first + i) : (vf64){0};                   \
            vf64 sum = (vf64)load(gaps + i), square = (vf64)load(squares + i);                 \
            UNROLLED(k, count) {                                                               \
                const vf64 gap = load_wide((const char *)(at + k * x.pitch), F32, i) - centre; \
                sum += gap, square += gap * gap;                                               \
            }                                                                                  \
            if (centred) store(gaps + i, (vf)sum);                                             \
            store(squares + i, (vf)square);                                                    \
        }                                                                                      \
        for (; i < x.length; i++)                                                              \
            UNROLLED(k, count) {                                                               \
                const double gap = at[k * x.pitch + i] - first[i];                             \
                gaps[i] += gap, squares[i] += gap * gap;                                       \
            }                                                                                  \
    }
    TAKE_LINES(4);
    TAKE_LINES(1);
#undef TAKE_LINES
    for (i64 i = 0; centred && i < x.length; i++)
        settle_gaps(first[i], gaps[i], squares[i], 1.0 / x.lines, first + i, squares + i);
}

INLINE void sum_squares_of(Floats x, int by_columns, const int centred, Summary *s) {
    if (by_columns) return squares_of_columns(x, centred, s);
    for (i64 line = 0; line < x.lines; line++)
        squares_of_line(x.at + line * x.pitch, x.length, centred, 1.0 / x.length, s->centre + line,
                        s->total + line);
}

// Runs the statement for each vector of `x`, with `count` as the number of its lanes that are in
// the line. Whole vectors have a loop of their own.
#define EACH_PART(i, count, length, ...)            \
    {                                               \
        i64 i = 0;                                  \
        for (; i + LANES <= (length); i += LANES) { \
            const i64 count = LANES;                \
            __VA_ARGS__;                            \
        }                                           \
        const i64 count = (length) - i;             \
        if (count) {                                \
            __VA_ARGS__;                            \
        }                                           \
    }

INLINE vf load_part(const float *at, i64 count) { return get(row_of(at, F32, 0, count), 0); }
INLINE void store_part(float *at, i64 count, vf x) { put(row_of(at, F32, 0, count), 0, x); }

// If it `keeps` the powers, they go to `y`.
INLINE void sum_powers_of(Floats x, int by_columns, const int keeps, Floats y, Summary *s) {
    float tops[REDUCE_COLS], run[REDUCE_COLS];
    if (by_columns) {
        reduce_columns(REDUCE_MAX, floats_grid(x), x.lines, x.length, s->centre);
        for (i64 i = 0; i < x.length; i++) tops[i] = (float)s->centre[i], s->total[i] = 0;
    } else {
        reduce_lines(REDUCE_MAX, floats_grid(x), x.lines, x.length, s->centre);
    }
    // This pass does the arithmetic, so it also asks for the memory that later passes would wait
    // for.
    const i64 next_item = x.pitch == x.length ? x.lines * x.length : x.length;
    for (i64 line = 0; line < x.lines; line++) {
        const float *from = x.at + line * x.pitch;
        float *to = y.at + line * y.pitch;
        for (i64 i = 0; x.length <= REDUCE_COLS && i < x.length; i += 16) {
            __builtin_prefetch(from + next_item + i, 0, 2);
            __builtin_prefetch(to + y.pitch + i, 1);
        }
        if (by_columns) {
            if (line % REDUCE_RUN == 0)
                EACH_VECTOR(i, x.length) store(run + i, splat(0));
            EACH_PART(i, count, x.length, {
                const vf power =
                    exp_weight(load_part(from + i, count) - load_part(tops + i, count));
                if (keeps) store_part(to + i, count, power);
                store(run + i, load(run + i) + power);
            });
            if ((line + 1) % REDUCE_RUN == 0 || line + 1 == x.lines)
                for (i64 i = 0; i < x.length; i++) s->total[i] += run[i];
        } else {
            const float top = (float)s->centre[line];
            Sum sum = {0};
            EACH_PART(i, count, x.length, {
                const vf power = exp_weight(load_part(from + i, count) - top);
                if (keeps) store_part(to + i, count, power);
                sum_add(&sum, first_lanes(power, count, 0));
            });
            s->total[line] = sum_total(&sum);
        }
    }
}

// Replaces each of `count` floats, in an array of whole vectors, by its logarithm.
INLINE void take_logs(float *x, i64 count) {
    EACH_VECTOR(i, count) store(x + i, vlog(load_part(x + i, smaller(count - i, LANES))));
}

static void store_statistic(const Call *call, i64 position, const double *centre, double *total,
                            i64 count) {
    const Statistic *p = call->plan;
    const i64 kind = p->reduce.kind, dtype = p->reduce.out_dtype;
    const double divisor = ((Wide){.whole = p->number}).real;
    if (kind == STATISTIC_LOGSUMEXP) {
        float logs[REDUCE_COLS];
        for (i64 i = 0; i < count; i++) logs[i] = (float)total[i];
        take_logs(logs, count);
        for (i64 i = 0; i < count; i++) total[i] = centre[i] + (isfinite(centre[i]) ? logs[i] : 0);
    } else {
        for (i64 i = 0; i < (kind == STATISTIC_NORM ? 0 : count); i++) total[i] /= divisor;
        for (i64 i = 0; i < (kind == STATISTIC_VAR ? 0 : count); i++)
            total[i] = __builtin_sqrt(total[i]);
    }
    narrow_run(call->data[1] + position * width_of(dtype), dtype, (const Wide *)total, count);
}

// Each result of a rescaling has two numbers, `a` and `b`.
INLINE vf rescaled(const int kind, vf x, vf a, vf b) {
    return kind == RESCALE_SOFTMAX ? x * b : kind == RESCALE_NORMALIZE ? x * a / b : (x - a) - b;
}

INLINE void rescale(const int kind, Floats x, int by_columns, Floats y, const Summary *s,
                    double least) {
    const i64 results = by_columns ? x.length : x.lines;
    float a[REDUCE_COLS], b[REDUCE_COLS];
    for (i64 i = 0; i < results; i++)
        if (kind == RESCALE_NORMALIZE) {  // `a` keeps the norm within a float's range
            const double norm = __builtin_sqrt(s->total[i]), divisor = norm < least ? least : norm;
            const double scale = divisor > 0x1p100 ? 0x1p-32 : divisor < 0x1p-100 ? 0x1p32 : 1;
            a[i] = (float)scale, b[i] = (float)(divisor * scale);
        } else {
            a[i] = (float)s->centre[i];
            b[i] = kind == RESCALE_SOFTMAX ? 1 / (float)s->total[i] : (float)s->total[i];
        }
    if (kind == RESCALE_LOG_SOFTMAX) take_logs(b, results);
    for (i64 line = 0; line < x.lines; line++) {
        const float *from = x.at + line * x.pitch;
        float *to = y.at + line * y.pitch;
#define RESCALE(first, second) \
    EACH_PART(                 \
        i, count, x.length,    \
        store_part(to + i, count, rescaled(kind, load_part(from + i, count), first, second)))
        if (by_columns)
            RESCALE(load_part(a + i, count), load_part(b + i, count))
        else
            RESCALE(splat(a[line]), splat(b[line]))
#undef RESCALE
    }
}

// [lines, length] elements of any float type and strides, as floats.
INLINE Floats read_floats(const Grid *x, i64 lines, i64 length, const Worker *worker) {
    const Floats floats = floats_for(*x, lines, length, worker);
    if ((char *)floats.at != x->at) read_rows(floats.at, x, lines, length);
    return floats;
}

// Completes a write to what `floats_for` gave.
INLINE void write_floats(const Grid *y, Floats floats) {
    if ((char *)floats.at != y->at) write_rows(y, floats.at, floats.lines, floats.length);
}

// A softmax also leaves its powers in `y`.
static void summarize(i64 kind, const Floats *x, int by_columns, const Floats *y, Summary *s) {
    if (kind <= STATISTIC_STD)
        sum_squares_of(*x, by_columns, 1, s);
    else if (kind == STATISTIC_NORM || kind == RESCALE_NORMALIZE)
        sum_squares_of(*x, by_columns, 0, s);
    else if (kind == RESCALE_SOFTMAX)
        sum_powers_of(*x, by_columns, 1, *y, s);
    else
        sum_powers_of(*x, by_columns, 0, y ? *y : *x, s);
}

// Rescales each column of x [rows, cols], with vectors along its rows if `by_columns`.
static void rescale_columns(i64 kind, Grid source, Grid target, i64 rows, i64 cols, int by_columns,
                            double least, const Worker *worker) {
    if (!by_columns) source = flipped(source), target = flipped(target);
    const i64 lines = by_columns ? rows : cols, length = by_columns ? cols : rows;
    const Floats x = read_floats(&source, lines, length, worker);
    const Floats y = floats_for(target, lines, length, worker);
    Summary s;
    summarize(kind, &x, by_columns, &y, &s);
    if (kind == RESCALE_NORMALIZE)
        rescale(RESCALE_NORMALIZE, x, by_columns, y, &s, least);
    else if (kind == RESCALE_SOFTMAX)
        rescale(RESCALE_SOFTMAX, y, by_columns, y, &s, 0);
    else
        rescale(RESCALE_LOG_SOFTMAX, x, by_columns, y, &s, 0);
    write_floats(&target, y);
}

static void statistic_task(const Call *call, i64 task, const Worker *worker) {
    const Statistic *p = call->plan;
    const Reduce *r = &p->reduce;
    const int by_columns = (int)r->by_columns;
    EACH_OF_TASK(index, task / r->pieces, r->task_items, r->items) {
        const ReduceItem item = reduce_item(call, index, task % r->pieces);
        if (r->kind >= RESCALE_NORMALIZE) {
            Grid y = {call->data[1], r->out_dtype, p->out_stride[1], p->out_stride[2]};
            y.at += item.position / r->inner * p->out_stride[0] * width_of(y.dtype);
            rescale_columns(r->kind, item.x, grid_from(y, 0, item.position % r->inner), item.rows,
                            item.cols, by_columns, ((Wide){.whole = p->number}).real, worker);
            continue;
        }
        const Grid lines = flipped(item.x);
        const Floats x = by_columns ? read_floats(&item.x, item.rows, item.cols, worker)
                                    : read_floats(&lines, item.cols, item.rows, worker);
        Summary s;
        summarize(r->kind, &x, by_columns, NULL, &s);
        if (r->pieces == 1) {
            store_statistic(call, item.position, s.centre, s.total, item.cols);
        } else {
            memcpy(item.share, s.centre, 8 * item.cols);
            memcpy((double *)item.share + r->pieces * r->outer * r->inner, s.total, 8 * item.cols);
        }
    }
}

// Joins each later piece's summary to the first's.
static void join_pieces(const Reduce *r, double *centre, double *total) {
    const i64 results = r->outer * r->inner;
    for (i64 piece = 1; piece < r->pieces; piece++) {
        const double *other_centre = centre + piece * results,
                     *other_total = total + piece * results;
        const double before = r->length * piece / r->pieces;
        const double share = 1 - before / (r->length * (piece + 1) / r->pieces);  // of this piece
        for (i64 i = 0; i < results; i++) {
            const double gap = other_centre[i] - centre[i];
            if (r->kind != STATISTIC_LOGSUMEXP) {
                total[i] += other_total[i] + gap * gap * before * share, centre[i] += gap * share;
            } else if (centre[i] == -INFINITY || other_centre[i] != other_centre[i]) {
                total[i] = other_total[i], centre[i] = other_centre[i];
            } else if (gap > 0) {
                total[i] = total[i] * exp(-gap) + other_total[i], centre[i] = other_centre[i];
            } else if (gap > -INFINITY) {
                total[i] += other_total[i] * exp(gap);
            }
        }
    }
}

static int statistic(Call *call) {
    const Reduce *r = call->plan;
    parallel_for_shares(call, parts_of(r->items, r->task_items) * r->pieces, statistic_task);
    if (r->pieces == 1) return 0;
    const i64 results = r->outer * r->inner;
    double *centre = (double *)call->data[2], *total = centre + r->pieces * results;
    join_pieces(r, centre, total);
    for (i64 i = 0; i < results; i += REDUCE_COLS)
        store_statistic(call, i, centre + i, total + i, smaller(REDUCE_COLS, results - i));
    return 0;
}
