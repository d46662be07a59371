// The reductions that reduce.c leaves: products, and those of integers and doubles. They share its
// plan, and work in doubles or int64, whichever is the kind of the output.

// `op` is a kind of reduction, plus this for doubles.
#define OF_DOUBLES 4

INLINE vf64 folded(const int op, vf64 a, vf64 b) {
    switch (op) {
    case REDUCE_SUM:
        return (vf64)((vi64)a + (vi64)b);
    case REDUCE_PROD:
        return (vf64)((vi64)a * (vi64)b);
    case REDUCE_MAX:
        return PICK64((vi64)a > (vi64)b, a, b);
    case REDUCE_MIN:
        return PICK64((vi64)a < (vi64)b, a, b);
    case OF_DOUBLES + REDUCE_SUM:
        return a + b;
    case OF_DOUBLES + REDUCE_PROD:
        return a * b;
    case OF_DOUBLES + REDUCE_MAX:
        return PICK64((a > b) | (a != a), a, b);
    default:
        return PICK64((a < b) | (a != a), a, b);
    }
}

INLINE vf64 wide_splat(Wide x) { return (vf64)((vi64){0} + x.whole); }

INLINE Wide folded_one(const int op, Wide a, Wide b) {
    return (Wide){.whole = ((vi64)folded(op, wide_splat(a), wide_splat(b)))[0]};
}

INLINE Wide neutral(i64 op) {
    static const Wide values[] = {
        [REDUCE_SUM].whole = 0,
        [REDUCE_PROD].whole = 1,
        [REDUCE_MAX].whole = INT64_MIN,
        [REDUCE_MIN].whole = INT64_MAX,
        [OF_DOUBLES + REDUCE_SUM].real = 0,
        [OF_DOUBLES + REDUCE_PROD].real = 1,
        [OF_DOUBLES + REDUCE_MAX].real = -INFINITY,
        [OF_DOUBLES + REDUCE_MIN].real = INFINITY,
    };
    return values[op];
}

// Lanes `n` words apart change places.
#if LANES == 16
#define EXCHANGED(x, n)                                                                         \
    SHUFFLE(x, x, 0 ^ n, 1 ^ n, 2 ^ n, 3 ^ n, 4 ^ n, 5 ^ n, 6 ^ n, 7 ^ n, 8 ^ n, 9 ^ n, 10 ^ n, \
            11 ^ n, 12 ^ n, 13 ^ n, 14 ^ n, 15 ^ n)
#elif LANES == 8
#define EXCHANGED(x, n) SHUFFLE(x, x, 0 ^ n, 1 ^ n, 2 ^ n, 3 ^ n, 4 ^ n, 5 ^ n, 6 ^ n, 7 ^ n)
#else
#define EXCHANGED(x, n) SHUFFLE(x, x, 0 ^ n, 1 ^ n, 2 ^ n, 3 ^ n)
#endif

INLINE Wide folded_lanes(const int op, vf64 x) {
#if LANES == 16
    x = folded(op, x, (vf64)EXCHANGED((vf)x, 8));
#endif
#if LANES >= 8
    x = folded(op, x, (vf64)EXCHANGED((vf)x, 4));
#endif
    return (Wide){.whole = ((vi64)folded(op, x, (vf64)EXCHANGED((vf)x, 2)))[0]};
}

// The vector at element `i` of a dense line, whose type is one that `fold` reads in place.
INLINE vf64 load_wide(const char *at, const int dtype, i64 i) {
    if (dtype == F32) return floats_widened(*(const half_vf *)(at + 4 * i));
    if (dtype == I32) return (vf64)ints_widened(*(const half_vi *)(at + 4 * i));
    return (vf64)load(at + 8 * i);
}

// Dense lines, of at least WIDE_LANES elements each, on their way into totals.
typedef struct {
    const char *at;
    i64 pitch, lines, length;  // the pitch is in bytes
    int by_columns;            // whether each column has a total, rather than each line
    Wide *totals;
    // A sum of int64 cannot wrap if all its terms are from -reach to reach - 1, which is a power of
    // two. `far` gathers the bits of each term plus `reach`.
    uint64_t reach, far;
} Folding;

INLINE void fold_as(const int op, const int dtype, Folding *job) {
    const Folding f = *job;
    const i64 whole = f.length / WIDE_LANES * WIDE_LANES, last = f.length - WIDE_LANES;
    const vf64 nothing = wide_splat(neutral(op));
    const vi is_new = lane_numbers() >= (int32_t)(2 * (whole - last));  // in the vector at `last`
    const i64 ahead = f.pitch == f.length * width_of(dtype) ? 4 * width_of(dtype) : 0;
    vu64 far = {0};
#define TAKE(total, x)                                                      \
    {                                                                       \
        const vf64 value = x;                                               \
        if (op == REDUCE_SUM && dtype == I64) far |= (vu64)value + f.reach; \
        total = folded(op, total, value);                                   \
    }
#define TAKE_ROWS(count)                                                                          \
    for (; line + count <= f.lines; line += count, at += count * f.pitch) {                       \
        for (i64 i = 0; i < whole; i += WIDE_LANES) {                                             \
            UNROLLED(k, count / 2) __builtin_prefetch(at + count * f.pitch + i * ahead + 64 * k); \
            vf64 total = (vf64)load(f.totals + i);                                                \
            UNROLLED(k, count) TAKE(total, load_wide(at + k * f.pitch, dtype, i));                \
            store(f.totals + i, (vf)total);                                                       \
        }                                                                                         \
        if (whole == f.length) continue;                                                          \
        vf64 total = (vf64)load(f.totals + last);                                                 \
        UNROLLED(k, count)                                                                        \
            TAKE(total, PICK64(is_new, load_wide(at + k * f.pitch, dtype, last), nothing));       \
        store(f.totals + last, (vf)total);                                                        \
    }
    const char *at = f.at;
    i64 line = 0;
    if (f.by_columns) {
        TAKE_ROWS(4);
        TAKE_ROWS(1);
    }
    for (; line < f.lines; line++, at += f.pitch) {
        vf64 lanes[4] = {nothing, nothing, nothing, nothing};
        i64 i = 0;
        for (; i + 4 * WIDE_LANES <= whole; i += 4 * WIDE_LANES)
            UNROLLED(k, 4) TAKE(lanes[k], load_wide(at, dtype, i + k * WIDE_LANES));
        for (; i < whole; i += WIDE_LANES) TAKE(lanes[0], load_wide(at, dtype, i));
        if (whole < f.length) TAKE(lanes[1], PICK64(is_new, load_wide(at, dtype, last), nothing));
        f.totals[line] = folded_lanes(
            op, folded(op, folded(op, lanes[0], lanes[1]), folded(op, lanes[2], lanes[3])));
    }
    UNROLLED(l, WIDE_LANES) job->far |= far[l];
#undef TAKE_ROWS
#undef TAKE
}

// The same for bytes, which stay narrow: a sum of 256 of them fits 16 bits.
INLINE void fold_bytes(const int op, const Folding *job) {
    const Folding f = *job;
#define FOLDED(a, b) (op == REDUCE_SUM ? a + b : op == REDUCE_MAX ? (a > b ? a : b) : a < b ? a : b)
#define FOLD_BYTES(T)                                                                              \
    for (i64 first = 0; f.by_columns && first < f.lines; first += 256) {                           \
        T run[REDUCE_COLS];                                                                        \
        for (i64 i = 0; i < f.length; i++) run[i] = op == REDUCE_MIN ? 255 : 0;                    \
        for (i64 line = first; line < smaller(first + 256, f.lines); line++) {                     \
            const uint8_t *x = (const uint8_t *)f.at + line * f.pitch;                             \
            for (i64 i = 0; i < f.length; i++) run[i] = FOLDED(run[i], x[i]);                      \
        }                                                                                          \
        i64 *totals = (i64 *)f.totals;                                                             \
        for (i64 i = 0; i < f.length; i++) totals[i] = FOLDED(totals[i], run[i]);                  \
    }                                                                                              \
    for (i64 line = 0; !f.by_columns && line < f.lines; line++) {                                  \
        const uint8_t *x = (const uint8_t *)f.at + line * f.pitch;                                 \
        const i64 step = op == REDUCE_SUM ? 256 : f.length;                                        \
        i64 total = 0;                                                                             \
        for (i64 first = 0; first < f.length; first += step) {                                     \
            T run = op == REDUCE_MIN ? 255 : 0;                                                    \
            for (i64 i = first; i < smaller(first + step, f.length); i++) run = FOLDED(run, x[i]); \
            total += run;                                                                          \
        }                                                                                          \
        f.totals[line].whole = total;                                                              \
    }
    if (op == REDUCE_SUM) {
        FOLD_BYTES(uint16_t);
    } else {
        FOLD_BYTES(uint8_t);
    }
#undef FOLD_BYTES
#undef FOLDED
}

// Folds lines into the totals of their columns, or sets the total of each line. Returns 0 if lines
// of this type have to be widened first.
static int fold_in_place(i64 op, i64 dtype, Folding *job) {
    if (dtype == U8 && op == REDUCE_SUM) return fold_bytes(REDUCE_SUM, job), 1;
    if (dtype == U8 && op == REDUCE_MAX) return fold_bytes(REDUCE_MAX, job), 1;
    if (dtype == U8 && op == REDUCE_MIN) return fold_bytes(REDUCE_MIN, job), 1;
#define FOLDS(known_op, known_dtype) \
    if (op == known_op && dtype == known_dtype) return fold_as(known_op, known_dtype, job), 1
#define KIND(kind)    \
    FOLDS(kind, I64); \
    FOLDS(OF_DOUBLES + kind, F64)
    KIND(REDUCE_SUM);
    KIND(REDUCE_PROD);
    KIND(REDUCE_MAX);
    KIND(REDUCE_MIN);
    FOLDS(REDUCE_SUM, I32);
    FOLDS(OF_DOUBLES + REDUCE_PROD, F32);
    return 0;
#undef KIND
#undef FOLDS
}

INLINE void set_neutral(i64 op, Wide *totals, i64 count) {
    for (i64 i = 0; i < count; i++) totals[i] = neutral(op);
}

// The same for [lines, length] elements of any type and strides, where a line is at most WIDE_RUN
// long. `totals` has room for a whole vector.
static void fold(i64 op, const Grid *x, i64 lines, i64 length, Wide *totals, Folding *job) {
    job->at = x->at, job->pitch = x->row_stride * width_of(x->dtype), job->totals = totals;
    job->lines = lines, job->length = length;
    if (x->col_stride == 1 && length >= WIDE_LANES && fold_in_place(op, x->dtype, job)) return;
    Wide buffer[WIDE_RUN];
    const i64 padded = larger(length, WIDE_LANES), most = WIDE_RUN / padded;
    const int as_real = op >= OF_DOUBLES;
    if (padded > length) set_neutral(op, buffer, smaller(most, lines) * padded);
    job->at = (const char *)buffer, job->pitch = 8 * padded, job->length = padded;
    for (i64 first = 0; first < lines; first += most) {
        job->lines = smaller(most, lines - first);
        for (i64 k = 0; k < job->lines; k++)
            widen_run(buffer + k * padded, as_real, grid_from(*x, first + k, 0).at, x->dtype,
                      x->col_stride, length);
        job->totals = job->by_columns ? totals : totals + first;
        fold_in_place(op, as_real ? F64 : I64, job);
    }
}

// Folds each of `count` values into its own total.
static void fold_each(i64 op, Wide *totals, const Wide *x, i64 count) {
    Folding job = {(const char *)x, 0, 1, count, 1, totals};
    if (count >= WIDE_LANES)
        fold_in_place(op, op >= OF_DOUBLES ? F64 : I64, &job);
    else
        for (i64 i = 0; i < count; i++) totals[i] = folded_one(op, totals[i], x[i]);
}

// Elements are folded in runs, and then the runs, so that a long sum does not drift.
static void fold_item(i64 op, const ReduceItem *item, Wide *totals, Folding *job) {
    Wide run[REDUCE_COLS];
    for (i64 start = 0; start < item->rows; start += WIDE_RUN) {
        const i64 rows = smaller(WIDE_RUN, item->rows - start);
        const Grid x = grid_from(item->x, start, 0), lines = flipped(x);
        Wide *into = start ? run : totals;
        if (job->by_columns) {
            set_neutral(op, into, larger(item->cols, WIDE_LANES));
            fold(op, &x, rows, item->cols, into, job);
        } else {
            fold(op, &lines, item->cols, rows, into, job);
        }
        if (start) fold_each(op, totals, run, item->cols);
    }
}

INLINE const char *first_element(const Call *call, i64 position) {
    const Reduce *r = call->plan;
    const i64 first = position / r->inner * r->stride[0] + position % r->inner * r->stride[2];
    return call->data[0] + first * width_of(r->dtype);
}

// The product for the result at `position`, taken from its first factor to its last.
static double product_in_order(const Call *call, i64 position) {
    const Reduce *r = call->plan;
    Wide factors[WIDE_RUN];
    double product = 1;
    for (i64 row = 0; row < r->length && product == product; row += WIDE_RUN) {
        const i64 count = smaller(WIDE_RUN, r->length - row);
        const char *x = first_element(call, position) + row * r->stride[1] * width_of(r->dtype);
        widen_run(factors, 1, x, r->dtype, r->stride[1], count);
        for (i64 i = 0; i < count; i++) product *= factors[i].real;
    }
    return product;
}

enum { DOES_NOT_FIT = 1, MAY_HAVE_WRAPPED = 2 };

// What the tasks find in place of the plan.
typedef struct {
    Reduce plan;
    _Atomic int findings;
} WideJob;

INLINE void note_on(const Call *call, int finding) { ((WideJob *)call->plan)->findings |= finding; }

// A sum of int64 fits if it wraps upwards as often as downwards.
static void count_wraps_task(const Call *call, i64 task, const Worker *worker) {
    const Reduce *r = call->plan;
    const i64 results = r->outer * r->inner;
    EACH_OF_TASK(position, task, parts_of(results, call->threads), results) {
        const i64 *x = (const i64 *)first_element(call, position);
        i64 total = 0, wraps = 0;
        for (i64 row = 0; row < r->length; row++, x += r->stride[1])
            if (__builtin_add_overflow(total, *x, &total)) wraps += *x < 0 ? -1 : 1;
        if (wraps) note_on(call, DOES_NOT_FIT);
    }
}

static void store_folded(const Call *call, i64 position, Wide *totals, i64 count) {
    const Reduce *r = call->plan;
    // One part of a product may overflow while another is 0, though the running product is finite.
    for (i64 i = 0; r->kind == REDUCE_PROD && is_real(r->out_dtype) && i < count; i++)
        if (totals[i].real != totals[i].real) totals[i].real = product_in_order(call, position + i);
    for (i64 i = 0; i < (r->averages ? count : 0); i++) ((double *)totals)[i] /= r->length;
    if (r->checks && r->out_dtype != I64) {
        const i64 low = r->out_dtype == I32 ? INT32_MIN : 0;
        uint64_t bits = 0;
        for (i64 i = 0; i < count; i++) bits |= ((i64 *)totals)[i] - low;
        if (bits >> 32) note_on(call, DOES_NOT_FIT);
    }
    const i64 width = width_of(r->out_dtype);
    char *to = call->data[1] + position * width;
    if (is_real(r->out_dtype) || width >= 4) return narrow_run(to, r->out_dtype, totals, count);
    int32_t words[REDUCE_COLS];
    narrow_run((char *)words, I32, totals, count);
    copy_line(row_of(to, r->out_dtype, 0, count), row_of(words, I32, 0, count));
}

INLINE i64 wide_op(const Reduce *r) { return r->kind + OF_DOUBLES * is_real(r->out_dtype); }

static void wide_reduce_task(const Call *call, i64 task, const Worker *worker) {
    const Reduce *r = call->plan;
    Wide totals[REDUCE_COLS];
    Folding job = {.by_columns = (int)r->by_columns,
                   .reach = UINT64_C(1) << (__builtin_clzll(r->length) - 1)};
    EACH_OF_TASK(index, task / r->pieces, r->task_items, r->items) {
        const ReduceItem item = reduce_item(call, index, task % r->pieces);
        fold_item(wide_op(r), &item, totals, &job);
        if (r->pieces == 1)
            store_folded(call, item.position, totals, item.cols);
        else
            memcpy(item.share, totals, 8 * item.cols);
    }
    if (r->checks && r->dtype == I64 && job.far >= 2 * job.reach) note_on(call, MAY_HAVE_WRAPPED);
}

static int wide_reduce(Call *given) {
    const Reduce *r = given->plan;
    WideJob job = {*r};
    const Call step = {.plan = &job, .data = given->data, .threads = given->threads}, *call = &step;
    const i64 results = r->outer * r->inner;
    parallel_for_shares(call, parts_of(r->items, r->task_items) * r->pieces, wide_reduce_task);
    if (r->pieces > 1) {
        Wide *totals = (Wide *)call->data[2];
        for (i64 piece = 1; piece < r->pieces; piece++)
            fold_each(wide_op(r), totals, totals + piece * results, results);
        for (i64 i = 0; i < results; i += REDUCE_COLS)
            store_folded(call, i, totals + i, smaller(REDUCE_COLS, results - i));
    }
    if (job.findings & MAY_HAVE_WRAPPED) parallel_for(call, call->threads, count_wraps_task);
    return job.findings & DOES_NOT_FIT;
}
