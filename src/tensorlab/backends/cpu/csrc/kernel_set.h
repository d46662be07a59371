// Every kernel family, written once over the vector type. Each isa_*.c file compiles them all.
#include "runtime.h"
#include "vector.h"
#include "vector_math.h"

#include "elementwise.c"
#include "reduce.c"
#include "indexing.c"
#include "tile.c"
#include "pack.c"
#include "gemm.c"
#include "gemv.c"
#include "quantized.c"
#include "softmax.c"
#include "norm.c"
#include "attention_tiles.c"
#include "attention.c"
#include "attention_backward.c"
#include "attention_decode.c"
#include "optimizer.c"
#include "limits.c"

#define ENTRY(kernel) {#kernel, kernel}

static const KernelEntry entries[] = {
    ENTRY(elementwise),
    ENTRY(reduce),
    ENTRY(arg_reduce),
    ENTRY(gather),
    ENTRY(scatter),
    ENTRY(scatter_add),
    ENTRY(gemm),
    ENTRY(gemv),
    ENTRY(quantized_gemv),
    ENTRY(quantized_gemm),
    ENTRY(dequantize),
    ENTRY(softmax),
    ENTRY(softmax_backward),
    ENTRY(cross_entropy),
    ENTRY(cross_entropy_backward),
    ENTRY(norm),
    ENTRY(norm_backward),
    ENTRY(attention),
    ENTRY(attention_backward),
    ENTRY(attention_decode),
    ENTRY(sum_squares),
    ENTRY(optimizer_step),
    ENTRY(fma_loop),
    ENTRY(read_loop),
    {NULL, NULL},
};

const KernelSet KERNEL_SET = {LANES, TILE_ROWS, TILE_COLS, entries};
