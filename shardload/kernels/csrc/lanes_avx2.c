/* The quantizer's loops once more, for AVX2. GCC's own cloning of a function makes far slower code of them. */
#include "quantizer.h"

#ifdef HAS_AVX2_KERNEL
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>

#define VECTOR(name) _mm256_##name
#define VECTOR_ROUND _mm256_round_ps
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif
#endif

#define VARIANT(name) name##_avx2
#include "encode.c"
#include "measure.c"
#include "quantizer_fitting.c"
#include "trials.c"

#if defined(HAS_AVX2_KERNEL) && defined(__clang__)
#pragma clang attribute pop
#endif
