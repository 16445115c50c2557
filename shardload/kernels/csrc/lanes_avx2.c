/* The quantizer's loops once more, for AVX2. GCC's own cloning of a function makes far slower code of them. */
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#pragma GCC target("avx2")
#endif
#define IS_AVX2_VARIANT
#define VARIANT(name) name##_avx2

#include "encode.c"
#include "measure.c"
#include "trials.c"
