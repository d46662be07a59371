// Every kernel family, written once over the vector type. Each isa_*.c file compiles them all.
#include "runtime.h"
#include "vector.h"
#include "copies.h"
#include "vector_math.h"
#include "wide_math.h"
#include "random.h"
#include "elements.h"
#include "short_lines.h"

#include "elementwise.c"
#include "reduce.c"
#include "reduce_wide.c"
#include "statistics.c"
#include "summed.c"
#include "indexing.c"
#include "nonzero.c"
#include "scan.c"
#include "radix.c"
#include "sorting.c"
#include "searchsorted.c"
#include "tile.c"
#include "matrix_unit.c"
#include "pack.c"
#include "bands.c"
#include "gemm.c"
#include "gemv.c"
#include "quantized.c"
#include "gemm_doubles.c"
#include "softmax.c"
#include "norm.c"
#include "group_norm.c"
#include "attention_tiles.c"
#include "attention.c"
#include "attention_backward.c"
#include "attention_decode.c"
#include "decoding.c"
#include "fused_projections.c"
#include "conv_windows.c"
#include "conv.c"
#include "conv_weights.c"
#include "resample.c"
#include "max_pool.c"
#include "channel_sums.c"
#include "recurrent.c"
#include "optimizer.c"
#include "limits.c"

#define ENTRY(kernel, plan) {#kernel, kernel, #plan}
#define STRUCT(name) {#name, name##_text}

static const KernelEntry entries[] = {
    ENTRY(elementwise, Elementwise),
    ENTRY(reduce, Reduce),
    ENTRY(wide_reduce, Reduce),
    ENTRY(arg_reduce, Reduce),
    ENTRY(statistic, Statistic),
    ENTRY(summed, Summed),
    ENTRY(gather, Indexing),
    ENTRY(scatter, Indexing),
    ENTRY(scatter_add, Indexing),
    ENTRY(nonzero, Nonzero),
    ENTRY(scan, Scan),
    ENTRY(sort, Sort),
    ENTRY(searchsorted, Search),
    ENTRY(gemm, Gemm),
    ENTRY(gemv, Gemm),
    ENTRY(quantized_gemv, Quantized),
    ENTRY(quantized_gemm, Quantized),
    ENTRY(dequantize, Quantized),
    ENTRY(double_gemm, DoubleGemm),
    ENTRY(softmax, Rows),
    ENTRY(softmax_backward, Rows),
    ENTRY(cross_entropy, Rows),
    ENTRY(cross_entropy_backward, Rows),
    ENTRY(norm, Rows),
    ENTRY(norm_backward, Rows),
    ENTRY(group_norm, GroupNorm),
    ENTRY(group_norm_backward, GroupNorm),
    ENTRY(attention, Attention),
    ENTRY(attention_backward, Attention),
    ENTRY(attention_decode, Attention),
    ENTRY(projections, Projections),
    ENTRY(cache_write, CacheWrite),
    ENTRY(fused_projections, FusedProjections),
    ENTRY(conv, Conv),
    ENTRY(conv_weights, ConvWeights),
    ENTRY(max_pool, MaxPool),
    ENTRY(max_pool_backward, MaxPool),
    ENTRY(resample, Resample),
    ENTRY(moments, ChannelSums),
    ENTRY(centred_sums, ChannelSums),
    ENTRY(recurrence, Recurrence),
    ENTRY(recurrence_backward, Recurrence),
    ENTRY(sum_squares, Many),
    ENTRY(optimizer_step, Many),
    ENTRY(fma_loop, Limit),
    ENTRY(read_loop, Limit),
    {NULL, NULL, NULL},
};

static const StructEntry structs[] = {
    STRUCT(Operand),
    STRUCT(Constant),
    STRUCT(Instruction),
    STRUCT(Program),
    STRUCT(Elementwise),
    STRUCT(Reduce),
    STRUCT(Statistic),
    STRUCT(Summed),
    STRUCT(Indexing),
    STRUCT(Nonzero),
    STRUCT(Scan),
    STRUCT(Sort),
    STRUCT(Search),
    STRUCT(Addend),
    STRUCT(Gemm),
    STRUCT(Quantized),
    STRUCT(DoubleGemm),
    STRUCT(Rows),
    STRUCT(GroupNorm),
    STRUCT(Attention),
    STRUCT(Projections),
    STRUCT(CacheWrite),
    STRUCT(FusedProjections),
    STRUCT(Axis),
    STRUCT(Conv),
    STRUCT(ConvWeights),
    STRUCT(MaxPool),
    STRUCT(Resample),
    STRUCT(ChannelSums),
    STRUCT(Recurrence),
    STRUCT(Member),
    STRUCT(Many),
    STRUCT(Limit),
    {NULL, NULL},
};

const KernelSet KERNEL_SET = {LANES, TILE_ROWS, TILE_COLS, entries, structs};
