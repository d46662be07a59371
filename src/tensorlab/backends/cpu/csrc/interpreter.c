// Runs an expression graph with no compiler: each instruction is a vector loop over a block that
// stays in the first-level cache, so memory is read and written once however long the chain.
#include "instructions.h"
#include "arithmetic.h"

#define BLOCK 512
#define MAX_AXES 8
#define MAX_REGISTERS 128

#define X(name, result) DO_##name,
enum { INSTRUCTIONS(X) };
#undef X

PLAN(Operand, {
    i64 dtype, reg;
    i64 held;      // its type in the register: U8, I64, or F32 for any word
    i64 position;  // in the call's data
    i64 stride[MAX_AXES];
});

PLAN(Constant, {
    i64 reg, width;
    i64 scalar;  // the launch scalar's position, or -1 for `value`
    i64 high;    // for an int64, that scalar is the low word, and this one the high word
    i64 dtype;
    i64 value;  // as bits
});

PLAN(Instruction, {
    i64 op, reg, arg[6];
    i64 output;  // the operand that stores the result, or -1
});

PLAN(Program, {
    i64 registers, register_bytes;
    i64 index_reg;  // -1 if the program does not use the element's index
    i64 streams;    // whether outputs bypass the caches; the task then ends with `finish_streams`
    i64 fetches;    // see `fetch_part`; 0 for operands that are likely to be in the cache
    i64 inputs, outputs, constants, instructions;
    Operand operand[];  // the inputs and the outputs; then the constants; then the instructions
});

// An epilogue's register. 64-bit values take two in a row.
typedef float Register[BLOCK];

INLINE const Constant *constants_of(const Program *p) {
    return (const Constant *)(p->operand + p->inputs + p->outputs);
}

// Fills the registers that are the same for every block of up to `count` elements.
static void set_constants(const Program *p, const double *scalars, void *regs, i64 count) {
    for (const Constant *c = constants_of(p); c < constants_of(p) + p->constants; c++) {
        i64 bits = c->value;
        if (c->scalar >= 0) {
            const double x = scalars[c->scalar];
            bits = c->dtype == F32   ? ((vi)splat((float)x))[0]
                   : c->dtype == F64 ? ((vi64)splat64(x))[0]
                   : c->dtype == I64 ? (i64)scalars[c->high] * (INT64_C(1) << 32) + (i64)x
                                     : (i64)x;
        }
        const uint32_t word = c->width == 1 ? (uint8_t)bits * 0x01010101u : (uint32_t)bits;
        const vf value = c->width == 8 ? (vf)((vi64){0} + bits) : (vf)((vu){0} + word);
        char *to = (char *)regs + c->reg * p->register_bytes;
        const i64 bytes =
            smaller(round_up(count, LANES) * c->width, p->register_bytes << (c->width == 8));
        for (i64 i = 0; i < bytes; i += sizeof value) store(to + i, value);
    }
}

// Lanes past `count` hold leftovers. That is harmless: even a divisor is made safe by the program.
static void run_instruction(const Instruction *step, char *const *value, char *to, i64 count) {
    const char *const from[6] = {value[step->arg[0]], value[step->arg[1]], value[step->arg[2]],
                                 value[step->arg[3]], value[step->arg[4]], value[step->arg[5]]};
    uint32_t first[6];
    UNROLLED(n, 6) memcpy(first + n, from[n], sizeof *first);
#define F(n) load(from[n] + 4 * i)
#define I(n) ((vi)F(n))
#define U(n) ((vu)F(n))
#define SAME(n) ((vu){0} + first[n])
#define BOOL(n) ((vi)load_as(from[n] + i, U8))
#define B(n) (*(const Bytes *)(from[n] + i))
#define PICK_BYTES(mask, a, b) (((Bytes)(mask) & (a)) | (~(Bytes)(mask) & (b)))
#define D(n) ((vf64)load(from[n] + 8 * i))
#define L(n) ((vi64)D(n))
#define HALF(n) (*(const half_vi *)(from[n] + 4 * i))
#define FD(n) floats_widened((half_vf)HALF(n))
#define ID(n) ints_as_doubles(HALF(n))
#define IL(n) ints_widened(HALF(n))
#define BOOL64(n) bytes_widened(from[n] + i)
#define FLOATS(x) CONVERT(x, half_vf)
#define LIBRARY(function) pairs_from_library(function, ~(vi64){0}, D(0), D(0), D(1))
// Runs `four` while four vectors remain, and then `one`, each with its first element at `at`.
#define IN_FOURS(four, one)                               \
    for (; at < count - 3 * LANES; at += 4 * LANES) four; \
    ROLLED for (; at < count; at += LANES) one
#define AT(place, result)      \
    ({                         \
        const i64 i = (place); \
        result;                \
    })
#define STORE_WORDS(place, result) AT(place, store(to + 4 * i, (vf)(result)))
#define STORE_BYTES(type, result) AT(at, typedef type Bytes; *(Bytes *)(to + i) = (Bytes)(result))
#define STORE_BOOLS(mask)                                                                       \
    IN_FOURS(store(to + at, four_as_bools(AT(at, mask), AT(at + LANES, mask),                   \
                                          AT(at + 2 * LANES, mask), AT(at + 3 * LANES, mask))), \
             store_as(to + at, U8, (vf)(AT(at, mask) & 1)))
#define STORE_WIDE(place, result)               \
    AT(place, const __auto_type lanes = result; \
       memcpy(to + i * (sizeof lanes / WIDE_LANES), &lanes, sizeof lanes))
#define WIDE_MASK(result)                                         \
    ({                                                            \
        const i64 next = i + WIDE_LANES;                          \
        both_low_words((vi64)(result), AT(next, (vi64)(result))); \
    })
#define SHORT(name, result)                                                                    \
    case DO_##name:                                                                            \
        IN_FOURS(UNROLLED(k, 4) STORE_WORDS(at + k * LANES, result), STORE_WORDS(at, result)); \
        break;
#define LONG(name, result)                                       \
    case DO_##name:                                              \
        for (; at < count; at += LANES) STORE_WORDS(at, result); \
        break;
#define TEST(name, result)         \
    case DO_##name:                \
        STORE_BOOLS((vi)(result)); \
        break;
#define BYTES(name, result)                                                        \
    case DO_##name:                                                                \
        IN_FOURS(STORE_BYTES(many_bytes, result), STORE_BYTES(few_bytes, result)); \
        break;
#define SHORT_WIDE(name, result)                                    \
    case DO_##name:                                                 \
        for (; at < count; at += LANES)                             \
            UNROLLED(k, 2) STORE_WIDE(at + k * WIDE_LANES, result); \
        break;
#define LONG_WIDE(name, result)                                      \
    case DO_##name:                                                  \
        for (; at < count; at += WIDE_LANES) STORE_WIDE(at, result); \
        break;
#define WIDE_TEST(name, result) TEST(name, WIDE_MASK(result))
    i64 at = 0;
    switch (step->op) {
        SHORT_INSTRUCTIONS(SHORT)
        LONG_INSTRUCTIONS(LONG)
        TESTS(TEST)
        BYTE_INSTRUCTIONS(BYTES)
        SHORT_WIDE_INSTRUCTIONS(SHORT_WIDE)
        LONG_WIDE_INSTRUCTIONS(LONG_WIDE)
        WIDE_TESTS(WIDE_TEST)
    }
#undef F
#undef I
#undef U
#undef SAME
#undef BOOL
#undef B
#undef PICK_BYTES
#undef D
#undef L
#undef HALF
#undef FD
#undef ID
#undef IL
#undef BOOL64
#undef FLOATS
#undef LIBRARY
#undef IN_FOURS
#undef AT
#undef STORE_WORDS
#undef STORE_BYTES
#undef STORE_BOOLS
#undef STORE_WIDE
#undef WIDE_MASK
#undef SHORT
#undef LONG
#undef TEST
#undef BYTES
#undef SHORT_WIDE
#undef LONG_WIDE
#undef WIDE_TEST
}

// Whether a block can be used where it lies, as a register.
INLINE int in_place(const Operand *o, Grid g, i64 rows, i64 cols) {
    return width_of(g.dtype) == width_of(o->held) && g.col_stride == 1 &&
           (rows == 1 || g.row_stride == cols) && rows * cols % LANES == 0;
}

INLINE int is_among(const char *at, char *const *places, i64 count) {
    for (i64 i = 0; i < count; i++)
        if (places[i] == at) return 1;
    return 0;
}

// A block is computed in steps that touch no new memory, during which the processor would fetch
// nothing. So each of the first `fetches` steps asks for its part of the block after the next.
static void fetch_part(const Program *p, const Grid *grids, i64 row, i64 col, i64 rows, i64 cols,
                       int part) {
    for (i64 i = 0; i < p->inputs + (p->streams ? 0 : p->outputs); i++) {
        const Grid g = grid_from(grids[i], row, col);
        const i64 span = rows == 1 ? cols : rows * g.row_stride;
        if (g.col_stride != 1 || span <= 0 || span > 2 * rows * cols) continue;
        const uint32_t bytes = span * width_of(g.dtype), parts = p->fetches;
        for (uint32_t at = bytes * part / parts, end = bytes * (part + 1) / parts; at < end;
             at += 64)
            __builtin_prefetch(g.at + 2 * bytes + at, 0, 2);
    }
}

// The block that an input's register holds. A broadcast input often has the same one next.
typedef struct {
    const char *at;
    i64 rows, cols;
} Loaded;

// Runs the program on rows x cols elements, which fit its registers, from (row, col) of each
// operand's grid. `loaded`, if given, is kept from one block to the next.
static void run_block_after(Loaded *loaded, const Program *p, void *regs, const Grid *grids,
                            i64 row, i64 col, i64 rows, i64 cols, uint32_t index) {
    const i64 count = round_up(rows * cols, LANES);
    char *value[MAX_REGISTERS], *read[MAX_REGISTERS];
    int part = 0;
    ROLLED for (i64 reg = 0; reg < p->registers; reg++) value[reg] =
        (char *)regs + reg * p->register_bytes;
    for (i64 i = 0; i < p->inputs; i++) {
        const Operand *o = &p->operand[i];
        const Grid from = grid_from(grids[i], row, col);
        if (in_place(o, from, rows, cols)) {
            value[o->reg] = from.at;
        } else if (!loaded || loaded[i].at != from.at || loaded[i].rows != rows ||
                   loaded[i].cols != cols) {
            if (part < p->fetches) fetch_part(p, grids, row, col, rows, cols, part++);
            copy_block((Grid){value[o->reg], o->held, cols, 1}, from, rows, cols);
            if (loaded) loaded[i] = (Loaded){from.at, rows, cols};
        }
        read[i] = value[o->reg];
    }
    if (p->index_reg >= 0) {
        char *to = value[p->index_reg];
        vu places = (vu)lane_numbers() + index;
        for (i64 i = 0; i < count; i += LANES, places += LANES) store(to + 4 * i, (vf)places);
    }

    const Instruction *step = (const Instruction *)(constants_of(p) + p->constants);
    for (const Instruction *last = step + p->instructions - 1; step <= last; step++) {
        char *to = value[step->reg];
        if (step->output >= 0) {
            const Grid out = grid_from(grids[step->output], row, col);
            // An output may be the memory of an input, which later instructions may still read.
            const int is_free = is_among(out.at, read, p->inputs) ? step == last : !p->streams;
            if (is_free && in_place(&p->operand[step->output], out, rows, cols)) to = out.at;
        }
        if (part < p->fetches) fetch_part(p, grids, row, col, rows, cols, part++);
        run_instruction(step, value, to, count);
        value[step->reg] = to;
    }
    for (i64 i = p->inputs; i < p->inputs + p->outputs; i++) {
        const Operand *o = &p->operand[i];
        const Grid to = grid_from(grids[i], row, col);
        const int is_dense = in_place(o, to, rows, cols);
        if (is_dense && to.at == value[o->reg]) continue;
        if (is_dense && p->streams && !is_among(to.at, read, p->inputs))
            stream_bytes(to.at, value[o->reg], count * width_of(o->held));
        else
            copy_block(to, (Grid){value[o->reg], o->held, cols, 1}, rows, cols);
    }
}

INLINE void run_block(const Program *p, void *regs, const Grid *grids, i64 row, i64 col, i64 rows,
                      i64 cols, uint32_t index) {
    run_block_after(NULL, p, regs, grids, row, col, rows, cols, index);
}

// Each operand's last two axes, at `position` of the `outer` axes before them.
static void locate(const Program *p, char *const *data, const i64 *shape, i64 outer, i64 position,
                   Grid *grids) {
    for (i64 i = 0; i < p->inputs + p->outputs; i++) {
        const Operand *o = &p->operand[i];
        i64 offset = 0;
        for (i64 axis = outer - 1, rest = position; axis >= 0; rest /= shape[axis--])
            offset += rest % shape[axis] * o->stride[axis];
        char *at = o->position < 0 ? NULL : data[o->position] + offset * width_of(o->dtype);
        grids[i] = (Grid){at, o->dtype, o->stride[outer], o->stride[outer + 1]};
    }
}
