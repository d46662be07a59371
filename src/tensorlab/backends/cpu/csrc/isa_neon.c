// The kernels for NEON: 32 registers of 4 floats.
#if defined(__aarch64__)
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#define NEON
#define LANES 4
#define TILE_VECTORS 4
#define KERNEL_SET neon_kernels
#include "kernel_set.h"
#endif
