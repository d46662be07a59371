// Lines that are shorter than a vector or two are worked on side by side, one in each lane.
#pragma once

// Whether the columns of x [rows, cols] are such lines of floats, each right after the one before.
INLINE int has_short_columns(Grid x, i64 rows) {
    return x.dtype == F32 && x.row_stride == 1 && x.col_stride == rows && rows < 16;
}

// The columns up to which a whole vector can be moved at any row without passing the last column.
INLINE i64 columns_with_room(i64 rows, i64 cols) {
    return larger(cols - parts_of(LANES, rows), 0) / LANES * LANES;
}

// Copies x [rows, cols] to dense floats.
static void read_rows(float *to, const Grid *x, i64 rows, i64 cols) {
    const i64 quick = has_short_columns(*x, rows) ? columns_with_room(rows, cols) : 0;
    const float *from = (const float *)x->at;
    for (i64 col = 0; col < quick; col += LANES)
        EACH_VECTOR(row, rows) {
            vf square[LANES];
            UNROLLED(k, LANES) square[k] = load(from + (col + k) * rows + row);
            transpose(square);
            UNROLLED(k, LANES)
                if (row + k < rows) store(to + (row + k) * cols + col, square[k]);
        }
    copy_block((Grid){(char *)(to + quick), F32, cols, 1}, grid_from(*x, 0, quick), rows,
               cols - quick);
}

// The reverse. A vector that runs past its column is overwritten by the next column's.
static void write_rows(const Grid *y, const float *from, i64 rows, i64 cols) {
    const i64 quick = has_short_columns(*y, rows) ? columns_with_room(rows, cols) : 0;
    float *to = (float *)y->at;
    for (i64 col = 0; col < quick; col += LANES)
        for (i64 row = (rows - 1) / LANES * LANES; row >= 0; row -= LANES) {
            vf square[LANES];
            UNROLLED(k, LANES) square[k] = load(from + smaller(row + k, rows - 1) * cols + col);
            transpose(square);
            UNROLLED(k, LANES) store(to + (col + k) * rows + row, square[k]);
        }
    copy_block(grid_from(*y, 0, quick), (Grid){(char *)(from + quick), F32, cols, 1}, rows,
               cols - quick);
}
