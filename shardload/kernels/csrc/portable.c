/* The decoder for any CPU, in loops that compilers vectorise. It alone deals with non-finite values. */
#include <math.h>

#include "strip.h"

enum { STRETCH = 256 };

static inline uint16_t to_bfloat(uint32_t bits) { return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; }

static inline uint16_t to_half(uint32_t bits) {
    uint32_t magnitude = bits & 0x7FFFFFFF;
    /* Adding one half makes the hardware round a subnormal result to its last place. */
    uint32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);
    uint32_t normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    uint32_t tiny = -(uint32_t)(magnitude < 113u << 23), finite = (subnormal & tiny) | (normal & ~tiny);
    uint32_t special = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00, safe = -(uint32_t)(magnitude < first_unsafe(F16));
    return (bits >> 16 & 0x8000) | (finite & safe) | (special & ~safe);
}

static void store(const float *restrict values, int64_t count, int64_t kind, uint8_t *restrict out) {
    uint16_t *restrict halves = (uint16_t *)out;
    if (kind == BF16)
        for (int64_t i = 0; i < count; i++) halves[i] = to_bfloat(as_bits(values[i]));
    else if (kind == F16)
        for (int64_t i = 0; i < count; i++) halves[i] = to_half(as_bits(values[i]));
    else
        memcpy(out, values, 4 * count);
}

static void read_codes(const Strip *strip, int64_t row, int64_t first, int64_t count, float *values) {
    uint8_t unpacked[STRETCH];
    const uint8_t *stored = unpacked;
    const int64_t skipped = first - strip->codes_from;
    if (strip->pitch < 8)
        unpack_stream(strip->codes[row], strip->bits, strip->high_first ? HIGH_FIRST : IN_ORDER, skipped, count, unpacked);
    else if (in_words(strip))
        for (int64_t i = 0; i < count; i++)
            unpacked[i] = load32(strip->codes[row] + 4 * (skipped + i)) >> strip->shifts[row] & ((1 << strip->bits) - 1);
    else
        stored = strip->codes[row] + skipped * (strip->pitch / 8);
    if (strip->kind == BOOK)
        for (int64_t i = 0; i < count; i++) values[i] = strip->book[stored[i]];
    else
        to_floats(strip->kind, stored, count, sign_flip(strip->kind, strip->bits), values);
}

static void apply_factors(const Strip *strip, int64_t row, int64_t first, int64_t count, const float *restrict codes,
                          float *restrict values) {
    int64_t cell = first / strip->cell;
    const float *scales = strip->scales[row] + (cell - strip->first_cell);
    const float *zeros = strip->zeros[row] + (cell - strip->first_cell);
    if (strip->divides) {
        for (int64_t i = 0; i < count; i++) {
            const int64_t at = (first + i) / strip->cell - cell;
            values[i] = (codes[i] - zeros[at]) / scales[at];
        }
    } else if (strip->cell == 1) {
        for (int64_t i = 0; i < count; i++) values[i] = (codes[i] - zeros[i]) * scales[i];
    } else {
        for (int64_t i = 0; i < count; cell++) {
            const float scale = *scales++, zero = *zeros++;
            for (int64_t stop = min64(count, (cell + 1) * strip->cell - first); i < stop; i++)
                values[i] = (codes[i] - zero) * scale;
        }
    }
    if (strip->channel)
        for (int64_t i = 0; i < count; i++) values[i] *= strip->channel[first - strip->channel_from + i];
}

/* Stored infinities and NaNs pass, NaNs in one form. A value made of finite parts must stay finite. */
static enum Status settle_unsafe(const Strip *strip, int64_t row, int64_t first, int64_t count, const float *codes,
                                 float *values) {
    for (int64_t i = 0; i < count; i++) {
        if (isnan(values[i])) {
            values[i] = as_float(0x7FC00000);
        } else if ((as_bits(values[i]) & 0x7FFFFFFF) >= first_unsafe(strip->out_kind)) {
            float scale = strip->scales[row][(first + i) / strip->cell - strip->first_cell];
            float channel = strip->channel ? strip->channel[first - strip->channel_from + i] : 1.0f;
            if (isfinite(codes[i]) && isfinite(scale) && isfinite(channel)) return OVERFLOW_IN_DTYPE;
        }
    }
    return OK;
}

enum Status decode_portable(const Strip *strip, int64_t row, int64_t first, int64_t stop, uint8_t *out) {
    const int32_t limit = (int32_t)first_unsafe(strip->out_kind);
    float codes[STRETCH], values[STRETCH];
    for (; first < stop; first += STRETCH, out += STRETCH * (strip->out_kind == F32 ? 4 : 2)) {
        const int64_t count = min64(STRETCH, stop - first);
        read_codes(strip, row, first, count, codes);
        apply_factors(strip, row, first, count, codes, values);
        int unsafe = 0;
        for (int64_t i = 0; i < count; i++) unsafe |= (int32_t)(as_bits(values[i]) & 0x7FFFFFFF) >= limit;
        if (unsafe && settle_unsafe(strip, row, first, count, codes, values) != OK) return OVERFLOW_IN_DTYPE;
        store(values, count, strip->out_kind, out);
    }
    return OK;
}
