/* Eight floats at a time, and rounding them. grids.py defines the bits. */
#ifndef SHARDLOAD_LANES_H
#define SHARDLOAD_LANES_H

#include "quantizer.h"

#ifndef VARIANT
#define VARIANT(name) name
#endif
/* Every function that passes a vector is inlined, so their calling convention does not matter. */
#define INLINED static inline __attribute__((always_inline))

enum { STRETCH = 512, LANES = 8, SIZE_MASK = 0x7FFFFFFF };
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINED Floats each(float value) { return (Floats){value, value, value, value, value, value, value, value}; }
INLINED Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINED Floats size_of(Floats x) { return (Floats)((Ints)x & SIZE_MASK); }
INLINED Floats with_sign(Floats size, Floats x) { return (Floats)((Ints)size | ((Ints)x & ~SIZE_MASK)); }
INLINED Ints truncated(Floats x) { return __builtin_convertvector(x, Ints); }

/* A NaN gives `least`. GCC makes each line one instruction, unless the limits are constants. */
INLINED Floats clamped(Floats x, Floats least, Floats most) {
    for (int k = 0; k < LANES; k++) x[k] = x[k] > least[k] ? x[k] : least[k];
    for (int k = 0; k < LANES; k++) x[k] = x[k] < most[k] ? x[k] : most[k];
    return x;
}

/* The sum must fit in 32 bits, with or without a sign. */
INLINED int32_t total(Ints lanes) {
    typedef uint32_t Half __attribute__((vector_size(2 * LANES)));
    Half halves[2];
    memcpy(halves, &lanes, sizeof lanes);
    const Half four = halves[0] + halves[1], two = four + (Half){four[2], four[3], four[0], four[1]};
    return (int32_t)(two + (Half){two[1], two[0], two[3], two[2]})[0];
}

INLINED int any(Ints mask) {
    uint64_t words[4];
    memcpy(words, &mask, sizeof mask);
    return (words[0] | words[1] | words[2] | words[3]) != 0;
}

INLINED Floats load(const uint8_t *values, int size) {
    Floats floats;
    Ints wide;
    if (size == 4) return memcpy(&floats, values, sizeof floats), floats;
    for (int k = 0; k < LANES; k++) wide[k] = (int32_t)((uint32_t)((const uint16_t *)values)[k] << 16);
    return (Floats)wide;
}

/* Loads up to STRETCH values from the element `first` on, and zeros after them. Returns how many vectors they fill. */
INLINED int load_run(const Grid *grid, int64_t first, int64_t count, Floats *run) {
    const int size = (int)grid->value_bytes, full = (int)(count / LANES);
    const uint8_t *values = grid->values + first * size;
    EITHER_WAY(WIDE, size == 4, for (int i = 0; i < full; i++) run[i] = load(values + i * LANES * size, WIDE ? 4 : 2))
    if (count % LANES == 0) return full;
    _Alignas(4) uint8_t rest[4 * LANES] = {0};
    memcpy(rest, values + full * LANES * size, count % LANES * size);
    run[full] = load(rest, size);
    return full + 1;
}

/* The power of two at or below each size, and no less than 2^least_exponent. */
INLINED Ints binade_of(Floats x, int32_t least_exponent) {
    const int32_t least = (127 + least_exponent) << 23;
    Ints binade = (Ints)x & 0x7F800000;
    for (int k = 0; k < LANES; k++) binade[k] = binade[k] > least ? binade[k] : least;
    return binade;
}

/* Adding a power of two whose last place is the step at this size makes the hardware round. */
INLINED Floats shortened(Floats x, int32_t mantissa_bits, int32_t least_exponent) {
    const Floats lever = (Floats)((Words)binade_of(x, least_exponent) + ((uint32_t)(23 - mantissa_bits) << 23));
    return with_sign(size_of(x) + lever - lever, x);
}

INLINED Floats within_range(const Grid *grid, Floats x) {
    return clamped(x, each((float)grid->least), each((float)grid->most));
}

/* `x` is within the range. For integers, adding so large a number leaves no bits for a fraction. */
INLINED Floats nearest_steps(const Grid *grid, int is_float, Floats x) {
    if (is_float) return shortened(x, (int32_t)grid->mantissa_bits, (int32_t)grid->least_exponent);
    return x + 0x1.8p23f - 0x1.8p23f;
}

/* The distance between the two steps around `x`, and its inverse. */
INLINED Floats gap_at(const Grid *grid, int is_float, Floats x) {
    if (!is_float) return each(1);
    return (Floats)(binade_of(x, (int32_t)grid->least_exponent) - ((int32_t)grid->mantissa_bits << 23));
}

INLINED Floats inverse_of_gap(Floats gap) { return (Floats)((254 << 23) - (Ints)gap); }

#endif
