// FEW_ROWS rows of x on AVX2, where a broadcast costs an instruction of its own. One broadcast here
// brings an element of two rows, into the even and the odd lanes. It multiplies the values, and
// then the values with their neighbouring lanes swapped. So two rows have two crossed sums:
//
//     (row, column) = (0, 0), (1, 1), (0, 2), (1, 3), ...  and  (0, 1), (1, 0), (0, 3), (1, 2), ...
//
// Each lane is a sum of few_dots, in the same order.

// A span is the fewest steps that are whole units of the weight and whole runs of x.
INLINE int span_steps(int form) { return form == 5 ? 32 : X_RUN; }
INLINE int span_words(int form) { return span_steps(form) * (form == NF4 ? 4 : form) / 32; }

INLINE int crosses_rows(const Quantized *q) {
    return q->block_m == FEW_ROWS && q->block % span_steps(q->form) == 0 &&
           q->k == q->blocks * q->block;
}

// Turns each of the runs [FEW_ROWS, X_RUN] into [X_RUN, FEW_ROWS].
static void transpose_runs(float *runs, i64 count) {
    for (; count--; runs += FEW_ROWS * X_RUN) {
        vf halves[2][FEW_ROWS];
        UNROLLED(h, 2)
            UNROLLED(r, FEW_ROWS) halves[h][r] = load(runs + r * X_RUN + h * LANES);
        UNROLLED(h, 2) {
            transpose(halves[h]);
            UNROLLED(i, LANES) store(runs + (h * LANES + i) * FEW_ROWS, halves[h][i]);
        }
    }
}

INLINE vf swapped(vf x) { return _mm256_permute_ps(x, 0xb1); }
INLINE vf evens_and_odds(vf evens, vf odds) { return _mm256_blend_ps(evens, odds, 0xaa); }

// Left to itself, gcc moves the sums from register to register and spills some.
INLINE vf multiply_add_in_place(vf sum, vf a, vf b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

// Adds the even or the odd steps of a block to the crossed `totals`.
INLINE void add_turn(vf *totals, const vf *scale, PackedRows weight, const float *x, i64 steps,
                     Table table, const int turn, const int form) {
    vf sum[FEW_ROWS] = {0};
    do {
        if (turn) UNROLLED(w, span_words(form)) want_word(weight, w);
        UNROLLED(w, span_steps(form) / codes_of_word(form)) {
            const vu high = has_high_word(form) ? word_of(weight, low_words(form)) : (vu){0};
            const Codes codes = codes_of(word_of(weight, w), high >> w * (form % 4), form);
            UNROLL for (int i = turn; i < codes_of_word(form); i += 2) {
                const vf values = code_value(table, codes, i, form), others = swapped(values);
                UNROLL for (int r = 0; r < FEW_ROWS; r += 2) {
                    const float *at = x + (w * codes_of_word(form) + i) * FEW_ROWS + r;
                    const vf two = (vf)_mm256_broadcast_sd((const double *)at);
                    sum[r] = multiply_add_in_place(sum[r], values, two);
                    sum[r + 1] = multiply_add_in_place(sum[r + 1], others, two);
                }
            }
        }
        x += span_steps(form) * FEW_ROWS, weight.words += span_words(form) * CODE_PANEL;
    } while (steps -= span_steps(form));
    const vf scales[] = {*scale, swapped(*scale)};
    UNROLLED(r, FEW_ROWS) totals[r] += sum[r] * scales[r % 2];
    __asm__("" : : "r"(totals) : "memory");  // the totals must not take the sums' registers
}

INLINE void crossed_dots_as(const FewRows *job, i64 v, vf *totals, Table table, const int form) {
    const Quantized *q = job->q;
    const i64 steps = q->block, stride = q->block_words * CODE_PANEL;
    PackedRows weight = {job->weight[v].words + q->lead * CODE_PANEL + job->first * stride};
    const float *x = job->x + job->first * steps * FEW_ROWS;
    const vf *scale = job->scales + job->first * FEW_VECTORS + v;
    for (i64 left = job->end - job->first; left > 0; left--) {
        UNROLLED(turn, 2) add_turn(totals, scale, weight, x, steps, table, turn, form);
        weight.words += stride, x += steps * FEW_ROWS, scale += FEW_VECTORS;
    }
}

// As few_dots for vector `v`, where crosses_rows allows.
OUT_OF_LINE void crossed_dots(const FewRows *job, i64 v) {
    vf crossed[FEW_ROWS];
    UNROLL for (int r = 0; r < FEW_ROWS; r += 2) {
        const vf a = job->totals[r][v], b = job->totals[r + 1][v];
        crossed[r] = evens_and_odds(a, b), crossed[r + 1] = swapped(evens_and_odds(b, a));
    }
    const Quantized *q = job->q;
#define CASE(form_) \
    else if (q->form == form_) crossed_dots_as(job, v, crossed, table_for(q, form_, 0), form_);
    if (is_bare(q)) crossed_dots_as(job, v, crossed, (Table){0}, 4);
    EACH_FORM(CASE)
#undef CASE
    UNROLL for (int r = 0; r < FEW_ROWS; r += 2) {
        const vf a = crossed[r], b = swapped(crossed[r + 1]);
        job->totals[r][v] = evens_and_odds(a, b), job->totals[r + 1][v] = evens_and_odds(b, a);
    }
}
