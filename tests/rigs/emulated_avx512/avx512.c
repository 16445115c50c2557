/* The decoder's AVX-512 source, unchanged, with SIMDe's plain versions of its intrinsics. */
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* SIMDe 0.7 lacks these conversions. Each is done on two halves, by the CPU's own instruction. */
static simde__m512i joined(__m256i low, __m256i high) {
    return simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1);
}

#define HALF(vector, index) simde_mm512_extracti64x4_epi64((simde__m512i)(vector), index)
#define QUARTER(vector, index) _mm256_extracti128_si256(vector, index)
#define JOINED(type, low, high) (type)joined((__m256i)(low), (__m256i)(high))

#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(a) joined(_mm256_cvtepu8_epi32(a), _mm256_cvtepu8_epi32(_mm_srli_si128(a, 8)))
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(a) joined(_mm256_cvtepu16_epi32(QUARTER(a, 0)), _mm256_cvtepu16_epi32(QUARTER(a, 1)))
#undef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(a) JOINED(simde__m512, _mm256_cvtepi32_ps(HALF(a, 0)), _mm256_cvtepi32_ps(HALF(a, 1)))
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(a) JOINED(simde__m512, _mm256_cvtph_ps(QUARTER(a, 0)), _mm256_cvtph_ps(QUARTER(a, 1)))
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, mode) \
    _mm256_set_m128i(_mm256_cvtps_ph((__m256)HALF(a, 1), mode), _mm256_cvtps_ph((__m256)HALF(a, 0), mode))

typedef uint32_t SixteenWords __attribute__((vector_size(64)));
typedef uint16_t SixteenShorts __attribute__((vector_size(32)));
#undef _mm512_cvtepi32_epi16
#define _mm512_cvtepi32_epi16(a) (__m256i)__builtin_convertvector((SixteenWords)(a), SixteenShorts)

#define target(features) target("avx2,f16c")
#define __builtin_cpu_supports(feature) 1
#include <avx512.c>
