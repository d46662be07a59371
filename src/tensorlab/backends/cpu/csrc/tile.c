// The register tile under every product: C = A B + bias + add * scale, for up to TILE_ROWS x
// TILE_COLS of C. Elements of A are broadcast, so A may have any strides; rows of B are vectors.

#define TILE_ROWS 6
#define TILE_COLS (TILE_VECTORS * LANES)
// Steps in depth for each turn of a whole tile's loop. When another thread shares the core, the
// loop's own instructions take the place of products.
#define TURN (8 / TILE_VECTORS)

// Whether some processors of this instruction set multiply pairs of bfloat16.
#if defined(AVX512) || defined(NEON)
#define MAY_PAIR 1
#else
#define MAY_PAIR 0
#endif

#if defined(NEON)
#include "arm_dots.h"
#endif

// Cache lines that the caller will want soon. A tile fetches them behind its arithmetic.
typedef struct {
    i64 next, count;
    const char *line[2048];
} Ahead;

typedef struct {
    i64 depth, cols;
    const float *a, *b;  // b is readable up to a whole vector past `cols`
    i64 a_row, a_step, b_step;
    float *c;
    i64 c_row;
    const float *bias;  // [cols], or null
    const float *add;   // or null; may be c
    i64 add_row;
    const float *scale;  // [cols] for `add`, or null
    Ahead *ahead;        // or null
    i64 slowness;        // a line is fetched every TURN << slowness steps
    // For a convolution's epilogue, and only if `cols` is whole vectors.
    const float *gain;  // [cols] for A B, or null
    i64 relu;
} Tile;

static void want_runs(Ahead *ahead, const char *at, i64 runs, i64 step, i64 bytes) {
    // A vector of addresses is stored at a time, and the next run overwrites those too many.
    typedef i64 Addresses __attribute__((vector_size(sizeof(vf))));
    Addresses offsets = {0};
    UNROLLED(i, LANES / 2) offsets[i] = 64 * i;
    if (step == bytes) bytes *= runs, runs = runs > 0;
    const i64 room = (i64)(sizeof ahead->line / sizeof *ahead->line) - 8;
    const i64 lines =
        smaller(parts_of(bytes + ((uintptr_t)at | step) % 64, 64), room - ahead->count);
    i64 count = ahead->count;
    for (; runs > 0 && count + lines <= room; runs--, at += step, count += lines) {
        Addresses next = offsets + (i64)(uintptr_t)at;
        for (i64 i = 0; i < lines; i += LANES / 2, next += 64 * LANES / 2)
            store(ahead->line + count + i, (vf)next);
    }
    ahead->count = count;
}

// Queues `rows` x `cols` elements of a matrix, if its rows or its columns are contiguous.
INLINE void want(Ahead *ahead, Grid grid, i64 rows, i64 cols) {
    const i64 width = width_of(grid.dtype);
    if (grid.col_stride == 1 && grid.row_stride != 0)
        want_runs(ahead, grid.at, rows, grid.row_stride * width, cols * width);
    else if (grid.row_stride == 1 && grid.col_stride != 0)
        want_runs(ahead, grid.at, cols, grid.col_stride * width, rows * width);
}

// Spreads the fetches over a run of `tiles` tiles. In a burst they would take every miss buffer,
// and the tile would wait for its own B.
INLINE void spread_fetches(Tile *t, i64 tiles) {
    const i64 lines = t->ahead->count - t->ahead->next;
    const i64 turns = t->depth / TURN;
    t->slowness = 0;
    while (t->slowness < 3 && tiles * (turns >> (t->slowness + 1)) >= lines) t->slowness++;
}

// With `pairs`, a 32-bit word holds two bfloat16 values that follow each other in depth.
INLINE vf multiply_add(vf sum, vf a, vf b, const int pairs) {
#if defined(AVX512)
    if (pairs) {
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#elif defined(NEON)
    if (pairs) return add_pair_products(sum, a, b);
#endif
#if defined(AVX512) || defined(AVX2)
    // In an unrolled loop, gcc would move the sums from register to register, and spill some.
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

OUT_OF_LINE void finish_ragged_tile(const Tile *t, const float *sums, i64 rows) {
    for (i64 r = 0; r < rows; r++)
        EACH_VECTOR(i, t->cols) {
            vf x = load(sums + r * TILE_COLS + i);
            if (t->bias) x += get(row_of(t->bias, F32, 0, t->cols), i);
            if (t->add) {
                vf old = get(row_of(t->add + r * t->add_row, F32, 0, t->cols), i);
                x += t->scale ? old * load(t->scale + i) : old;
            }
            put(row_of(t->c + r * t->c_row, F32, 0, t->cols), i, x);
        }
}

INLINE vf rectified(vf x) { return pick(x <= 0, (vf){0}, x); }

// The compiler forgets what it knew of `x`. Left alone, gcc keeps the offset of each row at each
// step in a register of its own, and runs out of them.
#define FORGET(x) __asm__("" : "+r"(x))

// For the same reason: an index into a member is not added to the row's offset.
typedef struct {
    float none[0], at[];
} Steps;

// Where a tile has got to.
typedef struct {
    const float *a, *b;
    i64 a_step, b_step;
    i64 row[TILE_ROWS];  // bytes from `a`
} Cursor;

// `steps` steps in depth, each a column of A times a row of B.
INLINE void add_products(vf sum[TILE_ROWS][TILE_VECTORS], Cursor *at, const int steps,
                         const int rows, const int vectors, const int pairs) {
    const char *a = (const char *)at->a;
    UNROLLED(i, steps) {
        vf from_b[TILE_VECTORS];
        UNROLLED(v, vectors) from_b[v] = load(at->b + i * at->b_step + v * LANES);
        UNROLLED(r, rows) {
            const vf from_a = splat(((const Steps *)(a + at->row[r]))->at[i * at->a_step]);
#if defined(NEON) && !defined(__clang__)
            // Kept in order, or gcc would load all of A first, and spill sums.
            UNROLLED(v, vectors * !pairs)
                __asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]"
                                 : "+w"(sum[r][v])
                                 : "w"(from_b[v]), "w"(from_a[0]));
            if (!pairs) continue;
#endif
            UNROLLED(v, vectors) sum[r][v] = multiply_add(sum[r][v], from_a, from_b[v], pairs);
        }
        FORGET(a);
    }
    at->a = (const float *)a + steps * at->a_step, at->b += steps * at->b_step;
}

INLINE void finish_tile(const Tile *t, vf sum[TILE_ROWS][TILE_VECTORS], const int rows,
                        const int vectors) {
    if (t->cols < vectors * LANES) {
        float sums[TILE_ROWS * TILE_COLS];
        UNROLLED(r, rows)
            UNROLLED(v, vectors) store(sums + r * TILE_COLS + v * LANES, sum[r][v]);
        finish_ragged_tile(t, sums, rows);
        return;
    }
    const float *bias = t->bias, *add = t->add, *scale = t->scale;
    float *c = t->c;
    const i64 add_row = t->add_row, c_row = t->c_row;
#define EACH_ROW(r, at, step) UNROLL for (int r = 0; r < rows; r++, at += step, ({ FORGET(at); }))
    if (t->gain)
        UNROLLED(r, rows)
            UNROLLED(v, vectors) sum[r][v] *= load(t->gain + v * LANES);
    if (bias)
        UNROLLED(r, rows)
            UNROLLED(v, vectors) sum[r][v] += load(bias + v * LANES);
    if (add && scale)
        EACH_ROW(r, add, add_row)
            UNROLLED(v, vectors) sum[r][v] += load(add + v * LANES) * load(scale + v * LANES);
    else if (add)
        EACH_ROW(r, add, add_row)
            UNROLLED(v, vectors) sum[r][v] += load(add + v * LANES);
    if (t->relu)
        UNROLLED(r, rows)
            UNROLLED(v, vectors) sum[r][v] = rectified(sum[r][v]);
    EACH_ROW(r, c, c_row)
        UNROLLED(v, vectors) store(c + v * LANES, sum[r][v]);
#undef EACH_ROW
}

INLINE void add_turns(vf sum[TILE_ROWS][TILE_VECTORS], Cursor *at, i64 turns, const int steps,
                      const int rows, const int vectors, const int pairs) {
    for (i64 left = turns * (TURN / steps); left > 0; left--) {
        add_products(sum, at, steps, rows, vectors, pairs);
        FORGET(at->b);
    }
}

// `steps` is TURN, which unrolls the loop, or 1 for a tile whose strides are not known.
INLINE void tile_of(const Tile *t, const int steps, const int rows, const int vectors,
                    const int pairs) {
    vf sum[TILE_ROWS][TILE_VECTORS];
    UNROLLED(r, rows)
        UNROLLED(v, vectors) sum[r][v] = (vf){0};
    Cursor at = {t->a, t->b, t->a_step, t->b_step};
    UNROLLED(r, rows) {
        i64 offset = r * t->a_row * sizeof(float);
        if (!__builtin_constant_p(offset)) FORGET(offset);
        at.row[r] = offset;
    }
    i64 turns = (uint64_t)t->depth / TURN;
    if (t->ahead) {
        const i64 slowness = t->slowness;
        const i64 fetches = smaller(t->ahead->count - t->ahead->next, turns >> slowness);
        const char *const *line = t->ahead->line + t->ahead->next;
        t->ahead->next += fetches, turns -= fetches << slowness;
        for (const char *const *end = line + fetches; line < end; line++) {
            __builtin_prefetch(*line, 0, 2);
            add_turns(sum, &at, (i64)1 << slowness, steps, rows, vectors, pairs);
        }
    }
    add_turns(sum, &at, turns, steps, rows, vectors, pairs);
    for (i64 left = t->depth & (TURN - 1); left > 0; left--) {
        add_products(sum, &at, 1, rows, vectors, pairs);
        FORGET(left);  // so that it stays a loop
    }
    finish_tile(t, sum, rows, vectors);
}

// One function for each size, so that the sums stay in registers.
// clang-format off
#define EACH_ROW_COUNT(X, vectors, pairs) \
    X(1, vectors, pairs) X(2, vectors, pairs) X(3, vectors, pairs) \
    X(4, vectors, pairs) X(5, vectors, pairs) X(6, vectors, pairs)
#if TILE_VECTORS == 4
#define EACH_SIZE(X, pairs) \
    EACH_ROW_COUNT(X, 1, pairs) EACH_ROW_COUNT(X, 2, pairs) \
    EACH_ROW_COUNT(X, 3, pairs) EACH_ROW_COUNT(X, 4, pairs)
#else
#define EACH_SIZE(X, pairs) EACH_ROW_COUNT(X, 1, pairs) EACH_ROW_COUNT(X, 2, pairs)
#endif
#if MAY_PAIR
#define EACH_TILE(X) EACH_SIZE(X, 0) EACH_SIZE(X, 1)
#else
#define EACH_TILE(X) EACH_SIZE(X, 0)
#endif
// clang-format on

#define X(rows, vectors, pairs)                                    \
    static void tile_##rows##_##vectors##_##pairs(const Tile *t) { \
        tile_of(t, 1, rows, vectors, pairs);                       \
    }
EACH_TILE(X)
#undef X

#define X(rows, vectors, pairs) tile_##rows##_##vectors##_##pairs,
static void (*const tiles[])(const Tile *) = {EACH_TILE(X)};
#undef X

INLINE void run_tile(const Tile *t, i64 rows, i64 pairs) {
    tiles[(pairs * TILE_VECTORS + (t->cols - 1) / LANES) * TILE_ROWS + rows - 1](t);
}

INLINE void move_across(Tile *t, i64 count, i64 apart) {
    t->b += count * apart, t->c += count * TILE_COLS;
    if (t->bias) t->bias += count * TILE_COLS;
    if (t->add) t->add += count * TILE_COLS;
    if (t->gain) t->gain += count * TILE_COLS;
}

// The whole tiles of `run_strip`, with the strides as constants.
INLINE void strip_of(const Tile *t, i64 apart, const int a_is_strip) {
    Tile whole = {.depth = t->depth,
                  .cols = TILE_COLS,
                  .a = t->a,
                  .a_row = a_is_strip ? 1 : t->a_row,
                  .a_step = a_is_strip ? TILE_ROWS : 1,
                  .b = t->b,
                  .b_step = TILE_COLS,
                  .c = t->c,
                  .c_row = t->c_row,
                  .bias = t->bias,
                  .add = t->add,
                  .add_row = t->add_row,
                  .ahead = t->ahead,
                  .slowness = t->slowness,
                  .gain = t->gain,
                  .relu = t->relu};
    for (i64 left = t->cols; left >= TILE_COLS; left -= TILE_COLS) {
        tile_of(&whole, TURN, TILE_ROWS, TILE_VECTORS, 0);
        move_across(&whole, 1, apart);
    }
}

OUT_OF_LINE void strip_of_rows(const Tile *t, i64 apart) { strip_of(t, apart, 0); }
OUT_OF_LINE void strip_of_steps(const Tile *t, i64 apart) { strip_of(t, apart, 1); }

// The tile `t` repeated along all of `t->cols`, over panels of B that are `apart` and have rows of
// TILE_COLS. A has adjacent steps, or else is packed as [depth][TILE_ROWS]. There is no `scale`.
static void run_strip(const Tile *t, i64 apart, i64 rows, i64 pairs) {
    const i64 whole = rows == TILE_ROWS && !pairs ? t->cols / TILE_COLS : 0;
    if (whole) (t->a_step == 1 ? strip_of_rows : strip_of_steps)(t, apart);
    if (whole * TILE_COLS == t->cols) return;
    Tile rest = *t;
    move_across(&rest, whole, apart);
    for (i64 col = whole * TILE_COLS; col < t->cols; col += TILE_COLS) {
        rest.cols = smaller(TILE_COLS, t->cols - col);
        run_tile(&rest, rows, pairs);
        move_across(&rest, 1, apart);
    }
}

// The rows of the next tile. Two of 4 keep the multipliers busier than one of 6 and one of 2.
INLINE i64 rows_next(i64 left) { return left == 7 || left == 8 ? 4 : smaller(left, TILE_ROWS); }

INLINE void move_down(Tile *t, i64 rows) {
    t->a += rows * t->a_row, t->c += rows * t->c_row;
    if (t->add) t->add += rows * t->add_row;
}

// The tile `t` repeated down `rows` rows.
INLINE void run_tiles(Tile t, i64 rows, i64 pairs) {
    for (i64 now; rows > 0; rows -= now, move_down(&t, now))
        run_tile(&t, now = rows_next(rows), pairs);
}

// The same for floats, with the whole tiles in line, where they gain from the fields of `t` that
// are constants. The caller should do nothing else, so that the tiles have every register.
INLINE void run_tiles_here(Tile t, i64 rows) {
    for (; t.cols == TILE_COLS && rows_next(rows) == TILE_ROWS; rows -= TILE_ROWS) {
        tile_of(&t, TURN, TILE_ROWS, TILE_VECTORS, 0);
        move_down(&t, TILE_ROWS);
    }
    run_tiles(t, rows, 0);
}
