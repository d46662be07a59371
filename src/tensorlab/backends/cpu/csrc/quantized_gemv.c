// A few rows of x times a quantized weight. Each word is used straight from memory, and a scale
// multiplies its block's sum. With `pairs`, x and the values are bfloat16, which halves the work.
#include "quantized.h"

#define FEW_ROWS (LANES == 4 ? 4 : 8)       // of x at a time; quantized.py has the same
#define FEW_VECTORS (2 + 2 * (LANES == 4))  // of the weight's rows at a time: a group
#define X_RUN 16  // the rows of x take turns in runs of this many words, so one pointer serves all

enum { QUANTIZED_SCRATCH = 5, QUANTIZED_ADDEND };  // after x, codes, scales, bias and y

typedef vf FewTotals[FEW_ROWS][FEW_VECTORS];

// One part of the depth of one group.
typedef struct {
    const Quantized *q;
    PackedRows weight[FEW_VECTORS];
    i64 first, end;  // blocks
    const float *x;  // [runs, rows, X_RUN], or with `byte_dot` whole rows
    vf *scales;      // [blocks, FEW_VECTORS]
    vf (*totals)[FEW_VECTORS];
} FewRows;

// Decodes the scales, and starts the totals with the offsets' part. `x_sums` is [blocks, rows].
INLINE void start_totals_as(const FewRows *job, const float *x_sums, const i64 dtype,
                            const int offsets, const int nested, const int rows) {
    const i64 first = job->first, end = job->end;
    for (int v = 0; v < FEW_VECTORS; v++) {
        const PackedRows weight = job->weight[v];
        vf totals[FEW_ROWS] = {0}, *scales = job->scales + v;
        for (i64 block = first; block < end; block++) {
            scales[block * FEW_VECTORS] = factor_as(weight, block << offsets, dtype, nested);
            if (!offsets) continue;
            const vf offset = factor_as(weight, 2 * block + 1, dtype, nested);
            UNROLLED(r, rows) totals[r] += offset * x_sums[block * rows + r];
        }
        UNROLLED(r, rows) job->totals[r][v] = totals[r];
    }
}

// The kinds of factors that the schemes have.
INLINE void start_totals_of(const FewRows *job, const float *x_sums, const int rows) {
    const Quantized *q = job->q;
    if (q->nested && q->offsets) return start_totals_as(job, x_sums, F16, 1, 1, rows);
    if (q->nested) return start_totals_as(job, x_sums, F16, 0, 1, rows);
    if (q->offsets && q->scale_dtype == BF16) return start_totals_as(job, x_sums, BF16, 1, 0, rows);
    if (q->offsets) return start_totals_as(job, x_sums, F16, 1, 0, rows);
    if (q->scale_dtype == F16) return start_totals_as(job, x_sums, F16, 0, 0, rows);
    start_totals_as(job, x_sums, F32, 0, 0, rows);
}

OUT_OF_LINE void start_totals(const FewRows *job, const float *x_sums) {
    if (job->q->block_m == 1) return start_totals_of(job, x_sums, 1);
    if (job->q->block_m == 4) return start_totals_of(job, x_sums, 4);
    start_totals_of(job, x_sums, FEW_ROWS);
}

// A block has two sums, of its even and its odd steps. Making both at once hides their latency. If
// the registers are too few for that, they are made in two turns, with the same bits.
typedef vf FewSums[FEW_ROWS][FEW_VECTORS][2];

// AVX2 has 16 registers, which is room for 8 sums beside the decoding.
INLINE int vectors_at_once(int rows) { return LANES == 8 && rows > 1 ? 1 : FEW_VECTORS; }
INLINE int turns_of(int rows) { return rows * vectors_at_once(rows) > 4 ? 2 : 1; }

// Adds the products of word `word` of each vector to the sums of `turn`.
INLINE void add_word(FewSums sum, const PackedRows *weight, i64 word, vu *high, Table table,
                     const float *x, const int turn, const int form, const int pairs,
                     const int rows) {
    const int vectors = vectors_at_once(rows);
    Codes codes[FEW_VECTORS];
    UNROLLED(v, vectors) {
        if (turn == 0 && v * LANES % CODE_PANEL == 0) want_word(weight[v], word);
        codes[v] = codes_of(word_of(weight[v], word), high[v], form);
        high[v] >>= form % 4;
    }
    UNROLLED(i, codes_of_word(form) >> pairs) {
        const int c = i % 2;
        if (turns_of(rows) == 2 && c != turn) continue;
        vf values[FEW_VECTORS];
        UNROLLED(v, vectors) values[v] = code_values(table, codes[v], i, form, pairs);
        UNROLLED(r, rows)
            UNROLLED(v, vectors)
                sum[r][v][c] =
                    multiply_add(sum[r][v][c], values[v], splat(x[r * X_RUN + i]), pairs);
    }
}

// Adds to the totals of as many vectors from `vector` on as are taken at once.
INLINE void few_dots_as(const FewRows *job, const i64 vector, Table table, const int form,
                        const int pairs, const int rows) {
    const Quantized *q = job->q;
    const int vectors = vectors_at_once(rows), turns = turns_of(rows);
    const i64 block_words = q->block_words;
    const i64 words = smaller(q->words, q->lead + job->end * block_words);
    const float *const runs = job->x;
    const vf *scales = job->scales + job->first * FEW_VECTORS + vector;
    vf *const totals = job->totals[0] + vector;
    PackedRows weight[FEW_VECTORS];
    UNROLLED(v, vectors) weight[v] = job->weight[vector + v];
    uint64_t start = job->first * q->block >> pairs, position = 0;
    for (i64 first = q->lead + job->first * block_words; first < words; first += block_words) {
        const i64 end = smaller(first + block_words, words);
        UNROLLED(turn, turns) {
            FewSums sum;
            UNROLLED(r, rows)
                UNROLLED(v, vectors) sum[r][v][0] = sum[r][v][1] = (vf){0};
            i64 word = first;
            position = start;
            do {
                vu high[FEW_VECTORS] = {0};
                if (has_high_word(form))
                    UNROLLED(v, vectors) {
                        if (turn == 0) want_word(weight[v], word + low_words(form));
                        high[v] = word_of(weight[v], word + low_words(form));
                    }
                _Pragma("GCC unroll 1") for (int w = 0; w < low_words(form); w++) {
                    const float *x = runs + position + position / X_RUN * X_RUN * (rows - 1);
                    __asm__("" : "+r"(x));  // or the compiler makes an address for each row
                    add_word(sum, weight, word + w, high, table, x, turn, form, pairs, rows);
                    position += codes_of_word(form) >> pairs;
                }
                word += unit_words(form);
            } while (word < end);
            UNROLLED(v, vectors) {
                const vf scale = scales[v];
                UNROLLED(r, rows)
                    UNROLLED(c, 2)
                        if (turns == 1 || c == turn)
                            totals[r * FEW_VECTORS + v] += sum[r][v][c] * scale;
            }
            if (rows > 1) __asm__("" ::: "memory");  // the totals must not take the sums' registers
        }
        start = position, scales += FEW_VECTORS;
    }
}

INLINE void few_dots_of(const FewRows *job, const int form, const int pairs) {
    const i64 rows = job->q->block_m;
    const Table table = table_for(job->q, form, pairs);
    if (rows == 1 && form == 4 && is_bare(job->q)) return few_dots_as(job, 0, (Table){0}, 4, 0, 1);
    if (rows == 1) return few_dots_as(job, 0, table, form, pairs, 1);
    _Pragma("GCC unroll 1") for (i64 v = 0; v < FEW_VECTORS; v += vectors_at_once(4)) {
        if (rows == 4 || FEW_ROWS == 4)
            few_dots_as(job, v, table, form, pairs, 4);
        else
            few_dots_as(job, v, table, form, pairs, FEW_ROWS);
    }
}

OUT_OF_LINE void few_dots(const FewRows *job) {
#define CASE(form_)                                                      \
    if (job->q->form == form_)                                           \
        return LANES == 16 && job->q->pairs ? few_dots_of(job, form_, 1) \
                                            : few_dots_of(job, form_, 0);
    EACH_FORM(CASE)
#undef CASE
}

#if defined(NEON)
#include "quantized_bytes.c"
#elif defined(AVX2)
#include "quantized_crossed.c"
#endif

INLINE void widen_row(float *to, const char *x, const i64 dtype, i64 row, i64 count) {
    const Line from = row_of(x, dtype, row, count);
    i64 i = 0;
    for (; i + LANES <= count; i += LANES)
        store(to + i, load_as(from.at + i * width_of(dtype), dtype));
    if (i < count) store(to + i, get(from, i));
}

// Puts row `row` of x, or zeros if there is none, in its place among the runs and the block sums.
static void place_row(const Call *call, i64 row, float *plain, float *runs, float *sums) {
    const Quantized *q = call->plan;
    const i64 padded = round_up(q->k, 32), rows = q->block_m, count = row < q->m ? q->k : 0;
#define AS(dtype_) \
    if (q->dtype == dtype_) widen_row(plain, call->data[0], dtype_, row, count);
    AS(F32) AS(BF16) AS(F16)
#undef AS
    for (i64 i = round_up(count, LANES); i < padded + LANES; i += LANES) store(plain + i, (vf){0});
    for (i64 block = 0; q->offsets && block < q->blocks; block++) {
        const i64 first = block * q->block, count = smaller(q->block, q->k - first);
        vf sum = {0};
        EACH_VECTOR(i, count) sum += first_lanes(load(plain + first + i), count - i, 0);
        sums[block * rows] = lane_sum(sum);
    }
#if defined(NEON)
    if (q->byte_dot) return place_digits(q, plain, runs);
#elif defined(AVX512)
    if (q->pairs) {  // each element with the one half a word of codes above it
        const int steps = codes_of_word(q->form) / 2;
        const vi order = lane_numbers() + (lane_numbers() & -steps);
        EACH_VECTOR(i, padded / 2) {
            const vf a = load(plain + 2 * i), b = load(plain + 2 * i + LANES);
            const vu low = (vu)_mm512_permutex2var_ps(a, (__m512i)order, b);
            const vu high = (vu)_mm512_permutex2var_ps(a, (__m512i)(order + steps), b);
            store(runs + i * rows, (vf)(low >> 16 | high));
        }
        return;
    }
#endif
    for (i64 i = 0; i < padded; i += X_RUN)
        UNROLLED(v, X_RUN / LANES) store(runs + i * rows + v * LANES, load(plain + i + v * LANES));
}

// `count` columns from `first` on, in groups. A group's vectors are `gap` columns apart: they share
// a panel, or else lie far apart so that each reads one long stream.
typedef struct {
    i64 first, count, gap, groups;
} Columns;

INLINE Columns columns_from(i64 first, i64 count) {
    const i64 groups = parts_of(count, FEW_VECTORS * LANES);
    return (Columns){first, count, LANES < CODE_PANEL ? LANES : groups * LANES, groups};
}

// The first column of vector `v` of a group, or -1 if it lies past the end.
INLINE i64 column_of(Columns c, i64 group, i64 v) {
    const i64 col = group * CODE_PANEL + v * c.gap;
    return col < c.count ? c.first + col : -1;
}

INLINE void find_group(FewRows *job, const Call *call, Columns c, i64 group) {
    UNROLLED(v, FEW_VECTORS)
        job->weight[v] = packed_rows(job->q, call->data + 1,
                                     larger(column_of(c, group, v), column_of(c, group, 0)));
}

// Adds up the parts of vector `v`, and stores the results from column `at` on. Unless `is_whole`,
// they may reach past the last column.
INLINE void finish_vector(const Call *call, FewTotals *totals, i64 v, i64 at, const i64 dtype,
                          const int is_whole) {
    const Quantized *q = call->plan;
    const i64 m = q->m, n = q->n, rows = q->block_m, parts = q->parts;
    const i64 count = is_whole ? LANES : n - at;
    const Grid ys = grid_from((Grid){call->data[4], dtype, n, 1}, 0, at);
    Grid addends = {NULL, dtype, n, 1};
    if (q->adds) addends.at = call->data[QUANTIZED_ADDEND] + at * width_of(dtype);
    const vf bias =
        q->bias_dtype < 0 ? (vf){0} : get(row_of(call->data[3], q->bias_dtype, 0, n), at);
    for (i64 row = 0, r = 0; row < m; row++, r++) {
        if (r == rows) r = 0, totals += parts;
        vf y = totals[0][r][v];
        for (i64 part = 1; part < parts; part++) y += totals[part][r][v];
        y += bias;
        if (addends.at) y = rounded_to(y, dtype) + get(line_of(addends, row, count), 0);
        put(line_of(ys, row, count), 0, y);
    }
}

// `totals` is [strips of x, parts].
OUT_OF_LINE void finish_group(const Call *call, const Columns *c, i64 group, FewTotals *totals) {
    const Quantized *q = call->plan;
    for (i64 v = 0, at; v < FEW_VECTORS && (at = column_of(*c, group, v)) >= 0; v++) {
        if (q->dtype == F32 && at + LANES <= q->n)
            finish_vector(call, totals, v, at, F32, 1);
        else if (q->dtype == BF16 && at + LANES <= q->n)
            finish_vector(call, totals, v, at, BF16, 1);
        else
            finish_vector(call, totals, v, at, q->dtype, 0);
    }
}

// What the tasks that share a group keep in the scratch memory.
typedef struct {
    _Alignas(64) _Atomic i64 done;  // parts
    _Alignas(64) FewTotals totals[];
} SharedGroup;

INLINE SharedGroup *shared_group(const Quantized *q, char *scratch, i64 group) {
    const i64 totals = parts_of(q->m, q->block_m) * q->parts * sizeof(FewTotals);
    return (SharedGroup *)(scratch + group * (sizeof(SharedGroup) + totals));
}

INLINE void start_shared_groups(const Quantized *q, char *scratch) {
    for (i64 group = 0; q->parts > 1 && group < columns_from(0, q->n).groups; group++)
        atomic_init(&shared_group(q, scratch, group)->done, 0);
}

// Whether place_row does the same for two layers that read one x.
INLINE int places_alike(const Quantized *a, const Quantized *b) {
#if defined(AVX2)
    if (crosses_rows(a) != crosses_rows(b)) return 0;
#endif
    return a->block == b->block && a->offsets == b->offsets && a->pairs == b->pairs &&
           a->byte_dot == b->byte_dot && (!a->byte_dot || (a->form == 8) == (b->form == 8));
}

// Asks for the start of what quantized_parts will read from `begin` on, since its loops ask only
// for what lies ahead. With `is_early`, only for enough to have the pages looked up.
static void want_parts(const Call *call, Columns c, i64 begin, int is_early) {
    const Quantized *q = call->plan;
    const i64 part = begin % q->parts, share = is_early ? 8 : 1;
    const i64 first = part * parts_of(q->blocks, q->parts) * q->block_words - WORDS_AHEAD;
    FewRows job = {.q = q};
    find_group(&job, call, c, begin / q->parts);
    for (i64 v = 0; v < FEW_VECTORS; v += parts_of(CODE_PANEL, LANES)) {
        const char *scales = job.weight[v].scales +
                             part * q->scales / q->parts * CODE_PANEL * width_of(q->scale_dtype);
        for (i64 at = 0; at < SCALES_AHEAD / share; at += 64) __builtin_prefetch(scales + at);
        for (i64 i = 0; i < WORDS_AHEAD / share; i++) want_word(job.weight[v], first + i);
    }
}

// Computes the parts from `begin` up to `end`, counted through all the groups of `c`, which is the
// order in which they lie in memory. Whoever does the last part of a group finishes it.
// With `is_placed`, `memory` still has x from the layer before.
static void quantized_parts(const Call *call, Columns c, i64 begin, i64 end, char *memory,
                            int is_placed) {
    const Quantized *q = call->plan;
    const i64 rows = q->block_m, all_rows = round_up(q->m, rows), padded = round_up(q->k, 32);
    const i64 parts = q->parts, part_blocks = parts_of(q->blocks, parts);
    i64 group = begin / parts, part = begin % parts;
    float *plain = (float *)memory, *runs = plain + padded + 16, *sums = runs + all_rows * padded;
    FewRows job = {.q = q, .scales = (vf *)(sums + round_up(all_rows * q->blocks, 16))};
    want_parts(call, c, begin, 0);
    FewTotals *own = (FewTotals *)(job.scales + q->blocks * FEW_VECTORS);
    for (i64 top = 0; !is_placed && top < all_rows; top += rows)
        for (i64 r = 0; r < rows; r++)
            place_row(call, top + r, plain,
                      runs + top * padded + r * (q->byte_dot ? padded : X_RUN),
                      sums + top * q->blocks + r);
#if defined(AVX2)
    if (!is_placed && crosses_rows(q)) transpose_runs(runs, all_rows / rows * padded / X_RUN);
#endif

    for (; group * parts < end; group++, part = 0) {
        const i64 last = smaller(end - group * parts, parts), mine = last - part;
        SharedGroup *shared =
            mine < parts ? shared_group(q, call->data[QUANTIZED_SCRATCH], group) : NULL;
        FewTotals *totals = shared ? shared->totals : own;
        find_group(&job, call, c, group);
        for (; part < last; part++) {
            job.first = part * part_blocks, job.end = smaller(job.first + part_blocks, q->blocks);
            for (i64 top = 0, strip = 0; top < q->m; top += rows, strip++) {
                job.x = runs + top * padded, job.totals = totals[strip * parts + part];
                start_totals(&job, sums + top * q->blocks);
#if defined(NEON)
                if (q->byte_dot) {
                    byte_dots(&job, smaller(rows, q->m - top));
                    continue;
                }
#elif defined(AVX2)
                if (crosses_rows(q)) {
                    for (i64 v = 0; v < FEW_VECTORS; v++) crossed_dots(&job, v);
                    continue;
                }
#endif
                few_dots(&job);
            }
        }
        if (!shared || atomic_fetch_add(&shared->done, mine) + mine == parts)
            finish_group(call, &c, group, totals);
    }
}

static void quantized_gemv_task(const Call *call, i64 task, const Worker *worker) {
    const Quantized *q = call->plan;
    const Columns all = columns_from(0, q->n);
    const i64 count = all.groups * q->parts;
    quantized_parts(call, all, count * task / q->tasks, count * (task + 1) / q->tasks,
                    worker->memory, 0);
}

static int quantized_gemv(Call *call) {
    const Quantized *q = call->plan;
    if (q->parts > 1) start_shared_groups(q, call->data[QUANTIZED_SCRATCH]);
    parallel_for(call, q->tasks, quantized_gemv_task);
    return 0;
}
