// CUDA's keywords and built-ins, for g++. This comes before the rendered source.
#include "interface.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)

#define threadIdx emu::thread_index()
#define blockIdx emu::block_index()
#define gridDim emu::grid_size()

#define erff __builtin_erff
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define memcpy __builtin_memcpy
#define sqrtf __builtin_sqrtf
