/* The grids that a vector of cells may take, from their least and greatest values. scales.py defines the bits. */
#include <math.h>

#include "lanes.h"

#define LARGEST_FLOAT16 65504.0f
#define LEAST_FLOAT 0x1p-149f

INLINED Floats next_power_of_two(Floats scales) { return (Floats)(((Words)scales + 0x7FFFFF) & EXPONENT_MASK); }

INLINED Floats rounded_to(int64_t kind, Floats scales) {
    return kind == BF16 ? as_bfloat16(scales) : kind == F16 ? as_float16(scales) : scales;
}

INLINED Floats representable(const Rule *rule, Floats scales) {
    scales = larger(choose(scales == 0, each(1), scales), each(0x1p-126f));
    if (rule->powers_of_two) scales = next_power_of_two(scales);
    const Floats stored = rounded_to(rule->scale_kind, scales);
    if (rule->scale_kind != F16) return stored;
    return stored + only((stored < scales) & (scales < 0x1p-14f), each(0x1p-24f));
}

/* The exponent of the largest code, or of the highest bit of an integer. */
INLINED int32_t top_exponent(const Grid *grid) { return (int32_t)(as_bits((float)grid->most) >> 23) - 127; }

INLINED Floats microscales(const Grid *grid, Floats peaks) {
    const Ints exponents = (((Ints)size_of(peaks) + (1 << 21)) >> 23) - top_exponent(grid);
    return choose(exponents > 0, (Floats)((Words)exponents << 23), each(0x1p-127f));
}

INLINED Floats covering_scales(const Grid *grid, const Rule *rule, Floats low, Floats high) {
    const Floats half_span = rule->is_asymmetric ? high / 2 - low / 2 : larger(high, -low);
    if (rule->is_microscaled) return microscales(grid, half_span);
    return representable(rule, half_span / (float)((grid->most - grid->least) / 2));
}

INLINED Floats covering_zeros(const Grid *grid, const Rule *rule, Floats low, Floats scales) {
    if (!rule->is_asymmetric) return each(grid->mantissa_bits ? 0 : (float)((grid->least + grid->most + 1) / 2));
    const Floats wanted = clamped((float)grid->least - low / scales, each((float)rule->least_zero), each((float)grid->most));
    return with_sign(nearest_steps(grid, 0, size_of(wanted)), wanted);
}

INLINED Floats doubled_scales(const Rule *rule, Floats reference, Floats covering) {
    const int32_t round_up_from_root_two = 0x4AFB0D;
    Floats ratios = size_of(covering / reference);
    ratios = clamped(choose(ratios < INFINITY, ratios, each(1)), each(0x1p-64f), each(0x1p64f));
    const Floats scales = reference * (Floats)(((Ints)ratios + round_up_from_root_two) & EXPONENT_MASK);
    if (rule->scale_kind != F16) return rounded_to(rule->scale_kind, scales);
    return as_float16(clamped(scales, each(-LARGEST_FLOAT16), each(LARGEST_FLOAT16)));
}

/* These two are as in fitting.py. */
INLINED Floats usable(Floats scales) { return choose(scales == 0, each(LEAST_FLOAT), scales); }

INLINED Floats overshoot(const Grid *grid, Floats scales, Floats zeros, Floats low, Floats high) {
    const Floats first = low / scales + zeros, last = high / scales + zeros;
    return larger((float)grid->least - smaller(first, last), larger(first, last) - (float)grid->most);
}

/* The scales are ones that `kind` holds. */
INLINED void store_scales(int64_t kind, const float *restrict scales, int64_t count, int64_t first, uint8_t *restrict out) {
    uint16_t *halves = (uint16_t *)out;
    if (kind == F32) memcpy(out + 4 * first, scales, 4 * count);
    if (kind == E8M0) for (int64_t i = 0; i < count; i++) out[first + i] = (uint8_t)(as_bits(scales[i]) >> 23);
    if (kind == BF16) for (int64_t i = 0; i < count; i++) halves[first + i] = (uint16_t)(as_bits(scales[i]) >> 16);
    for (int64_t i = 0; kind == F16 && i < count; i++) {
        const float size = fabsf(scales[i]);
        const uint32_t bits = size < 0x1p-14f ? (uint32_t)(size * 0x1p24f) : (as_bits(size) >> 13) - ((127 - 15) << 10);
        halves[first + i] = (uint16_t)(bits | (as_bits(scales[i]) >> 16 & 0x8000));
    }
}
