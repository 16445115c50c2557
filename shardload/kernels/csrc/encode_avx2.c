/* encode_usual.h for AVX2. */
#include "quantizer.h"

#ifdef HAS_AVX2_KERNEL
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma")))
#define INLINE static inline __attribute__((always_inline)) AVX2
#define VECTOR(name) _mm256_##name

typedef __m256 Floats;
typedef __m256i Words;

/* Each lane has two codes in its lowest bits. */
INLINE void store_pairs(Words pairs, int bits, uint8_t *out) {
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    if (bits == 8) _mm_storeu_si128((__m128i *)out, halves);
    else _mm_storel_epi64((__m128i *)out, _mm_packus_epi16(halves, halves));
}

INLINE float total(Floats lanes) {
    __m128 four = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
    return four[0] + four[1] + four[2] + four[3];
}

#include "encode_usual.h"

AVX2 int encode_avx2(const Grid *grid, double sums[2]) { return encode_usual(grid, sums); }
#endif
