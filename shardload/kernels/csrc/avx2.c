/* The decoder's operations in AVX2. */
#include "kernel.h"

#ifdef HAS_AVX2_KERNEL
#define TARGET __attribute__((target("avx2,f16c")))
#include "vectors.h"

typedef struct { __m256 low, high; } Sixteen;

INLINE Sixteen load_floats(const float *at) { return (Sixteen){_mm256_loadu_ps(at), _mm256_loadu_ps(at + 8)}; }
INLINE void store_floats(float *at, Sixteen values) { memcpy(at, &values.low, 32), memcpy(at + 8, &values.high, 32); }
INLINE Sixteen repeat(float value) { return (Sixteen){_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
INLINE Sixteen times(Sixteen a, Sixteen b) { return (Sixteen){a.low * b.low, a.high * b.high}; }
INLINE Sixteen over(Sixteen a, Sixteen b) { return (Sixteen){a.low / b.low, a.high / b.high}; }
INLINE Sixteen minus(Sixteen a, Sixteen b) { return (Sixteen){a.low - b.low, a.high - b.high}; }
INLINE Sixteen from_bits(__m256i low, __m256i high) { return (Sixteen){(__m256)low, (__m256)high}; }
INLINE Sixteen converted(__m256i a, __m256i b) { return (Sixteen){_mm256_cvtepi32_ps(a), _mm256_cvtepi32_ps(b)}; }

INLINE __m256i widen(__m256i lanes, int half) {
    return _mm256_cvtepu16_epi32(half ? _mm256_extracti128_si256(lanes, 1) : _mm256_castsi256_si128(lanes));
}

INLINE Sixteen from_integers(__m256i lanes) { return converted(widen(lanes, 0), widen(lanes, 1)); }

INLINE Sixteen from_bytes(const uint8_t *at, int flip) {
    const __m256i bytes = load128_twice(at) ^ _mm256_set1_epi8((char)flip);
    const __m256i first = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7) | _mm256_set1_epi32(~0xFF);
    return converted(_mm256_shuffle_epi8(bytes, first), _mm256_shuffle_epi8(bytes, first | _mm256_set1_epi32(8)));
}

INLINE Sixteen from_words(const uint8_t *at, int shift, int mask) {
    const __m256i shifts = _mm256_set1_epi32(shift), masks = _mm256_set1_epi32(mask);
    const __m256i low = _mm256_srlv_epi32(load256(at), shifts), high = _mm256_srlv_epi32(load256(at + 32), shifts);
    return converted(low & masks, high & masks);
}

INLINE Sixteen from_halves(__m256i lanes) {
    return (Sixteen){_mm256_cvtph_ps(_mm256_castsi256_si128(lanes)),
                     _mm256_cvtph_ps(_mm256_extracti128_si256(lanes, 1))};
}

INLINE Sixteen from_bfloats(__m256i lanes) {
    return from_bits(_mm256_slli_epi32(widen(lanes, 0), 16), _mm256_slli_epi32(widen(lanes, 1), 16));
}

INLINE __m256 eight_from_book(Sixteen book, __m256i codes) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(book.low, codes), _mm256_permutevar8x32_ps(book.high, codes),
                            (__m256)_mm256_slli_epi32(codes, 28));
}

INLINE Sixteen from_book(Sixteen book, __m256i lanes) {
    return (Sixteen){eight_from_book(book, widen(lanes, 0)), eight_from_book(book, widen(lanes, 1))};
}

/* The bits of eight magnitudes, among which is the largest. */
INLINE __m256i larger_magnitudes(Sixteen values) {
    const __m256i unsigned_part = _mm256_set1_epi32(0x7FFFFFFF);
    return _mm256_max_epi32((__m256i)values.low & unsigned_part, (__m256i)values.high & unsigned_part);
}

/* The quarters come out in the order 0, 2, 1, 3. */
INLINE __m256i to_mixed_bfloats(Sixteen values) {
    static const uint8_t LOW_HALVES_FIRST[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const __m256i a = _mm256_shuffle_epi8((__m256i)values.low, load128_twice(LOW_HALVES_FIRST));
    const __m256i b = _mm256_shuffle_epi8((__m256i)values.high, load128_twice(LOW_HALVES_FIRST));
    return rounded_halves(_mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(a, b));
}

INLINE __m256i to_bfloats(Sixteen values) { return _mm256_permute4x64_epi64(to_mixed_bfloats(values), 0xD8); }

/* Values that are mixed beforehand come out in order. */
INLINE Sixteen mixed(Sixteen values) {
    return (Sixteen){_mm256_permute2f128_ps(values.low, values.high, 0x20),
                     _mm256_permute2f128_ps(values.low, values.high, 0x31)};
}

INLINE __m256i to_halves(Sixteen values) {
    return _mm256_set_m128i(_mm256_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT));
}

/* A table has the results' low bytes, and then their high bytes. */
INLINE Table table_of(__m256i results) {
    static const uint8_t LOW_BYTES_FIRST[16] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    return _mm256_permute4x64_epi64(_mm256_shuffle_epi8(results, load128_twice(LOW_BYTES_FIRST)), 0xD8);
}

typedef struct { __m256i low[2], high[2]; } TablePair;

INLINE TablePair pair_of(const Table *left, const Table *right) {
    return (TablePair){{load128_twice(left), load128_twice(right)},
                       {load128_twice((const __m128i *)left + 1), load128_twice((const __m128i *)right + 1)}};
}

typedef struct {
    Unpacker unpacker;
    int64_t second_half; /* the byte at which the second sixteen codes start */
    __m256i largest; /* of the magnitudes of E4M3 codes */
} Finder;

INLINE Finder finder_for(const Strip *strip) { return (Finder){.unpacker = unpacker_for(strip), 2 * strip->pitch}; }

INLINE int found_nan(const Finder *finder) {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(finder->largest, _mm256_set1_epi8(0x7F)));
}

/* A byte for each of 32 codes. The quarters are in the order 0, 2, 1, 3, which interleaving with others undoes. */
INLINE __m256i code_bytes(const Finder *finder, const uint8_t *at, enum Packing packing) {
    const Unpacker *unpacker = &finder->unpacker;
    switch (packing) {
    case STREAM: return _mm256_packus_epi16(codes_at(unpacker, at), codes_at(unpacker, at + finder->second_half));
    case NIBBLES: {
        const __m256i order = _mm256_setr_epi16(0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
        const __m256i pairs = _mm256_shuffle_epi8(load128_twice(at), order | _mm256_set1_epi16(~0xFF));
        return (pairs | _mm256_slli_epi16(pairs, 4)) & _mm256_set1_epi8(15);
    }
    case E2M3_STREAM: /* the sign fills the spare bits */
        return _mm256_packs_epi16(_mm256_srai_epi16(lifted(unpacker, at), 10),
                                  _mm256_srai_epi16(lifted(unpacker, at + 12), 10));
    default: return _mm256_permute4x64_epi64(load256(at), 0xD8);
    }
}

INLINE void look_up(Finder *finder, const TablePair *tables, const uint8_t *at, enum Packing packing, uint8_t *out) {
    const __m256i codes = code_bytes(finder, at, packing), none = _mm256_setzero_si256();
    const __m256i sizes = codes & _mm256_set1_epi8(packing == E4M3_BYTES ? 0x7F : 0x1F);
    const int binades = packing >= E2M3_STREAM;
    const __m256i in_first_binade = (codes & _mm256_set1_epi8(7)) | _mm256_set1_epi8(8);
    const __m256i entries = binades ? _mm256_min_epu8(sizes, in_first_binade) : codes;
    const __m256i signs = codes & _mm256_set1_epi8(binades ? -0x80 : 0);
    if (packing == E4M3_BYTES) finder->largest = _mm256_max_epu8(finder->largest, sizes);
    __m256i left = _mm256_unpacklo_epi8(_mm256_shuffle_epi8(tables->low[0], entries),
                                        _mm256_shuffle_epi8(tables->high[0], entries) ^ signs);
    __m256i right = _mm256_unpackhi_epi8(_mm256_shuffle_epi8(tables->low[1], entries),
                                         _mm256_shuffle_epi8(tables->high[1], entries) ^ signs);
    if (binades) {
        left = _mm256_add_epi16(left, _mm256_maddubs_epi16(_mm256_unpacklo_epi8(sizes, none), _mm256_set1_epi16(16)));
        right = _mm256_add_epi16(right, _mm256_maddubs_epi16(_mm256_unpackhi_epi8(sizes, none), _mm256_set1_epi16(16)));
    }
    store256(out, left), store256(out + 32, right);
}

#include "rows.h"

TARGET int decode_avx2(WORK_PARAMETERS) { return decode_rows(WORK); }
#endif
