// Many rows of x times a quantized weight, and the weight's values.
#include "quantized.h"
#include "quantized_gemv.c"

// Decodes LANES rows, from `unit` up to `end`, into `to`: a step of depth every `stride` floats.
INLINE void decode_rows_as(const Quantized *plan, PackedRows rows, i64 unit, i64 end, float *to,
                           i64 stride, const int form, const int pairs) {
    const Quantized q = *plan;
    const Table table = table_for(&q, form, 0);
    const i64 block_units = q.block_words / unit_words(form);
    for (i64 block = unit / block_units; unit < end; block++) {
        const vf scale = factor_of(&q, rows, block << q.offsets);
        const vf offset = q.offsets ? factor_of(&q, rows, 2 * block + 1) : splat(-0.0f);
        for (const i64 last = smaller((block + 1) * block_units, end); unit < last; unit++) {
            const i64 word = q.lead + unit * unit_words(form);
            UNROLLED(w, unit_words(form)) want_word(rows, word + w);
            vu high = has_high_word(form) ? word_of(rows, word + low_words(form)) : (vu){0};
            _Pragma("GCC unroll 1") for (int w = 0; w < low_words(form); w++, high >>= form % 4) {
                const Codes codes = codes_of(word_of(rows, word + w), high, form);
                UNROLL for (int i = 0; i < codes_of_word(form); i += 1 + pairs, to += stride) {
                    vf values = code_value(table, codes, i, form) * scale + offset;
                    if (pairs)
                        values = bfloat16_pairs(
                            values, code_value(table, codes, i + 1, form) * scale + offset);
                    store(to, values);
                }
            }
        }
    }
}

// `first` is a multiple of 32. Whole units are decoded, so steps up to the next such are written.
static void decode_rows(const Quantized *q, char *const *weight, i64 row, i64 first, i64 depth,
                        float *to, i64 stride) {
    const PackedRows rows = packed_rows(q, weight, row);
    const i64 codes = low_words(q->form) * codes_of_word(q->form);
    const i64 unit = first / codes, end = parts_of(first + depth, codes);
#define CASE(form_)                                                                            \
    if (q->form == form_)                                                                      \
        return MAY_PAIR && q->pairs ? decode_rows_as(q, rows, unit, end, to, stride, form_, 1) \
                                    : decode_rows_as(q, rows, unit, end, to, stride, form_, 0);
    EACH_FORM(CASE)
#undef CASE
}

// A task decodes a block of the weight into the second-level cache, as gemm
// would pack it, and runs gemm's tiles over it.
static void quantized_gemm_task(const Call *call, i64 task, const Worker *worker) {
    const Quantized *q = call->plan;
    const i64 across = parts_of(q->n, q->block_n), per_word = 1 + q->pairs;
    const i64 row0 = task / across * q->block_m, rows = smaller(q->block_m, q->m - row0);
    const i64 col0 = task % across * q->block_n, cols = smaller(q->block_n, q->n - col0);
    const Grid x = grid_from((Grid){call->data[0], q->dtype, q->k, 1}, row0, 0);
    const Grid y = grid_from((Grid){call->data[4], q->dtype, q->n, 1}, row0, col0);
    const i64 height = q->matrix_unit ? UNIT_SIDE : TILE_ROWS;  // of a strip
    const int in_place =
        q->pairs ? !q->matrix_unit && q->k % 2 == 0 && (uintptr_t)x.at % 4 == 0 : q->dtype == F32;

    // The planner's block sizes keep all of this within the workspace.
    const i64 block_words = q->block_k / per_word;
    const i64 strip_stride = round_up(block_words, LANES) + LANES;
    float *bias = (float *)worker->memory, *panels = bias + q->block_n;
    float *strip = panels + block_words * q->block_n, *sums = strip + height * strip_stride;
    if (q->bias_dtype >= 0) {
        const Grid all = {call->data[3], q->bias_dtype, 0, 1};
        copy_line(row_of(bias, F32, 0, cols), line_of(grid_from(all, 0, col0), 0, cols));
    }
    Ahead ahead;
    if (q->matrix_unit) start_matrix_unit();

    for (i64 first = 0; first < q->k; first += q->block_k) {
        const i64 depth = smaller(q->block_k, q->k - first);
        const i64 filled = parts_of(depth, per_word);
        const i64 words = q->matrix_unit ? round_up(filled, LANES) : filled;
        const int finishes = first + depth == q->k;
        EACH_VECTOR(col, cols) {
            float *panel = panels + col / TILE_COLS * block_words * TILE_COLS + col % TILE_COLS;
            decode_rows(q, call->data + 1, col0 + col, first, depth, panel, TILE_COLS);
            for (i64 word = filled; word < words; word++) store(panel + word * TILE_COLS, splat(0));
        }
        for (i64 row = 0; row < rows; row += height) {
            const i64 now = smaller(height, rows - row);
            const Grid a = grid_from(x, row, first);
            float *strip_sums = sums + (q->k > q->block_k ? row * q->block_n : 0);
            Tile tile = {.depth = words,
                         .cols = cols,
                         .a = (float *)a.at,
                         .a_row = q->k / per_word,
                         .a_step = 1,
                         .b = panels,
                         .b_step = TILE_COLS,
                         .c = strip_sums,
                         .c_row = q->block_n,
                         .bias = !first && q->bias_dtype >= 0 ? bias : NULL,
                         .add = first ? strip_sums : NULL,
                         .add_row = q->block_n,
                         .ahead = &ahead};
            if (!in_place) {
                pack(plain_rows(strip, strip_stride), a, now, depth,
                     q->pairs ? COLUMN_PAIRS : SINGLE, F32);
                tile.a = strip, tile.a_row = strip_stride;
            }
            ahead.next = ahead.count = 0;
            if (finishes) want(&ahead, grid_from(y, row, 0), now, cols);
            want(&ahead, grid_from(a, now, 0), smaller(height, rows - row - now), depth);
            spread_fetches(&tile, parts_of(cols, TILE_COLS));
            if (q->matrix_unit)
                run_unit_strip(tile, block_words * TILE_COLS);
            else
                run_strip(&tile, block_words * TILE_COLS, now, q->pairs);
            for (i64 r = 0; finishes && r < now; r++)
                copy_line(line_of(y, row + r, cols),
                          row_of(strip_sums + r * q->block_n, F32, 0, cols));
        }
    }
    if (q->matrix_unit) stop_matrix_unit();
}

static int quantized_gemm(Call *call) {
    const Quantized *q = call->plan;
    parallel_for(call, parts_of(q->m, q->block_m) * parts_of(q->n, q->block_n),
                 quantized_gemm_task);
    return 0;
}

// The output is [K, N]. A task takes block_n of its columns, block_k rows at a time.
static void dequantize_task(const Call *call, i64 task, const Worker *worker) {
    const Quantized *q = call->plan;
    const i64 col0 = task * q->block_n, cols = smaller(q->block_n, q->n - col0);
    const Grid out = grid_from((Grid){call->data[2], q->dtype, q->n, 1}, 0, col0);
    float *values = (float *)worker->memory;
    for (i64 first = 0; first < q->k; first += q->block_k) {
        const i64 depth = smaller(q->block_k, q->k - first);
        EACH_VECTOR(col, cols)
            decode_rows(q, call->data, col0 + col, first, depth, values + col, q->block_n);
        for (i64 r = 0; r < depth; r++)
            copy_line(line_of(out, first + r, cols), row_of(values + r * q->block_n, F32, 0, cols));
    }
}

static int dequantize(Call *call) {
    const Quantized *q = call->plan;
    parallel_for(call, parts_of(q->n, q->block_n), dequantize_task);
    return 0;
}
