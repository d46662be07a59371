// The kernels for AVX-512: 32 registers of 16 floats.
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#endif

#define AVX512
#define LANES 16
#define TILE_VECTORS 4
#define KERNEL_SET avx512_kernels
#include "kernel_set.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
