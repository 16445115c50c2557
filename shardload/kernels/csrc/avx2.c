/* The decoder for AVX2: one pass from packed bytes to the destination, 16 or 32 values a step. */
#include "kernel.h"

#ifdef HAS_AVX2_KERNEL
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c")))
/* Inlining with constant arguments gives each combination of types a loop of its own. */
#define INLINE static inline __attribute__((always_inline)) AVX2

/* Sources of values, besides E4M3, BOOK and the whole floats. */
enum { INT_STREAM = UINT, INT_BYTES = INT, MINIFLOAT = E2M1, INT_WORDS = -1 };
enum Factors { PER_CELL, PER_SIXTEEN, PER_COLUMN, WITH_CHANNEL, DIVIDING };

typedef struct { __m256 low, high; } Sixteen;

typedef struct {
    __m256i pick, lift; /* move each code to the top of a 16-bit lane */
    __m128i drop;       /* and down again, alone */
    __m256i flip;
    __m256i shift, mask; /* take a row's code out of each word */
    __m256i half_mask;  /* a minifloat, shifted into a float16, is its value over `gain` */
    __m256 gain;
    Sixteen book;
    __m256i largest;    /* of the E4M3 codes or whole floats seen */
} Lanes;

#define EACH_LANE(f, b) \
    {f(0, b), f(1, b), f(2, b),  f(3, b),  f(4, b),  f(5, b),  f(6, b),  f(7, b), \
     f(8, b), f(9, b), f(10, b), f(11, b), f(12, b), f(13, b), f(14, b), f(15, b)}
#define EACH_PITCH(f) \
    {EACH_LANE(f, 1), EACH_LANE(f, 2), EACH_LANE(f, 3), EACH_LANE(f, 4), \
     EACH_LANE(f, 5), EACH_LANE(f, 6), EACH_LANE(f, 7), EACH_LANE(f, 8)}
#define PICK(i, b) ((i) * (b) / 8 * 0x0101 + 0x0100)
#define LIFT(i, b) (1 << (16 - (b) - (i) * (b) % 8))
static const uint16_t PICKS[8][16] = EACH_PITCH(PICK), LIFTS[8][16] = EACH_PITCH(LIFT);
#define SWAPPED_LIFT(i, b) LIFT((i) ^ 1, b)
static const uint16_t HIGH_FIRST_LIFTS[16] = EACH_LANE(SWAPPED_LIFT, 4);

INLINE __m128i load128(const void *at) { return _mm_loadu_si128((const __m128i *)at); }
INLINE __m256i load256(const void *at) { return _mm256_loadu_si256((const __m256i *)at); }
INLINE void store256(void *at, __m256i value) { _mm256_storeu_si256((__m256i *)at, value); }
INLINE Sixteen load_floats(const float *at) { return (Sixteen){_mm256_loadu_ps(at), _mm256_loadu_ps(at + 8)}; }
INLINE Sixteen twice(__m256 eight) { return (Sixteen){eight, eight}; }
INLINE Sixteen repeat(float value) { return twice(_mm256_set1_ps(value)); }
INLINE Sixteen times(Sixteen a, Sixteen b) { return (Sixteen){a.low * b.low, a.high * b.high}; }
INLINE Sixteen over(Sixteen a, Sixteen b) { return (Sixteen){a.low / b.low, a.high / b.high}; }
INLINE Sixteen minus(Sixteen a, Sixteen b) { return (Sixteen){a.low - b.low, a.high - b.high}; }
INLINE int is_integer(int source) { return source == INT_STREAM || source == INT_BYTES || source == INT_WORDS; }
INLINE int is_minifloat(int source) { return source == MINIFLOAT || source == E4M3; }

INLINE Lanes lanes_for(const Strip *strip) {
    const int64_t pitch = min64(strip->pitch, 8), bits = min64(strip->bits, 8);
    return (Lanes){
        .pick = load256(PICKS[pitch - 1]),
        .lift = _mm256_sll_epi16(load256(strip->high_first ? HIGH_FIRST_LIFTS : LIFTS[pitch - 1]),
                                 _mm_cvtsi64_si128(pitch - bits)),
        .book = load_floats(strip->book),
        .drop = _mm_cvtsi64_si128(16 - bits),
        .flip = _mm256_set1_epi32(sign_flip(strip->kind, bits)),
        .mask = _mm256_set1_epi32((1 << bits) - 1),
        .half_mask = _mm256_set1_epi16((int16_t)(strip->kind == E2M1 ? 0x8E00 : 0x8F80)),
        .gain = _mm256_set1_ps(strip->kind == E4M3 ? 0x1p8f : 0x1p14f),
    };
}

/* Each code at the top of its lane, with its neighbours' bits below it. */
INLINE __m256i lifted(const Lanes *lanes, const uint8_t *at) {
    return _mm256_mullo_epi16(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load128(at)), lanes->pick), lanes->lift);
}

INLINE __m256i codes_at(const Lanes *lanes, const uint8_t *at) { return _mm256_srl_epi16(lifted(lanes, at), lanes->drop); }

INLINE Sixteen from_halves(__m256i halves) {
    return (Sixteen){_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                     _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

INLINE Sixteen from_minifloats(const Lanes *lanes, __m256i at_top) {
    return from_halves(_mm256_srai_epi16(at_top, 3) & lanes->half_mask);
}

INLINE __m256i widen(__m256i lanes, int half) {
    return _mm256_cvtepu16_epi32(half ? _mm256_extracti128_si256(lanes, 1) : _mm256_castsi256_si128(lanes));
}

INLINE __m256 from_bytes(const Lanes *lanes, const uint8_t *at) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)at)) ^ lanes->flip);
}

INLINE __m256 from_words(const Lanes *lanes, const uint8_t *at) {
    return _mm256_cvtepi32_ps(_mm256_srlv_epi32(load256(at), lanes->shift) & lanes->mask);
}

INLINE __m256 from_book(const Lanes *lanes, __m256i codes) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(lanes->book.low, codes),
                            _mm256_permutevar8x32_ps(lanes->book.high, codes),
                            _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28)));
}

/* Minifloats come without their gain. */
INLINE Sixteen values_at(Lanes *lanes, const uint8_t *at, int source) {
    switch (source) {
    case INT_STREAM: {
        const __m256i codes = codes_at(lanes, at);
        return (Sixteen){_mm256_cvtepi32_ps(widen(codes, 0)), _mm256_cvtepi32_ps(widen(codes, 1))};
    }
    case BOOK: {
        const __m256i codes = codes_at(lanes, at);
        return (Sixteen){from_book(lanes, widen(codes, 0)), from_book(lanes, widen(codes, 1))};
    }
    case INT_BYTES: return (Sixteen){from_bytes(lanes, at), from_bytes(lanes, at + 8)};
    case INT_WORDS: return (Sixteen){from_words(lanes, at), from_words(lanes, at + 32)};
    case MINIFLOAT: return from_minifloats(lanes, lifted(lanes, at));
    case E4M3: {
        const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load128(at)), 7) & _mm256_set1_epi16(~0x4000);
        lanes->largest = _mm256_max_epu16(lanes->largest, _mm256_add_epi16(halves, halves));
        return from_halves(halves);
    }
    case BF16:
        return (Sixteen){_mm256_castsi256_ps(_mm256_slli_epi32(widen(load256(at), 0), 16)),
                         _mm256_castsi256_ps(_mm256_slli_epi32(widen(load256(at), 1), 16))};
    case F16: return from_halves(load256(at));
    default: return (Sixteen){_mm256_castsi256_ps(load256(at)), _mm256_castsi256_ps(load256(at + 32))};
    }
}

INLINE void note_largest(Lanes *lanes, Sixteen values) {
    const __m256i unsigned_part = _mm256_set1_epi32(0x7FFFFFFF);
    __m256i larger = _mm256_max_epi32(_mm256_castps_si256(values.low) & unsigned_part,
                                      _mm256_castps_si256(values.high) & unsigned_part);
    lanes->largest = _mm256_max_epi32(lanes->largest, larger);
}

INLINE int all_finite(const Lanes *lanes, int source, int out_kind) {
    __m256i unsafe = source == E4M3 ? _mm256_cmpeq_epi16(lanes->largest, _mm256_set1_epi16(0x7F00))
                                    : _mm256_cmpgt_epi32(lanes->largest, _mm256_set1_epi32(first_unsafe(out_kind) - 1));
    return _mm256_testz_si256(unsafe, unsafe);
}

/* To nearest even, on all sixteen at once: the high half goes up if the low one, with that half's last bit, is past
 * the middle. The quarters come out in the order 0, 2, 1, 3. */
INLINE __m256i to_bfloats(Sixteen values) {
    const __m256i apart =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i a = _mm256_shuffle_epi8(_mm256_castps_si256(values.low), apart), one = _mm256_set1_epi16(1);
    const __m256i b = _mm256_shuffle_epi8(_mm256_castps_si256(values.high), apart);
    const __m256i low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
    return _mm256_add_epi16(high, _mm256_srli_epi16(_mm256_subs_epu16(low | (high & one), one), 15));
}

INLINE __m256i rounded(Sixteen values, int out_kind) {
    if (out_kind == BF16) return _mm256_permute4x64_epi64(to_bfloats(values), 0xD8);
    return _mm256_set_m128i(_mm256_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT));
}

INLINE int by_arithmetic(const Strip *strip, int64_t rows, int64_t first, int64_t stop, uint8_t *top,
                         int64_t row_bytes, int source, int out_kind, enum Factors factors) {
    Lanes lanes = lanes_for(strip);
    const int64_t cell = strip->cell, step = 2 * strip->pitch, skipped = first / cell - strip->first_cell;
    const int64_t first_stop = factors == PER_COLUMN || factors == PER_SIXTEEN ? stop : (first / cell + 1) * cell;
    const int64_t first_byte = (first - strip->codes_from) / 8 * strip->pitch;
    const float *first_channel = factors == WITH_CHANNEL ? strip->channel + (first - strip->channel_from) : NULL;
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *codes = strip->codes[row] + first_byte;
        const float *scales = strip->scales[row] + skipped, *zeros = strip->zeros[row] + skipped;
        const float *channel = first_channel;
        if (source == INT_WORDS) lanes.shift = _mm256_set1_epi32(strip->shifts[row]);
        uint8_t *out = top + row * row_bytes;
        for (int64_t column = first, cell_stop = first_stop; column < stop; cell_stop += cell, scales++, zeros++) {
            Sixteen scale = repeat(*scales), zero = repeat(*zeros);
            if (is_minifloat(source) && factors != DIVIDING) scale = twice(scale.low * lanes.gain);
            const int64_t last = min64(stop, cell_stop);
            do {
                Sixteen values = values_at(&lanes, codes, source);
                if (factors == PER_COLUMN || factors == PER_SIXTEEN) {
                    if (factors == PER_SIXTEEN) scale = repeat(*scales++), zero = repeat(*zeros++);
                    else scale = load_floats(scales), zero = load_floats(zeros), scales += 16, zeros += 16;
                    if (is_minifloat(source)) scale = times(scale, twice(lanes.gain));
                }
                if (source >= BF16) note_largest(&lanes, values);
                else if (factors == DIVIDING) values = over(times(values, twice(lanes.gain)), scale);
                else values = times(is_integer(source) ? minus(values, zero) : values, scale);
                if (factors == WITH_CHANNEL) values = times(values, load_floats(channel)), channel += 16;
                if (out_kind == F32) {
                    _mm256_storeu_ps((float *)out, values.low);
                    _mm256_storeu_ps((float *)out + 8, values.high);
                } else {
                    store256(out, rounded(values, out_kind));
                }
                out += out_kind == F32 ? 64 : 32, codes += step;
            } while ((column += 16) < last);
        }
    }
    return all_finite(&lanes, source, out_kind);
}

/* What an E4M3 code's sign and exponent add to the bfloat16 of the code with the same mantissa in the first binade. */
INLINE __m256i binade_step(__m256i at_top) { return _mm256_srai_epi16(at_top, 4) & _mm256_set1_epi16((int16_t)0x8780); }

/* Up to four bits there are only sixteen results a group: compute those, and look each code up. E4M3's first sixteen
 * codes serve for the rest too, since doubling a value changes no rounding unless it is subnormal. */
INLINE int by_table(const Strip *strip, int64_t rows, int64_t first, int64_t stop, uint8_t *top, int64_t row_bytes,
                    int source, int out_kind, int divides) {
    Lanes lanes = lanes_for(strip);
    const __m256i counting = _mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const Sixteen integers = {_mm256_cvtepi32_ps(widen(counting, 0) ^ lanes.flip),
                              _mm256_cvtepi32_ps(widen(counting, 1) ^ lanes.flip)};
    const Sixteen minifloats = times(source == E4M3 ? from_halves(_mm256_slli_epi16(counting, 7))
                                                    : from_minifloats(&lanes, _mm256_slli_epi16(counting, 12)),
                                     twice(lanes.gain));
    const __m256i split_bytes =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    const int64_t cell = strip->cell, step = 2 * strip->pitch, skipped = first / cell - strip->first_cell;
    const int64_t first_stop = (first / cell + 1) * cell, first_byte = (first - strip->codes_from) / 8 * strip->pitch;
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *codes = strip->codes[row] + first_byte;
        const float *scales = strip->scales[row] + skipped, *zeros = strip->zeros[row] + skipped;
        uint8_t *out = top + row * row_bytes;
        for (int64_t column = first, cell_stop = first_stop; column < stop; cell_stop += cell) {
            const uint32_t size = as_bits(*scales) & 0x7FFFFFFF;
            if (source == E4M3 && (divides ? size > as_bits(0x1p100f) : size < as_bits(0x1p-100f))) return 0;
            const Sixteen scale = repeat(*scales++);
            const Sixteen every_code = is_integer(source) ? minus(integers, repeat(*zeros++))
                                       : source == BOOK   ? lanes.book : minifloats;
            const __m256i results = rounded(divides ? over(every_code, scale) : times(every_code, scale), out_kind);
            const __m256i table = _mm256_shuffle_epi8(results, split_bytes);
            const __m256i low_bytes = _mm256_permute4x64_epi64(table, 0x88);
            const __m256i high_bytes = _mm256_permute4x64_epi64(table, 0xDD);
            const int64_t last = min64(stop, cell_stop);
            do {
                __m256i keys = source == INT_BYTES || source == E4M3
                                   ? _mm256_permute4x64_epi64(load256(codes), 0xD8)
                                   : _mm256_packus_epi16(codes_at(&lanes, codes), codes_at(&lanes, codes + step));
                __m256i binades = _mm256_setzero_si256();
                if (source == E4M3) {
                    const __m256i sizes = keys & _mm256_set1_epi8(0x7F), eight = _mm256_set1_epi8(8);
                    lanes.largest = _mm256_max_epu8(lanes.largest, sizes);
                    binades = _mm256_subs_epu8(sizes, eight) | (keys ^ sizes);
                    keys = _mm256_min_epu8(sizes, (keys & _mm256_set1_epi8(7)) | eight);
                }
                __m256i low = _mm256_shuffle_epi8(low_bytes, keys), high = _mm256_shuffle_epi8(high_bytes, keys);
                __m256i left = _mm256_unpacklo_epi8(low, high), right = _mm256_unpackhi_epi8(low, high);
                if (source == E4M3) {
                    left = _mm256_add_epi16(left, binade_step(_mm256_unpacklo_epi8(binades, binades)));
                    right = _mm256_add_epi16(right, binade_step(_mm256_unpackhi_epi8(binades, binades)));
                }
                store256(out, left);
                store256(out + 32, right);
                codes += 2 * step, out += 64;
            } while ((column += 32) < last);
        }
    }
    return !_mm256_movemask_epi8(_mm256_cmpeq_epi8(lanes.largest, _mm256_set1_epi8(0x7F)));
}

#define WORK strip, rows, first, stop, out, row_bytes
#define WORK_PARAMETERS const Strip *strip, int64_t rows, int64_t first, int64_t stop, uint8_t *out, int64_t row_bytes

INLINE int from_to(WORK_PARAMETERS, int source, int out_kind) {
    if (source >= BF16) return by_arithmetic(WORK, source, out_kind, PER_CELL);
    const int fp8_by_table = source == E4M3 && out_kind == BF16 && strip->cell % 64 == 0;
    if (strip->divides)
        return source == E4M3 && strip->cell > 1 && !strip->channel &&
               ((fp8_by_table && by_table(WORK, source, out_kind, 1)) || by_arithmetic(WORK, source, out_kind, DIVIDING));
    if (source == INT_WORDS) return !strip->channel && by_arithmetic(WORK, source, out_kind, PER_COLUMN);
    if (strip->channel) return strip->cell > 1 && by_arithmetic(WORK, source, out_kind, WITH_CHANNEL);
    if (strip->cell == 1) return by_arithmetic(WORK, source, out_kind, PER_COLUMN);
    if (strip->cell == 16) return by_arithmetic(WORK, source, out_kind, PER_SIXTEEN);
    if (fp8_by_table && by_table(WORK, source, out_kind, 0)) return 1;
    if (source != E4M3 && out_kind != F32 && strip->bits <= 4 && strip->cell % 32 == 0)
        return by_table(WORK, source, out_kind, 0);
    return by_arithmetic(WORK, source, out_kind, PER_CELL);
}

INLINE int from(WORK_PARAMETERS, int source) {
    switch (strip->out_kind) {
    case BF16: return from_to(WORK, source, BF16);
    case F16: return from_to(WORK, source, F16);
    default: return from_to(WORK, source, F32);
    }
}

AVX2 int decode_avx2(WORK_PARAMETERS) {
    if (in_words(strip)) return from(WORK, INT_WORDS);
    switch (strip->kind) {
    case UINT: return strip->pitch == 8 ? from(WORK, INT_BYTES) : from(WORK, INT_STREAM);
    case INT: return strip->pitch == 8 && from(WORK, INT_BYTES);
    case BOOK: return from(WORK, BOOK);
    case E4M3: return from(WORK, E4M3);
    case BF16: return from(WORK, BF16);
    case F16: return from(WORK, F16);
    case F32: return from(WORK, F32);
    default: return from(WORK, MINIFLOAT);
    }
}
#endif
