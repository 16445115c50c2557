/* The decoder for any CPU, in loops that compilers vectorise. It alone deals with non-finite values. */
#include <math.h>

#include "kernel.h"

enum { STRIP = 256 };

static inline uint16_t to_bfloat(uint32_t bits) { return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; }

static inline uint16_t to_half(uint32_t bits) {
    uint32_t magnitude = bits & 0x7FFFFFFF;
    /* Adding one half makes the hardware round a subnormal result to its last place. */
    uint32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);
    uint32_t normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    uint32_t finite = magnitude < 113u << 23 ? subnormal : normal;
    uint32_t special = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    return (bits >> 16 & 0x8000) | (magnitude < first_unsafe(F16) ? finite : special);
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

static void read_codes(const Run *run, int64_t first, int64_t count, float *values) {
    uint8_t unpacked[STRIP];
    const uint8_t *stored = unpacked;
    if (run->pitch < 8)
        unpack_stream(run->codes, run->bits, run->interleaved, first - run->codes_from, count, unpacked);
    else
        stored = run->codes + (first - run->codes_from) * (run->pitch / 8);
    to_floats(run->kind, stored, count, sign_flip(run->kind, run->bits), values);
}

static void apply_factors(const Run *run, int64_t first, int64_t count, const float *restrict codes,
                          float *restrict values) {
    int64_t cell = first / run->cell;
    const float *scales = run->scales + (cell - run->first_cell), *zeros = run->zeros + (cell - run->first_cell);
    if (run->cell == 1) {
        for (int64_t i = 0; i < count; i++) values[i] = (codes[i] - zeros[i]) * scales[i];
    } else {
        for (int64_t i = 0; i < count; cell++) {
            const float scale = *scales++, zero = *zeros++;
            for (int64_t stop = min64(count, (cell + 1) * run->cell - first); i < stop; i++)
                values[i] = (codes[i] - zero) * scale;
        }
    }
    if (run->channel)
        for (int64_t i = 0; i < count; i++) values[i] *= run->channel[first - run->channel_from + i];
}

/* Stored infinities and NaNs pass, NaNs in one form. A value made of finite parts must stay finite. */
static enum Status settle_unsafe(const Run *run, int64_t first, int64_t count, const float *codes,
                                 float *values) {
    for (int64_t i = 0; i < count; i++) {
        if (isnan(values[i])) {
            values[i] = as_float(0x7FC00000);
        } else if ((as_bits(values[i]) & 0x7FFFFFFF) >= first_unsafe(run->out_kind)) {
            float scale = run->scales[(first + i) / run->cell - run->first_cell];
            float channel = run->channel ? run->channel[first - run->channel_from + i] : 1.0f;
            if (isfinite(codes[i]) && isfinite(scale) && isfinite(channel)) return OVERFLOW_IN_DTYPE;
        }
    }
    return OK;
}

enum Status decode_portable(const Run *run, int64_t first, int64_t stop, uint8_t *out) {
    const int32_t limit = (int32_t)first_unsafe(run->out_kind);
    float codes[STRIP], values[STRIP];
    for (; first < stop; first += STRIP, out += STRIP * (run->out_kind == F32 ? 4 : 2)) {
        const int64_t count = min64(STRIP, stop - first);
        read_codes(run, first, count, codes);
        apply_factors(run, first, count, codes, values);
        int unsafe = 0;
        for (int64_t i = 0; i < count; i++) unsafe |= (int32_t)(as_bits(values[i]) & 0x7FFFFFFF) >= limit;
        if (unsafe && settle_unsafe(run, first, count, codes, values) != OK) return OVERFLOW_IN_DTYPE;
        store(values, count, run->out_kind, out);
    }
    return OK;
}
