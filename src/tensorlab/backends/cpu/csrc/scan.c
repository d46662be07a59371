// The scans, in doubles or 64-bit integers. x: [outer, length, inner] -> dense, like x.
//
// A few long sums are cut into chunks, and a result is the total of the earlier chunks plus the
// running sum of its own. The cuts depend on the shape alone, so threads change no bit.

enum { SCAN_SUM, SCAN_PRODUCT, SCAN_AFFINE };  // the last has a second input, of factors

#define FEW_COLS 16  // below this, each column is scanned by itself

PLAN(Scan, {
    i64 kind, checks;  // `checks`: whether an integer that does not fit is a fault
    i64 dtype, out_dtype;
    i64 outer, length, inner, stride[3], factor_stride[3];
    i64 item_lines;  // if not 0, `inner` is 1 and an item is this many short lines
    i64 in_squares;  // whether those are adjacent floats, which may then be of any length
    i64 item_cols;   // otherwise it is this many columns at one `outer`
    i64 items, task_items;
    i64 chunk;     // rows; with several chunks, an item has all the columns
    i64 is_split;  // a task takes one chunk; scratch is Wide [items, chunks, inner]
});

typedef struct {
    const Scan *plan;
    const char *x, *factors;
    char *out;
    Wide *totals;
    _Atomic int *overflows;
} Scanning;

INLINE Wide identity_of(const Scan *p) {
    if (is_real(p->out_dtype)) return (Wide){.real = p->kind == SCAN_PRODUCT ? 1 : -0.0};
    return (Wide){.whole = p->kind == SCAN_PRODUCT};
}

// [rows, cols] elements from `first` on as a dense tile, which is in `room` unless x is one.
INLINE const Wide *read_tile(const Scan *p, Wide *room, const char *x, i64 first, i64 rows,
                             i64 row_stride, i64 cols, i64 col_stride) {
    const int as_real = is_real(p->out_dtype);
    const i64 size = width_of(p->dtype);
    if (cols == 1)
        cols = rows, col_stride = row_stride, rows = 1;
    else if (row_stride == cols * col_stride)
        cols *= rows, rows = 1;
    if (rows == 1 && col_stride == 1 && p->dtype == (as_real ? F64 : I64))
        return (const Wide *)x + first;
    for (i64 row = 0; row < rows; row++)
        widen_run(room + row * cols, as_real, x + (first + row * row_stride) * size, p->dtype,
                  col_stride, cols);
    return room;
}

// Scans `count` values that are `step` apart, going on from `last`.
INLINE void scan_line(const int kind, const int is_whole, Wide *to, const Wide *x,
                      const Wide *factors, i64 count, const i64 step, Wide last) {
    const i64 end = count * step;
    i64 i = 0, whole = last.whole;
    double total = last.real;
    if (is_whole && kind == SCAN_PRODUCT) {
        for (; i < end; i += step) to[i].whole = whole *= x[i].whole;
    } else if (is_whole) {
        for (; i + 3 * step < end; i += 4 * step)
            UNROLLED(j, 4) to[i + j * step].whole = whole += x[i + j * step].whole;
        for (; i < end; i += step) to[i].whole = whole += x[i].whole;
    } else if (kind == SCAN_PRODUCT) {
        for (; i < end; i += step) to[i].real = total *= x[i].real;
    } else if (kind == SCAN_AFFINE) {
        for (; i < end; i += step) to[i].real = total = factors[i].real * total + x[i].real;
    } else {
        for (; i + 3 * step < end; i += 4 * step) {  // one addition in four waits for the total
            double own = -0.0;
            UNROLLED(j, 4) own += x[i + j * step].real, to[i + j * step].real = total + own;
            total += own;
        }
        for (; i < end; i += step) to[i].real = total += x[i].real;
    }
}

// The same for a line of floats, with no pass to convert them. Returns its total without `before`.
// The product of four floats is always within a double's range.
INLINE double scan_floats(const int kind, float *to, i64 to_step, const float *x, i64 step,
                          const float *factors, i64 factor_step, i64 count, double before) {
#define JOINED(a, b) (kind == SCAN_PRODUCT ? (a) * (b) : (a) + (b))
    double total = kind == SCAN_PRODUCT ? 1 : -0.0;
    if (kind == SCAN_AFFINE) {
        *to = total = *x;
        for (i64 i = 1; i < count; i++)
            to[i * to_step] = total = factors[(i - 1) * factor_step] * total + x[i * step];
        return total;
    }
    for (; count >= 4; count -= 4) {
        const double start = kind == SCAN_SUM ? before + total : total;
        double own = 0;
        UNROLLED(j, 4)
            own = j ? JOINED(own, *x) : *x, *to = JOINED(start, own), x += step, to += to_step;
        total = JOINED(total, own);
    }
    for (; count > 0; count--, x += step, to += to_step)
        total = JOINED(total, *x), *to = kind == SCAN_SUM ? before + total : total;
    return total;
#undef JOINED
}

INLINE vf joined_halves(half_vf low, half_vf high) {
#if defined(AVX2)
    return _mm256_set_m128(high, low);
#else
    const half_vf both[2] = {low, high};
    return load(both);
#endif
}

// Scans up to LANES lines side by side, in squares that are transposed there and back. The `step`
// along a line is 1, or -1 as in a gradient.
INLINE void scan_float_squares(const int kind, float *to, const float *x, i64 pitch, i64 step,
                               i64 lines, i64 length) {
    vf64 totals[2];
    UNROLLED(h, 2) totals[h] = splat64(kind == SCAN_PRODUCT ? 1 : -0.0);
    i64 i = 0;
    for (; i + LANES <= length; i += LANES) {
        vf square[LANES];
        half_vf halves[LANES][2];
        UNROLLED(k, LANES * LANES / 16) {  // the processor does not foresee so many short streams
            __builtin_prefetch(x + (pitch + i) * LANES + 16 * k);
            __builtin_prefetch(to + (length + i) * LANES + 16 * k, 1);
        }
        const float *first = step == 1 ? x + i : x - i - (LANES - 1);
        UNROLLED(k, LANES) square[k] = load(first + smaller(k, lines - 1) * pitch);
        if (step != 1) UNROLLED(k, LANES) square[k] = SHUFFLE(square[k], square[k], LANES_REVERSED);
        transpose(square);
        memcpy(halves, square, sizeof square);
        UNROLLED(k, LANES) UNROLLED(h, 2) {
            const vf64 next = floats_widened(halves[k][h]);
            totals[h] = kind == SCAN_PRODUCT ? totals[h] * next : totals[h] + next;
            halves[k][h] = CONVERT(totals[h], half_vf);
        }
        UNROLLED(k, LANES) square[k] = joined_halves(halves[k][0], halves[k][1]);
        transpose(square);
        UNROLLED(k, LANES) store(to + smaller(k, lines - 1) * length + i, square[k]);
    }
    double each[LANES];
    memcpy(each, totals, sizeof each);
    for (; i < length; i++)
        for (i64 k = 0; k < lines; k++) {
            const float next = x[k * pitch + i * step];
            each[k] = kind == SCAN_PRODUCT ? each[k] * next : each[k] + next;
            to[k * length + i] = (float)each[k];
        }
}

// Scans `count` floats from row `first` on, in column `col` of each of the matrices [a, end).
static double scan_float_lines(const Scanning *s, i64 a, i64 end, i64 first, i64 count, i64 col,
                               double before) {
    const Scan p = *s->plan;
    const i64 *xs = p.stride, *fs = p.factor_stride;
    const float *x = (const float *)s->x + a * xs[0] + first * xs[1] + col * xs[2];
    const float *factors = (const float *)s->factors + a * fs[0] + col * fs[2];
    float *to = (float *)s->out + (a * p.length + first) * p.inner + col;
    double total = 0;
#define LINES(kind)                                                             \
    for (; a < end; a++, x += xs[0], factors += fs[0], to += p.length * p.inner) \
    total = scan_floats(kind, to, p.inner, x, xs[1], factors, fs[1], count, before)
    if (p.kind == SCAN_SUM) LINES(SCAN_SUM);
    if (p.kind == SCAN_PRODUCT) LINES(SCAN_PRODUCT);
    if (p.kind == SCAN_AFFINE) LINES(SCAN_AFFINE);
#undef LINES
    return total;
}

INLINE int has_float_lines(const Scan *p) {
    return p->inner <= 4 && p->dtype == F32 && p->out_dtype == F32;
}

// One step of `count` columns: `to` comes of the results before it and x.
static void scan_across(const Scan *p, Wide *to, const Wide *last, const Wide *x,
                        const Wide *factors, i64 count) {
#define EACH_COLUMN(T, op) \
    for (i64 i = 0; i < count; i++) ((T *)to)[i] = ((const T *)last)[i] op((const T *)x)[i]
    if (p->kind == SCAN_AFFINE)
        EACH_COLUMN(double, *((const double *)factors)[i] +);
    else if (is_real(p->out_dtype) && p->kind == SCAN_PRODUCT)
        EACH_COLUMN(double, *);
    else if (is_real(p->out_dtype))
        EACH_COLUMN(double, +);
    else if (p->kind == SCAN_PRODUCT)
        EACH_COLUMN(i64, *);
    else
        EACH_COLUMN(i64, +);
#undef EACH_COLUMN
}

// Notes whether any of the `sums` has left the result's type. x has the last addend of each.
static void check_sums(const Scanning *s, const i64 *sums, const i64 *x, i64 count) {
    const i64 dtype = s->plan->out_dtype, low = dtype == I32 ? INT32_MIN : 0;
    i64 bits = 0;
    if (dtype == I64)  // two numbers of one sign gave one of the other
        for (i64 i = 0; i < count; i++) bits |= (sums[i] ^ x[i]) & (sums[i] ^ (sums[i] - x[i]));
    else
        for (i64 i = 0; i < count; i++) bits |= sums[i] - low;
    if ((uint64_t)bits >> (dtype == I64 ? 63 : 32)) *s->overflows = 1;
}

static void scan_short_lines(const Scanning *s, i64 item) {
    const Scan *p = s->plan;
    const i64 first = item * p->item_lines, lines = smaller(p->item_lines, p->outer - first);
    const i64 length = p->length, count = lines * length, *fs = p->factor_stride;
    if (p->in_squares) {
        for (i64 a = first; a < first + lines; a += LANES) {
            const float *x = (const float *)s->x + a * p->stride[0];
            float *to = (float *)s->out + a * length;
            const i64 some = smaller(LANES, first + lines - a);
            if (p->kind == SCAN_SUM)
                scan_float_squares(SCAN_SUM, to, x, p->stride[0], p->stride[1], some, length);
            else
                scan_float_squares(SCAN_PRODUCT, to, x, p->stride[0], p->stride[1], some, length);
        }
        return;
    }
    if (has_float_lines(p)) {
        scan_float_lines(s, first, first + lines, 0, length, 0, -0.0);
        return;
    }
    Wide room[WIDE_RUN], factor_room[WIDE_RUN], results[WIDE_RUN];
    char *out = s->out + first * length * width_of(p->out_dtype);
    Wide *to = p->out_dtype >= I64 ? (Wide *)out : results;
    const Wide *x =
        read_tile(p, room, s->x, first * p->stride[0], lines, p->stride[0], length, p->stride[1]);
    const Wide identity = identity_of(p);
    const int kind = (int)p->kind, is_whole = !is_real(p->out_dtype);
    if (kind == SCAN_AFFINE) {
        const Wide *factors =
            read_tile(p, factor_room, s->factors, first * fs[0], lines, fs[0], length - 1, fs[1]);
        for (i64 i = 0; i < count; i += length, factors += length - 1)
            to[i] = x[i], scan_line(kind, 0, to + i + 1, x + i + 1, factors, length - 1, 1, x[i]);
    } else {
        for (i64 i = 0; i < count; i += length)
            scan_line(kind, is_whole, to + i, x + i, NULL, length, 1, identity);
    }
    if (p->checks) check_sums(s, (i64 *)to, (const i64 *)x, count);
    if (to == results) narrow_run(out, p->out_dtype, to, count);
}

// Scans a chunk of an item, and leaves the chunk's own `totals`. If it `stores`, it first adds the
// totals `before` it, which the first chunk does without.
static void scan_chunk(const Scanning *s, i64 item, i64 chunk, const Wide *before, Wide *totals,
                       int stores) {
    const Scan *p = s->plan;
    const i64 across = parts_of(p->inner, p->item_cols), a = item / across;
    const i64 col = item % across * p->item_cols, cols = smaller(p->item_cols, p->inner - col);
    const i64 end = smaller((chunk + 1) * p->chunk, p->length), most = WIDE_RUN / cols;
    const i64 *xs = p->stride, *fs = p->factor_stride, out_size = width_of(p->out_dtype);
    const int kind = (int)p->kind, is_whole = !is_real(p->out_dtype);
    if (has_float_lines(p)) {  // totals come with results here, which a later pass then replaces
        const i64 first = chunk * p->chunk;
        for (i64 c = 0; c < cols; c++) {
            const double start = stores && chunk ? before[c].real : -0.0;
            totals[c].real = scan_float_lines(s, a, a + 1, first, end - first, c, start);
        }
        return;
    }
    Wide room[WIDE_RUN], others[WIDE_RUN], results[WIDE_RUN];  // others: factors, or `before`
    for (i64 c = 0; c < cols; c++) totals[c] = identity_of(p), others[c].real = 0;
    for (i64 i = 0; i < (stores && chunk ? most * cols : 0); i++)
        others[i] = i < cols ? before[i] : others[i - cols];
    for (i64 row = chunk * p->chunk, rows; row < end; row += rows) {
        rows = kind == SCAN_AFFINE && row == 0 ? 1 : smaller(most, end - row);  // it has no factor
        const i64 first = a * xs[0] + row * xs[1] + col * xs[2];
        const Wide *x = read_tile(p, room, s->x, first, rows, xs[1], cols, xs[2]);
        const Wide *factors = others;
        if (kind == SCAN_AFFINE && row > 0)
            factors = read_tile(p, others, s->factors, a * fs[0] + (row - 1) * fs[1] + col * fs[2],
                                rows, fs[1], cols, fs[2]);
        char *out = s->out + ((a * p->length + row) * p->inner + col) * out_size;
        const int is_run = cols == p->inner || rows == 1;
        Wide *to = stores && is_run && p->out_dtype >= I64 ? (Wide *)out : results;
        if (p->inner == 1)
            scan_line(kind, is_whole, to, x, factors, rows, 1, totals[0]);
        else if (p->inner < FEW_COLS)
            for (i64 c = 0; c < cols; c++)
                scan_line(kind, is_whole, to + c, x + c, factors + c, rows, cols, totals[c]);
        else
            for (i64 i = 0; i < rows * cols; i += cols)
                scan_across(p, to + i, i ? to + i - cols : totals, x + i, factors + i, cols);
        memcpy(totals, to + (rows - 1) * cols, sizeof(Wide) * cols);
        if (!stores) continue;
        if (chunk) scan_across(p, to, to, others, NULL, rows * cols);
        if (p->checks) check_sums(s, (i64 *)to, (const i64 *)x, rows * cols);
        if (to != results) continue;
        for (i64 r = 0; r < (is_run ? 1 : rows); r++)
            narrow_run(out + r * p->inner * out_size, p->out_dtype, to + r * cols,
                       is_run ? rows * cols : cols);
    }
}

static void scan_task(const Call *call, i64 task, const Worker *worker) {
    const Scanning *s = call->plan;
    const Scan *p = s->plan;
    Wide before[WIDE_RUN], totals[FEW_COLS];
    EACH_OF_TASK(item, task, p->task_items, p->items) {
        if (p->item_lines) {
            scan_short_lines(s, item);
            continue;
        }
        scan_chunk(s, item, 0, NULL, before, 1);
        for (i64 chunk = 1; chunk * p->chunk < p->length; chunk++) {
            scan_chunk(s, item, chunk, before, totals, 1);
            scan_across(p, before, before, totals, NULL, p->inner);
        }
    }
}

// The tasks of these two leave out one chunk of each item: the last needs no total, and the first
// is stored while it is totalled.
static void total_chunk(const Call *call, i64 task, const Worker *worker) {
    const Scanning *s = call->plan;
    const i64 each = parts_of(s->plan->length, s->plan->chunk) - 1, chunk = task % each;
    Wide totals[FEW_COLS];
    scan_chunk(s, task / each, chunk, NULL, totals, chunk == 0);
    memcpy(s->totals + task * s->plan->inner, totals, sizeof(Wide) * s->plan->inner);
}

static void store_chunk(const Call *call, i64 task, const Worker *worker) {
    const Scanning *s = call->plan;
    const i64 each = parts_of(s->plan->length, s->plan->chunk) - 1;
    Wide totals[FEW_COLS];
    scan_chunk(s, task / each, task % each + 1, s->totals + task * s->plan->inner, totals, 1);
}

static int scan(Call *call) {
    const Scan *p = call->plan;
    const int inputs = p->kind == SCAN_AFFINE ? 2 : 1;
    _Atomic int overflows = 0;
    Scanning s = {p, call->data[0], call->data[inputs - 1], call->data[inputs], NULL, &overflows};
    if (!p->is_split) {
        in_pieces(call, &s, parts_of(p->items, p->task_items), scan_task);
        return overflows;
    }
    const i64 each = parts_of(p->length, p->chunk) - 1;
    s.totals = (Wide *)call->data[inputs + 1];
    in_pieces(call, &s, p->items * each, total_chunk);
    for (i64 task = 0; task < p->items * each; task++) {
        Wide *totals = s.totals + task * p->inner;
        if (task % each) scan_across(p, totals, totals - p->inner, totals, NULL, p->inner);
    }
    in_pieces(call, &s, p->items * each, store_chunk);
    return overflows;
}
