/* What avx2.c and avx512.c share. Each defines TARGET, includes this, adds its own operations, and includes rows.h.
 *
 * Its own are `Sixteen` floats with their conversions and arithmetic, and `look_up`. That finds 32 codes in a pair of
 * tables, which has one for each sixteen. With binades, both are the same.
 */
#include <immintrin.h>

#include "strip.h"

/* Inlining with constant arguments gives each combination of types a loop of its own. */
#define INLINE static inline __attribute__((always_inline)) TARGET

/* How the codes lie that are looked up. Those of the last two have binades. */
enum Packing { STREAM, NIBBLES, BYTES, E2M3_STREAM, E4M3_BYTES };

/* A cell's sixteen results, in the order that suits the look-up. */
typedef __m256i Table;

INLINE __m128i load128(const void *at) { return _mm_loadu_si128((const __m128i *)at); }
INLINE __m256i load256(const void *at) { return _mm256_loadu_si256((const __m256i *)at); }
INLINE __m256i load128_twice(const void *at) { return _mm256_broadcastsi128_si256(load128(at)); }
INLINE void store256(void *at, __m256i value) { _mm256_storeu_si256((__m256i *)at, value); }

#define SIXTEEN_LANES(f, b, i) \
    f(i + 0, b), f(i + 1, b), f(i + 2, b),  f(i + 3, b),  f(i + 4, b),  f(i + 5, b),  f(i + 6, b),  f(i + 7, b), \
    f(i + 8, b), f(i + 9, b), f(i + 10, b), f(i + 11, b), f(i + 12, b), f(i + 13, b), f(i + 14, b), f(i + 15, b)
#define EACH_LANE(f, b) {SIXTEEN_LANES(f, b, 0), SIXTEEN_LANES(f, b, 16)}
#define EACH_PITCH(f) \
    {EACH_LANE(f, 1), EACH_LANE(f, 2), EACH_LANE(f, 3), EACH_LANE(f, 4), \
     EACH_LANE(f, 5), EACH_LANE(f, 6), EACH_LANE(f, 7), EACH_LANE(f, 8)}
#define PICK(i, b) ((i) * (b) / 8 * 0x0101 + 0x0100)
#define LIFT(i, b) (1 << (16 - (b) - (i) * (b) % 8))
#define SWAPPED_LIFT(i, b) LIFT((i) ^ 1, b)
/* For each pitch and code of a stream: the two bytes that hold it, and the factor that takes it to their top. */
static const uint16_t PICKS[8][32] = EACH_PITCH(PICK), LIFTS[8][32] = EACH_PITCH(LIFT);
static const uint16_t HIGH_FIRST_LIFTS[32] = EACH_LANE(SWAPPED_LIFT, 4);

/* Moves each of sixteen codes to a 16-bit lane. */
typedef struct { __m256i pick, lift; __m128i drop; } Unpacker;

INLINE int64_t pitch_of(const Strip *strip) { return min64(strip->pitch, 8); }
INLINE int64_t bits_of(const Strip *strip) { return min64(strip->bits, 8); }

INLINE Unpacker unpacker_for(const Strip *strip) {
    const __m128i spare_bits = _mm_cvtsi64_si128(pitch_of(strip) - bits_of(strip));
    const uint16_t *lifts = strip->high_first ? HIGH_FIRST_LIFTS : LIFTS[pitch_of(strip) - 1];
    const __m256i lift = _mm256_sll_epi16(load256(lifts), spare_bits);
    return (Unpacker){load256(PICKS[pitch_of(strip) - 1]), lift, _mm_cvtsi64_si128(16 - bits_of(strip))};
}

/* Each code at the top of its lane, with its neighbours' bits below it. */
INLINE __m256i lifted(const Unpacker *unpacker, const uint8_t *at) {
    return _mm256_mullo_epi16(_mm256_shuffle_epi8(load128_twice(at), unpacker->pick), unpacker->lift);
}

INLINE __m256i codes_at(const Unpacker *unpacker, const uint8_t *at) {
    return _mm256_srl_epi16(lifted(unpacker, at), unpacker->drop);
}

/* Bfloats, to nearest even, from the halves of floats. The high one goes up if the low one is past the middle. */
INLINE __m256i rounded_halves(__m256i high, __m256i low) {
    const __m256i is_even = _mm256_andnot_si256(high, _mm256_set1_epi16(1));
    return _mm256_sub_epi16(high, _mm256_cmpgt_epi16(_mm256_setzero_si256(), _mm256_subs_epu16(low, is_even)));
}
