// Copies a matrix of any float type and strides into the words that a tile reads.

// What a word is: one float, or two bfloat16 values from adjacent columns or adjacent rows.
enum { SINGLE, COLUMN_PAIRS, ROW_PAIRS };

// Words in panels of `panel_cols` columns, which is a multiple of LANES: the word (row, col) is at
// col / panel_cols * panel_stride + row * row_stride + col % panel_cols.
typedef struct {
    float *at;
    i64 row_stride, panel_cols, panel_stride;
} Panels;

INLINE Panels plain_rows(float *at, i64 row_stride) {
    return (Panels){at, row_stride, INT32_MAX / LANES * LANES, 0};
}

#if defined(AVX512)
// The lanes of `low` and then of `high`, rounded to bfloat16.
INLINE vf bfloat16_words(vf low, vf high) {
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(low) : "v"(low), "v"(high));
    return low;
}

// Each lane of `low` with that of `high`, rounded to bfloat16.
INLINE vf bfloat16_pairs(vf low, vf high) {
    const vu zip = (vu)lane_numbers() * 0x10001 + (LANES << 16);
    return (vf)_mm512_permutexvar_epi16((__m512i)zip, (__m512i)bfloat16_words(low, high));
}
#else  // the same two
INLINE vf bfloat16_pairs(vf low, vf high) {
    return (vf)((vu)round_to_bfloat16(high) | (vu)round_to_bfloat16(low) >> 16);
}

#if defined(NEON)
INLINE vf bfloat16_words(vf low, vf high) {
    return bfloat16_pairs(SHUFFLE(low, high, 0, 2, 4, 6), SHUFFLE(low, high, 1, 3, 5, 7));
}
#endif
#endif

// The words at (row, col) and after it in a rows x cols matrix; zeros past its edge.
INLINE vf words_at(Grid from, i64 rows, i64 cols, i64 row, i64 col, const i64 pairing, i64 round) {
#if MAY_PAIR
    if (pairing == COLUMN_PAIRS) {
        Line line = line_of(from, row, cols);
        if (from.dtype == BF16 && from.col_stride == 1 && 2 * (col + LANES) <= cols)
            return load(line.at + 4 * col);
        vf high = 2 * col + LANES < cols ? get(line, 2 * col + LANES) : (vf){0};
        return bfloat16_words(get(line, 2 * col), high);
    }
    if (pairing == ROW_PAIRS) {
        vf low = get(line_of(from, 2 * row, cols), col);
        vf high = 2 * row + 1 < rows ? get(line_of(from, 2 * row + 1, cols), col) : (vf){0};
        return from.dtype == BF16 ? (vf)((vu)high | (vu)low >> 16) : bfloat16_pairs(low, high);
    }
#endif
    return rounded_to(get(line_of(from, row, cols), col), round);
}

INLINE void pack_as(Panels to, Grid from, i64 rows, i64 cols, const i64 pairing, i64 round,
                    const int transposing) {
    const i64 word_rows = pairing == ROW_PAIRS ? parts_of(rows, 2) : rows;
    const i64 word_cols = pairing == COLUMN_PAIRS ? parts_of(cols, 2) : cols;
    if (!transposing) {
        // Whole panels of floats need no checks at the edges.
        const int is_plain = __builtin_constant_p(from.dtype) && from.dtype == F32 &&
                             pairing == SINGLE && to.panel_cols == TILE_COLS;
        for (i64 row = 0; row < word_rows; row++) {
            float *panel = to.at + row * to.row_stride;
            const float *source = (const float *)grid_from(from, row, 0).at;
            i64 first = 0;
            for (; is_plain && first + TILE_COLS <= cols; first += TILE_COLS) {
                UNROLLED(v, TILE_VECTORS)
                    store(panel + v * LANES, load(source + first + v * LANES));
                panel += to.panel_stride;
            }
            for (; first < word_cols; first += to.panel_cols, panel += to.panel_stride)
                EACH_VECTOR(i, smaller(to.panel_cols, word_cols - first))
                    store(panel + i, words_at(from, rows, cols, row, first + i, pairing, round));
        }
        return;
    }
    // `from` is the transpose, so its rows become columns, a square of LANES at a time.
    EACH_VECTOR(row, word_rows) {
        float *column = to.at + row / to.panel_cols * to.panel_stride + row % to.panel_cols;
        EACH_VECTOR(col, word_cols) {
            vf square[LANES];
            // Most squares lie wholly inside, and skip the checks at the edges.
            const i64 row_span = pairing == ROW_PAIRS ? 2 * LANES : LANES;
            const i64 col_span = pairing == COLUMN_PAIRS ? 2 * LANES : LANES;
            const i64 top = row * row_span / LANES, left = col * col_span / LANES;
            if (__builtin_constant_p(from.dtype) && top + row_span <= rows &&
                left + col_span <= cols) {
                const Grid inside = grid_from(from, top, left);
                UNROLLED(i, LANES)
                    square[i] = words_at(inside, row_span, col_span, i, 0, pairing, round);
                transpose(square);
                UNROLLED(i, LANES) store(column + (col + i) * to.row_stride, square[i]);
                continue;
            }
            const i64 present = smaller(LANES, word_rows - row);
            memset(square, 0, sizeof square);
            for (i64 i = 0; i < present; i++)
                square[i] = words_at(from, rows, cols, row + i, col, pairing, round);
            transpose(square);
            for (i64 i = 0; i < smaller(LANES, word_cols - col); i++)
                store(column + (col + i) * to.row_stride, square[i]);
        }
    }
}

// The usual cases get their own loops, with the types and the stride known.
INLINE void pack_folded(Panels to, Grid from, i64 rows, i64 cols, const i64 pairing, i64 round,
                        const int transposing) {
    const int as_is = from.col_stride == 1 && (pairing != SINGLE || round == F32);
    if (as_is && from.dtype == F32)
        pack_as(to, (Grid){from.at, F32, from.row_stride, 1}, rows, cols, pairing, F32,
                transposing);
    else if (as_is && from.dtype == BF16)
        pack_as(to, (Grid){from.at, BF16, from.row_stride, 1}, rows, cols, pairing, F32,
                transposing);
    else
        pack_as(to, from, rows, cols, pairing, round, transposing);
}

// Packs rows x cols of `from`, rounded to the dtype `round`. Each row of words is padded with zeros
// to a whole vector.
static void pack(Panels to, Grid from, i64 rows, i64 cols, i64 pairing, i64 round) {
    if (round == from.dtype) round = F32;  // there is nothing to round
    if (from.col_stride != 1 && from.row_stride == 1) {
        from = (Grid){from.at, from.dtype, from.col_stride, 1};
#if MAY_PAIR
        if (pairing == ROW_PAIRS) return pack_folded(to, from, cols, rows, COLUMN_PAIRS, round, 1);
        if (pairing == COLUMN_PAIRS) return pack_folded(to, from, cols, rows, ROW_PAIRS, round, 1);
#endif
        return pack_folded(to, from, cols, rows, SINGLE, round, 1);
    }
#if MAY_PAIR
    if (pairing == ROW_PAIRS) return pack_folded(to, from, rows, cols, ROW_PAIRS, round, 0);
    if (pairing == COLUMN_PAIRS) return pack_folded(to, from, rows, cols, COLUMN_PAIRS, round, 0);
#endif
    pack_folded(to, from, rows, cols, SINGLE, round, 0);
}
