// bfloat16 products on Intel's matrix unit (AMX). Its eight registers each hold 16 rows of 16
// words: here a square of 2 x 2 for the sums, two for A, and two for B. It reads the words that a
// Tile with `pairs` does, but only in whole registers, so the caller pads all three matrices.

#define UNIT_SIDE 32  // of the square of sums

#if defined(AVX512) && defined(BUILDS_MATRIX_UNIT)
// Another library may have given the registers other shapes, so each task sets them.
static void start_matrix_unit(void) {
    static const struct {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

// So that the system need not save the registers, and the core can sleep deeply.
static void stop_matrix_unit(void) { __asm__ volatile("tilerelease"); }

#define UNIT_LOAD(how, n, at, row) \
    __asm__ volatile(how " (%0,%1,4), %%tmm" #n : : "r"(at), "r"((i64)(row)) : "memory")
#define UNIT_STORE(n, at, row) \
    __asm__ volatile("tilestored %%tmm" #n ", (%0,%1,4)" : : "r"(at), "r"((i64)(row)) : "memory")

// C = A B + (add or bias), for UNIT_SIDE rows. The depth is a multiple of 16.
static void run_matrix_unit(const Tile *t) {
    const i64 a_row = t->a_row, b_step = t->b_step, c_row = t->c_row;
    Ahead *ahead = t->ahead;
    for (i64 col = 0; col < t->cols; col += UNIT_SIDE) {
        float *upper = t->c + col, *lower = upper + 16 * c_row;
        if (t->add || t->bias) {
            const float *start = (t->add ? t->add : t->bias) + col;
            const i64 row = t->add ? t->add_row : 0;
            UNIT_LOAD("tileloadd", 0, start, row);
            UNIT_LOAD("tileloadd", 1, start + 16, row);
            UNIT_LOAD("tileloadd", 2, start + 16 * row, row);
            UNIT_LOAD("tileloadd", 3, start + 16 * row + 16, row);
        } else {
            __asm__ volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
        }
        const float *a = t->a, *b = t->b + col;
        for (i64 step = 0; step < t->depth; step += 16, a += 16, b += 16 * b_step) {
            // B only passes by, and the hint keeps it from pushing A out of the first-level cache.
            UNIT_LOAD("tileloadd", 4, a, a_row);
            UNIT_LOAD("tileloaddt1", 6, b, b_step);
            __asm__ volatile("tdpbf16ps %tmm6, %tmm4, %tmm0");
            UNIT_LOAD("tileloaddt1", 7, b + 16, b_step);
            __asm__ volatile("tdpbf16ps %tmm7, %tmm4, %tmm1");
            UNIT_LOAD("tileloadd", 5, a + 16 * a_row, a_row);
            __asm__ volatile("tdpbf16ps %tmm6, %tmm5, %tmm2; tdpbf16ps %tmm7, %tmm5, %tmm3");
            for (int i = 0; ahead && i < 8 && ahead->next < ahead->count; i++)
                __builtin_prefetch(ahead->line[ahead->next++], 0, 2);
        }
        UNIT_STORE(0, upper, c_row);
        UNIT_STORE(1, upper + 16, c_row);
        UNIT_STORE(2, lower, c_row);
        UNIT_STORE(3, lower + 16, c_row);
    }
}
#else  // no planner asks for it
static void start_matrix_unit(void) {}
static void stop_matrix_unit(void) {}
static void run_matrix_unit(const Tile *t) { __builtin_trap(); }
#endif

// As `run_strip`.
INLINE void run_unit_strip(Tile t, i64 apart) {
    for (i64 left = t.cols; left > 0; left -= TILE_COLS, move_across(&t, 1, apart)) {
        t.cols = smaller(TILE_COLS, left);
        run_matrix_unit(&t);
    }
}
