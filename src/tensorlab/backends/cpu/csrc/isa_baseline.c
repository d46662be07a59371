// The kernels for any processor, with nothing but the compiler's vector extensions.
#include <math.h>
#include <string.h>

#define LANES 4
#define TILE_VECTORS 2
#define KERNEL_SET baseline_kernels
#include "kernel_set.h"
