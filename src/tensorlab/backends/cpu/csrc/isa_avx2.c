// The kernels for AVX2: 16 registers of 8 floats.
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define AVX2
#define LANES 8
#define TILE_VECTORS 2
#define KERNEL_SET avx2_kernels
#include "kernel_set.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
