/* encode.c once more, for AVX-512. */
#include "quantizer.h"

#ifdef HAS_AVX2_KERNEL
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq")
#endif

#define LANES 16
#define VECTOR(name) _mm512_##name
#define VECTOR_ROUND _mm512_roundscale_ps
#define VARIANT(name) name##_avx512
#include "encode.c"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
