/* Decoding with a shuffled group index, into a destination whose rows run along that index.
 *
 * Neighbours in such a row have unrelated scales, but those in a column share a group. So each vector is a column of a
 * band of eight rows, and the results are transposed in registers. In the walk, the destination's rows are columns.
 */
#include "walk.h"

#ifdef HAS_AVX2_KERNEL
#define TARGET __attribute__((target("avx2,f16c")))
#include "vectors.h"

typedef struct { __m256 scales, zeros; } BandFactors;

typedef struct {
    const uint8_t *words, *index;
    int64_t word_row_bytes;
    const BandFactors *factors; /* for each group */
} Band;

/* The values at `position` of the next eight. */
INLINE __m256 column_at(const Band *band, int position, int bits) {
    const BandFactors *factors = band->factors + load32(band->index + 4 * position);
    const __m256i words = load256(band->words + position * bits / 32 * band->word_row_bytes);
    const __m256i bytes = _mm256_srli_epi32(words, position * bits % 8) & _mm256_set1_epi8((char)((1 << bits) - 1));
    const __m256i only_byte = _mm256_set1_epi32(~0xFF | position * bits / 8 % 4);
    const __m256i pick = _mm256_setr_epi32(0, 4, 8, 12, 0, 4, 8, 12) | only_byte;
    return (_mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, pick)) - factors->zeros) * factors->scales;
}

/* Each 32-bit lane has a row's two results. */
INLINE __m256i paired(__m256 left, __m256 right, int out_kind) {
    if (out_kind == BF16)
        return rounded_halves(_mm256_blend_epi16(_mm256_srli_si256((__m256i)left, 2), (__m256i)right, 0xAA),
                              _mm256_blend_epi16((__m256i)left, _mm256_slli_si256((__m256i)right, 2), 0xAA));
    const __m128i a = _mm256_cvtps_ph(left, _MM_FROUND_TO_NEAREST_INT);
    const __m128i b = _mm256_cvtps_ph(right, _MM_FROUND_TO_NEAREST_INT);
    return _mm256_set_m128i(_mm_unpackhi_epi16(a, b), _mm_unpacklo_epi16(a, b));
}

/* The next eight columns. Each result has them for one of the first four rows, and for the row four below. */
INLINE void decode_tile(Band *band, int bits, int out_kind, __m256i rows[4]) {
    __m256i pairs[4];
    for (int i = 0; i < 4; i++)
        pairs[i] = paired(column_at(band, 2 * i, bits), column_at(band, 2 * i + 1, bits), out_kind);
    const __m256i upper[2] = {_mm256_unpacklo_epi32(pairs[0], pairs[1]), _mm256_unpacklo_epi32(pairs[2], pairs[3])};
    const __m256i lower[2] = {_mm256_unpackhi_epi32(pairs[0], pairs[1]), _mm256_unpackhi_epi32(pairs[2], pairs[3])};
    rows[0] = _mm256_unpacklo_epi64(upper[0], upper[1]), rows[1] = _mm256_unpackhi_epi64(upper[0], upper[1]);
    rows[2] = _mm256_unpacklo_epi64(lower[0], lower[1]), rows[3] = _mm256_unpackhi_epi64(lower[0], lower[1]);
    band->index += 8 * sizeof(int32_t), band->words += bits / 4 * band->word_row_bytes;
}

INLINE void decode_band(Band band, int64_t count, uint8_t *out, int64_t row_bytes, int bits, int out_kind) {
    const uint8_t *next_band = out + BAND * row_bytes;
    for (int64_t done = 0; done < count; done += 16, out += 32, next_band += 4 * 64) {
        for (int i = 0; i < 4; i++) __builtin_prefetch(next_band + 64 * i, 0, 2);
        for (int i = 0; i < bits / 2; i++) __builtin_prefetch(band.words + (2 * bits + i) * band.word_row_bytes);
        __m256i left[4], right[4];
        decode_tile(&band, bits, out_kind, left);
        decode_tile(&band, bits, out_kind, right);
        for (int i = 0; i < 4; i++) {
            store256(out + i * row_bytes, _mm256_permute2x128_si256(left[i], right[i], 0x20));
            store256(out + (i + 4) * row_bytes, _mm256_permute2x128_si256(left[i], right[i], 0x31));
        }
    }
}

TARGET void decode_bands(Walk *w, int64_t row, int64_t rows, int64_t first, int64_t stop, uint8_t *out) {
    const int64_t row_bytes = w->area.out_column_bytes, bits = w->codes.bits;
    BandFactors *factors = (BandFactors *)w->block;
    for (int64_t column = first; column < stop; column += BAND, out += BAND * row_bytes) {
        for (int64_t group = 0; group < w->groups; group++) {
            const int64_t at = group * w->factor_stride + column - first;
            factors[group].scales = _mm256_loadu_ps(w->scales + at);
            factors[group].zeros = _mm256_loadu_ps(w->zeros + (has(w, ZERO) ? at : 0));
        }
        const Band band = {w->code_bytes + (w->code_base + row * bits / 32 * w->codes.row_bytes + 4 * column),
                           w->staging + (w->task->bases[GROUP_INDEX] + 4 * row), w->codes.row_bytes, factors};
        EITHER_WAY(IS_BF16, w->area.out_kind == BF16, EITHER_WAY(IS_4_BIT, bits == 4,
            decode_band(band, rows, out, row_bytes, IS_4_BIT ? 4 : 8, IS_BF16 ? BF16 : F16)))
    }
}
#endif
