/* A vector of floats at a time, and rounding them. grids.py defines the bits.
   A variant for one processor defines VARIANT, LANES, VECTOR, which names an intrinsic of its width, and VECTOR_ROUND. */
#ifndef SHARDLOAD_LANES_H
#define SHARDLOAD_LANES_H

#include "quantizer.h"

#ifndef VARIANT
#define VARIANT(name) name
#endif
#ifndef LANES
#define LANES 8
#endif
/* Every function that passes a vector is inlined, so their calling convention does not matter. */
#define INLINED static inline __attribute__((always_inline))
#define EACH_LANE for (int k = 0; k < LANES; k++)

enum { PAIR = 2 * LANES, SIZE_MASK = 0x7FFFFFFF, EXPONENT_MASK = 0x7F800000 };
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

/* Adding this to a smaller number leaves no bits for a fraction. */
#define INTEGER_LEVER 0x1.8p23f

INLINED Floats each(float value) { return value - (Floats){0}; }
INLINED Floats choose(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINED Floats only(Ints mask, Floats x) { return (Floats)(mask & (Ints)x); }
INLINED Floats size_of(Floats x) { return (Floats)((Ints)x & SIZE_MASK); }
INLINED Floats with_sign(Floats size, Floats x) { return (Floats)((Ints)size | ((Ints)x & ~SIZE_MASK)); }
INLINED Ints truncated(Floats x) { return __builtin_convertvector(x, Ints); }
INLINED Floats floats_of(Ints x) { return __builtin_convertvector(x, Floats); }

/* With a NaN, `larger` and `smaller` give `b`. `multiply_add` may round once or twice. */
#ifdef VECTOR
INLINED Floats larger(Floats a, Floats b) { return VECTOR(max_ps)(a, b); }
INLINED Floats smaller(Floats a, Floats b) { return VECTOR(min_ps)(a, b); }
INLINED Floats multiply_add(Floats a, Floats b, Floats c) { return VECTOR(fmadd_ps)(a, b, c); }
INLINED Floats whole_part(Floats size) { return VECTOR(floor_ps)(size); }
INLINED Floats nearest_integer(Floats x) { return VECTOR_ROUND(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
#else
INLINED Floats larger(Floats a, Floats b) { EACH_LANE a[k] = a[k] > b[k] ? a[k] : b[k]; return a; }
INLINED Floats smaller(Floats a, Floats b) { EACH_LANE a[k] = a[k] < b[k] ? a[k] : b[k]; return a; }
INLINED Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINED Floats whole_part(Floats size) { return floats_of(truncated(size)); }
INLINED Floats nearest_integer(Floats x) { return x + INTEGER_LEVER - INTEGER_LEVER; }
#endif

/* A NaN gives `least`. */
INLINED Floats clamped(Floats x, Floats least, Floats most) { return smaller(larger(x, least), most); }

/* These add the quarters of a vector, and then the four lanes that are left. */
#define DEFINE_TOTAL(name, Lane, Vector)                                              \
    INLINED Lane name(Vector lanes) {                                                 \
        typedef Lane Four __attribute__((vector_size(16)));                           \
        Four fours[LANES / 4];                                                        \
        memcpy(fours, &lanes, sizeof lanes);                                          \
        for (int i = 1; i < LANES / 4; i++) fours[0] += fours[i];                     \
        const Four two = fours[0] + (Four){fours[0][2], fours[0][3], fours[0][0], fours[0][1]}; \
        return (two + (Four){two[1], two[0], two[3], two[2]})[0];                     \
    }
DEFINE_TOTAL(total_of_words, uint32_t, Words)
DEFINE_TOTAL(total_of_floats, float, Floats)

/* The sum must fit in 32 bits, with or without a sign. */
INLINED int32_t total(Ints lanes) { return (int32_t)total_of_words((Words)lanes); }

INLINED int any(Ints mask) {
#if defined(VECTOR) && LANES == 8
    return VECTOR(movemask_ps)((Floats)mask);
#else
    uint64_t words[LANES / 2], found = 0;
    memcpy(words, &mask, sizeof mask);
    for (int i = 0; i < LANES / 2; i++) found |= words[i];
    return found != 0;
#endif
}

INLINED Floats load_floats(const void *floats) {
    Floats loaded;
    return memcpy(&loaded, floats, sizeof loaded), loaded;
}

INLINED void store_floats(void *floats, Floats x) { memcpy(floats, &x, sizeof x); }

/* Loads PAIR values of bfloat16 or float32: the even ones, and the odd ones. So bfloat16 needs no shuffle. */
INLINED void load_pair(const uint8_t *values, int is_wide, Floats pair[2]) {
    const Words first = (Words)load_floats(values);
    if (!is_wide) {
        pair[0] = (Floats)(first << 16), pair[1] = (Floats)(first & 0xFFFF0000);
        return;
    }
#if defined(__GNUC__) && !defined(__clang__)
    Ints evens;
    EACH_LANE evens[k] = 2 * k;
    const Floats second = load_floats(values + sizeof first);
    pair[0] = __builtin_shuffle((Floats)first, second, evens), pair[1] = __builtin_shuffle((Floats)first, second, evens + 1);
#else
    EACH_LANE pair[0][k] = as_float(load32(values + 8 * k)), pair[1][k] = as_float(load32(values + 8 * k + 4));
#endif
}

/* The power of two at or below each size, and no less than 2^least_exponent. */
INLINED Floats binade_of(Floats x, int32_t least_exponent) {
    return larger((Floats)((Ints)x & EXPONENT_MASK), each(as_float((uint32_t)(127 + least_exponent) << 23)));
}

/* Adding a power of two whose last place is the step at this size makes the hardware round. */
INLINED Floats shortened(Floats x, int32_t mantissa_bits, int32_t least_exponent) {
    const Floats lever = (Floats)((Words)binade_of(x, least_exponent) + ((uint32_t)(23 - mantissa_bits) << 23));
    return with_sign(size_of(x) + lever - lever, x);
}

/* Veltkamp's splitting rounds as `shortened` does with no least exponent. Sizes must be far from float32's limits. */
INLINED Floats split(Floats x, int32_t mantissa_bits) {
    const Floats spread = x * (float)((1 << (23 - mantissa_bits)) + 1);
    return spread + (x - spread);
}

/* These two are as in dithering.py. */
INLINED Floats as_bfloat16(Floats x) { return (Floats)(((Words)x + 0x7FFF + ((Words)x >> 16 & 1)) & 0xFFFF0000); }
INLINED Floats as_float16(Floats x) { return shortened(x, 10, -14); }

INLINED Floats within_range(const Grid *grid, Floats x) {
    return clamped(x, each((float)grid->least), each((float)grid->most));
}

/* `x` is within the range. */
INLINED Floats nearest_steps(const Grid *grid, int is_float, Floats x) {
    if (is_float) return shortened(x, (int32_t)grid->mantissa_bits, (int32_t)grid->least_exponent);
    return nearest_integer(x);
}

/* The distance between the two steps around `x`, and its inverse. */
INLINED Floats gap_at(const Grid *grid, int is_float, Floats x) {
    if (!is_float) return each(1);
    return (Floats)((Ints)binade_of(x, (int32_t)grid->least_exponent) - ((int32_t)grid->mantissa_bits << 23));
}

INLINED Floats inverse_of_gap(Floats gap) { return (Floats)((254 << 23) - (Ints)gap); }

#endif
