/* The decoder's operations in AVX-512, with VBMI. The CPUs that lack that also slow down for such wide vectors. */
#include "kernel.h"

#ifdef HAS_AVX2_KERNEL
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512vbmi,f16c")))
#include "vectors.h"

/* The compiler's check includes that the operating system saves the registers. */
int cpu_decodes_in_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi");
}

typedef __m512 Sixteen;
typedef uint32_t Words __attribute__((vector_size(64)));
typedef uint16_t Shorts __attribute__((vector_size(64)));

INLINE Sixteen load_floats(const float *at) { return _mm512_loadu_ps(at); }
INLINE void store_floats(float *at, Sixteen values) { _mm512_storeu_ps(at, values); }
INLINE Sixteen repeat(float value) { return _mm512_set1_ps(value); }
INLINE Sixteen times(Sixteen a, Sixteen b) { return a * b; }
INLINE Sixteen over(Sixteen a, Sixteen b) { return a / b; }
INLINE Sixteen minus(Sixteen a, Sixteen b) { return a - b; }

INLINE Sixteen from_integers(__m256i lanes) { return _mm512_cvtepi32_ps(_mm512_cvtepu16_epi32(lanes)); }
INLINE Sixteen from_halves(__m256i lanes) { return _mm512_cvtph_ps(lanes); }
INLINE Sixteen from_bfloats(__m256i lanes) { return (Sixteen)((Words)_mm512_cvtepu16_epi32(lanes) << 16); }

INLINE Sixteen from_book(Sixteen book, __m256i lanes) {
    return _mm512_permutexvar_ps(_mm512_cvtepu16_epi32(lanes), book);
}

INLINE Sixteen from_bytes(const uint8_t *at, int flip) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(load128(at) ^ _mm_set1_epi8((char)flip)));
}

INLINE Sixteen from_words(const uint8_t *at, int shift, int mask) {
    const __m512i shifted = _mm512_srlv_epi32(_mm512_loadu_si512(at), _mm512_set1_epi32(shift));
    return _mm512_cvtepi32_ps(shifted & _mm512_set1_epi32(mask));
}

/* The bits of eight magnitudes, among which is the largest. */
INLINE __m256i larger_magnitudes(Sixteen values) {
    const __m512i magnitudes = (__m512i)((Words)values & 0x7FFFFFFF);
    return _mm256_max_epi32(_mm512_castsi512_si256(magnitudes), _mm512_extracti64x4_epi64(magnitudes, 1));
}

INLINE __m256i to_bfloats(Sixteen values) {
    const Words bits = (Words)values;
    return _mm512_cvtepi32_epi16((__m512i)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
}

/* Nothing is mixed here. */
INLINE Sixteen mixed(Sixteen values) { return values; }
INLINE __m256i to_mixed_bfloats(Sixteen values) { return to_bfloats(values); }

INLINE __m256i to_halves(Sixteen values) { return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }

INLINE Table table_of(__m256i results) { return results; }

typedef __m512i TablePair;

INLINE TablePair pair_of(const Table *left, const Table *right) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(*left), *right, 1);
}

/* For each pitch and code of a stream, the bit at which it starts in its two bytes. */
#define START(i, b) ((i) * (b) % 8)
#define SWAPPED_START(i, b) START((i) ^ 1, b)
static const uint16_t STARTS[8][32] = EACH_PITCH(START), HIGH_FIRST_STARTS[32] = EACH_LANE(SWAPPED_START, 4);

typedef struct {
    __m512i pick, start, mask;
    __m512i largest; /* of the magnitudes of E4M3 codes */
} Finder;

INLINE Finder finder_for(const Strip *strip) {
    return (Finder){
        .pick = _mm512_loadu_si512(PICKS[strip->pitch - 1]),
        .start = _mm512_loadu_si512(strip->high_first ? HIGH_FIRST_STARTS : STARTS[strip->pitch - 1]),
        .mask = _mm512_set1_epi16((int16_t)((1 << strip->bits) - 1)),
    };
}

INLINE int found_nan(const Finder *finder) {
    return _mm512_cmpge_epu16_mask(finder->largest, _mm512_set1_epi16(0x7F)) != 0;
}

/* A lane for each of 32 codes. Above a code are its neighbours' bits, or if it is a byte, its sign. */
INLINE Shorts code_lanes(const Finder *finder, const uint8_t *at, enum Packing packing) {
    if (packing == BYTES || packing == E4M3_BYTES) return (Shorts)_mm512_cvtepi8_epi16(load256(at));
    const __m512i pairs = _mm512_permutexvar_epi8(finder->pick, _mm512_broadcast_i64x4(load256(at)));
    return (Shorts)_mm512_srlv_epi16(pairs, finder->start);
}

#define SECOND_TABLE(i, entries) ((i) / 16 * entries)

INLINE void look_up(Finder *finder, const TablePair *tables, const uint8_t *at, enum Packing packing, uint8_t *out) {
    const Shorts codes = code_lanes(finder, at, packing);
    if (packing < E2M3_STREAM) {
        const Shorts entries = (codes & (Shorts)finder->mask) | (Shorts)EACH_LANE(SECOND_TABLE, 16);
        _mm512_storeu_si512(out, _mm512_permutexvar_epi16((__m512i)entries, *tables));
        return;
    }
    const Shorts sizes = codes & (uint16_t)(packing == E4M3_BYTES ? 0x7F : 0x1F);
    const __m512i entries = _mm512_min_epu16((__m512i)sizes, (__m512i)((codes & 7) | 8));
    const Shorts unsigned_results = (Shorts)_mm512_permutexvar_epi16(entries, *tables) + (sizes << 4);
    const Shorts signs = (codes << (packing == E4M3_BYTES ? 0 : 10)) & 0x8000;
    if (packing == E4M3_BYTES) finder->largest = _mm512_max_epu16(finder->largest, (__m512i)sizes);
    _mm512_storeu_si512(out, (__m512i)(unsigned_results ^ signs));
}

#include "rows.h"

TARGET int decode_avx512(WORK_PARAMETERS) { return decode_rows(WORK); }
#endif
