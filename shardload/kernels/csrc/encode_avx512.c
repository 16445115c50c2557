/* encode_usual.h for AVX-512. */
#include "quantizer.h"

#ifdef HAS_AVX2_KERNEL
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f")))
#define INLINE static inline __attribute__((always_inline)) AVX512
#define VECTOR(name) _mm512_##name

typedef __m512 Floats;
typedef __m512i Words;

/* Each lane has two codes in its lowest bits. */
INLINE void store_pairs(Words pairs, int bits, uint8_t *out) {
    if (bits == 8) _mm256_storeu_si256((__m256i *)out, _mm512_cvtepi32_epi16(pairs));
    else _mm_storeu_si128((__m128i *)out, _mm512_cvtepi32_epi8(pairs));
}

INLINE float total(Floats lanes) { return _mm512_reduce_add_ps(lanes); }

#include "encode_usual.h"

AVX512 int encode_avx512(const Grid *grid, double sums[2]) { return encode_usual(grid, sums); }
#endif
