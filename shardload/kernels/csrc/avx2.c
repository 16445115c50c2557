/* The decoder for AVX2: one pass from packed bytes to the destination, 16 or 32 values a step. */
#include "kernel.h"

#ifdef HAS_AVX2_KERNEL
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c")))
/* Inlining with constant arguments gives each combination of types a loop of its own. */
#define INLINE static inline __attribute__((always_inline)) AVX2

enum { MINIFLOAT = E4M3 }; /* stands for E2M1, E2M3 and E4M3, which differ only in constants */

typedef struct { __m256 low, high; } Sixteen;

typedef struct {
    __m256i pick, lift; /* move each code to the top of a 16-bit lane */
    __m128i drop;       /* and down again, alone */
    __m256i flip;
    __m128i to_half;    /* a minifloat, shifted into a float16, is its value over `gain` */
    __m256 gain;
    __m256i largest_value, largest_code;
} Lanes;

#define EACH_LANE(f, b) \
    {f(0, b), f(1, b), f(2, b),  f(3, b),  f(4, b),  f(5, b),  f(6, b),  f(7, b), \
     f(8, b), f(9, b), f(10, b), f(11, b), f(12, b), f(13, b), f(14, b), f(15, b)}
/* Entry 0 is for interleaved nibbles, the others for dense codes of that many bits. */
#define EACH_WIDTH(f) \
    {EACH_LANE(f, 0), EACH_LANE(f, 1), EACH_LANE(f, 2), EACH_LANE(f, 3), EACH_LANE(f, 4), \
     EACH_LANE(f, 5), EACH_LANE(f, 6), EACH_LANE(f, 7), EACH_LANE(f, 8)}
#define FIRST_BIT(i, b) ((b) ? (i) * (b) : 4 * (((i) & 8) | ((i) & 7) >> 1 | ((i) & 1) << 2))
#define PICK(i, b) (FIRST_BIT(i, b) / 8 * 0x0101 + 0x0100)
#define LIFT(i, b) (1 << (16 - ((b) ? (b) : 4) - FIRST_BIT(i, b) % 8))
static const uint16_t PICKS[9][16] = EACH_WIDTH(PICK), LIFTS[9][16] = EACH_WIDTH(LIFT);

INLINE __m256i load256(const void *at) { return _mm256_loadu_si256((const __m256i *)at); }
INLINE void store256(void *at, __m256i value) { _mm256_storeu_si256((__m256i *)at, value); }
INLINE Sixteen load_floats(const float *at) { return (Sixteen){_mm256_loadu_ps(at), _mm256_loadu_ps(at + 8)}; }
INLINE Sixteen repeat(float value) { return (Sixteen){_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
INLINE Sixteen times(Sixteen a, Sixteen b) { return (Sixteen){a.low * b.low, a.high * b.high}; }
INLINE Sixteen minus(Sixteen a, Sixteen b) { return (Sixteen){a.low - b.low, a.high - b.high}; }

INLINE Lanes lanes_for(const Run *run) {
    const int64_t width = run->interleaved ? 0 : min64(run->pitch, 8), padding = run->pitch - run->bits;
    return (Lanes){
        .pick = load256(PICKS[width]),
        .lift = _mm256_sll_epi16(load256(LIFTS[width]), _mm_cvtsi64_si128(padding)),
        .drop = _mm_cvtsi64_si128(16 - run->bits),
        .flip = _mm256_set1_epi16(sign_flip(run->kind, run->bits)),
        .to_half = _mm_cvtsi64_si128(run->kind == E4M3 ? 2 : 4),
        .gain = _mm256_set1_ps(run->kind == E4M3 ? 0x1p8f : 0x1p14f),
    };
}

INLINE __m256i codes_at(const Lanes *lanes, const uint8_t *at) {
    __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)at));
    __m256i lifted = _mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, lanes->pick), lanes->lift);
    return _mm256_srl_epi16(lifted, lanes->drop);
}

INLINE Sixteen from_halves(__m256i halves) {
    return (Sixteen){_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                     _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

INLINE __m256i widen(__m256i lanes, int half) {
    return _mm256_cvtepu16_epi32(half ? _mm256_extracti128_si256(lanes, 1) : _mm256_castsi256_si128(lanes));
}

INLINE Sixteen code_values(Lanes *lanes, __m256i codes, int source) {
    if (source == INT) {
        codes ^= lanes->flip;
        return (Sixteen){_mm256_cvtepi32_ps(widen(codes, 0)), _mm256_cvtepi32_ps(widen(codes, 1))};
    }
    __m256i top = _mm256_sll_epi16(codes, lanes->drop), magnitude = _mm256_add_epi16(top, top);
    lanes->largest_code = _mm256_max_epu16(lanes->largest_code, magnitude);
    __m256i halves = _mm256_srl_epi16(magnitude, lanes->to_half) | (top & _mm256_set1_epi16(-0x8000));
    return times(from_halves(halves), (Sixteen){lanes->gain, lanes->gain});
}

INLINE Sixteen values_at(Lanes *lanes, const uint8_t *at, int source) {
    switch (source) {
    case BF16:
        return (Sixteen){_mm256_castsi256_ps(_mm256_slli_epi32(widen(load256(at), 0), 16)),
                         _mm256_castsi256_ps(_mm256_slli_epi32(widen(load256(at), 1), 16))};
    case F16:
        return from_halves(load256(at));
    case F32:
        return (Sixteen){_mm256_castsi256_ps(load256(at)), _mm256_castsi256_ps(load256(at + 32))};
    default:
        return code_values(lanes, codes_at(lanes, at), source);
    }
}

INLINE void note_largest(Lanes *lanes, Sixteen values) {
    const __m256i unsigned_part = _mm256_set1_epi32(0x7FFFFFFF);
    __m256i larger = _mm256_max_epi32(_mm256_castps_si256(values.low) & unsigned_part,
                                      _mm256_castps_si256(values.high) & unsigned_part);
    lanes->largest_value = _mm256_max_epi32(lanes->largest_value, larger);
}

INLINE int all_finite(const Lanes *lanes, const Run *run) {
    __m256i unsafe = _mm256_cmpgt_epi32(lanes->largest_value, _mm256_set1_epi32(first_unsafe(run->out_kind) - 1));
    if (run->kind == E4M3) unsafe |= _mm256_cmpeq_epi16(lanes->largest_code, _mm256_set1_epi16(-0x0200));
    return _mm256_testz_si256(unsafe, unsafe);
}

INLINE __m256i round_to_bfloat(__m256 values) {
    __m256i bits = _mm256_castps_si256(values), odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
    return _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd), 16);
}

INLINE __m256i rounded(Sixteen values, int out_kind) {
    if (out_kind == F16)
        return _mm256_set_m128i(_mm256_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT));
    __m256i packed = _mm256_packus_epi32(round_to_bfloat(values.low), round_to_bfloat(values.high));
    return _mm256_permute4x64_epi64(packed, 0xD8);
}

INLINE int by_arithmetic(const Run *run, int64_t column, int64_t stop, uint8_t *out, int source, int out_kind,
                         int per_column) {
    Lanes lanes = lanes_for(run);
    const int64_t cell = run->cell, step_bytes = 2 * run->pitch;
    const uint8_t *codes = run->codes + (column - run->codes_from) / 8 * run->pitch;
    const float *scales = run->scales + (column / cell - run->first_cell);
    const float *zeros = run->zeros + (column / cell - run->first_cell);
    const float *channel = run->channel ? run->channel + (column - run->channel_from) : NULL;
    for (int64_t cell_stop = per_column ? stop : (column / cell + 1) * cell; column < stop; cell_stop += cell) {
        Sixteen scale = repeat(*scales), zero = repeat(*zeros);
        for (const int64_t last = min64(stop, cell_stop); column < last; column += 16, codes += step_bytes) {
            if (per_column) scale = load_floats(scales), zero = load_floats(zeros), scales += 16, zeros += 16;
            Sixteen values = times(minus(values_at(&lanes, codes, source), zero), scale);
            if (channel) values = times(values, load_floats(channel)), channel += 16;
            note_largest(&lanes, values);
            if (out_kind == F32) {
                _mm256_storeu_ps((float *)out, values.low);
                _mm256_storeu_ps((float *)out + 8, values.high);
            } else {
                store256(out, rounded(values, out_kind));
            }
            out += out_kind == F32 ? 64 : 32;
        }
        scales++, zeros++;
    }
    return all_finite(&lanes, run);
}

/* Up to four bits there are only sixteen results a group: compute those, and look each code up. */
INLINE int by_table(const Run *run, int64_t column, int64_t stop, uint8_t *out, int source, int out_kind) {
    Lanes lanes = lanes_for(run);
    const __m256i counting = _mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const Sixteen every_code = code_values(&lanes, counting & _mm256_set1_epi16((1 << run->bits) - 1), source);
    const __m256i split_bytes =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    const int64_t cell = run->cell, step_bytes = 2 * run->pitch;
    const uint8_t *codes = run->codes + (column - run->codes_from) / 8 * run->pitch;
    const float *scales = run->scales + (column / cell - run->first_cell);
    const float *zeros = run->zeros + (column / cell - run->first_cell);
    for (int64_t cell_stop = (column / cell + 1) * cell; column < stop; cell_stop += cell) {
        Sixteen values = times(minus(every_code, repeat(*zeros++)), repeat(*scales++));
        note_largest(&lanes, values);
        __m256i table = _mm256_shuffle_epi8(rounded(values, out_kind), split_bytes);
        __m256i low_bytes = _mm256_permute4x64_epi64(table, 0x88);
        __m256i high_bytes = _mm256_permute4x64_epi64(table, 0xDD);
        for (const int64_t last = min64(stop, cell_stop); column < last; column += 32) {
            __m256i keys = _mm256_packus_epi16(codes_at(&lanes, codes), codes_at(&lanes, codes + step_bytes));
            __m256i low = _mm256_shuffle_epi8(low_bytes, keys), high = _mm256_shuffle_epi8(high_bytes, keys);
            store256(out, _mm256_unpacklo_epi8(low, high));
            store256(out + 32, _mm256_unpackhi_epi8(low, high));
            codes += 2 * step_bytes, out += 64;
        }
    }
    return all_finite(&lanes, run);
}

INLINE int from_to(const Run *run, int64_t first, int64_t stop, uint8_t *out, int source, int out_kind) {
    const int has_codes = source < BF16;
    if (has_codes && out_kind != F32 && run->bits <= 4 && run->cell % 32 == 0 && !run->channel)
        return by_table(run, first, stop, out, source, out_kind);
    if (has_codes && run->cell == 1) return by_arithmetic(run, first, stop, out, source, out_kind, 1);
    return by_arithmetic(run, first, stop, out, source, out_kind, 0);
}

INLINE int from(const Run *run, int64_t first, int64_t stop, uint8_t *out, int source) {
    switch (run->out_kind) {
    case BF16: return from_to(run, first, stop, out, source, BF16);
    case F16: return from_to(run, first, stop, out, source, F16);
    default: return from_to(run, first, stop, out, source, F32);
    }
}

AVX2 int decode_avx2(const Run *run, int64_t first, int64_t stop, uint8_t *out) {
    switch (run->kind) {
    case UINT:
    case INT: return from(run, first, stop, out, INT);
    case BF16: return from(run, first, stop, out, BF16);
    case F16: return from(run, first, stop, out, F16);
    case F32: return from(run, first, stop, out, F32);
    default: return from(run, first, stop, out, MINIFLOAT);
    }
}
#endif
