/* A stretch: the part of a row that encode.c rounds at once.

   It goes through a few loops, since one long loop would leave the processor waiting. For the same reason, a loop that
   divides does so one turn ahead. */
#ifndef SHARDLOAD_ENCODE_STRETCH_H
#define SHARDLOAD_ENCODE_STRETCH_H

#include "lanes.h"

enum { STRETCH = 512, PAIRS = STRETCH / PAIR, PREFETCH_BYTES = 4096 };
/* NORMAL_E4M3 is FP8 where no step is zero or subnormal. A float32's own bits then have the code and the fraction. */
enum Numbers { INTEGERS, FLOATS, NORMAL_E4M3 };
enum { E4M3_MANTISSA = 3, E4M3_SPARE = 23 - E4M3_MANTISSA, E4M3_BIAS = 7 };

/* Some columns of a row. The values of a pair of vectors lie in one cell, whose number is the pair's `>> shift`. */
typedef struct {
    int64_t row, first, count;
    int pairs, shift, is_wide;
    const uint8_t *values; /* in whole pairs */
    const float *scales, *zeros;
    const uint8_t *dithers;
    Floats (*restrict steps)[2];
} Stretch;

#define EACH_PAIR(s) for (int p = 0; p < (s)->pairs; p++)
#define BOTH _Pragma("GCC unroll 2") for (int h = 0; h < 2; h++)

INLINED Floats scale_of(const Stretch *s, int pair) { return each(s->scales[pair >> s->shift]); }
INLINED Floats zero_of(const Stretch *s, int pair) { return each(s->zeros ? s->zeros[pair >> s->shift] : -0.0f); }
INLINED Floats decoded(const Stretch *s, int pair, Floats steps) { return (steps - zero_of(s, pair)) * scale_of(s, pair); }

/* Returns the stretch's part of a matrix. One that ends within a pair is copied to `padded`, with zeros after it. */
INLINED const uint8_t *in_whole_pairs(const Grid *grid, const Stretch *s, const void *matrix, int64_t size, uint8_t *padded) {
    const uint8_t *values = (const uint8_t *)matrix + (s->row * grid->columns + s->first) * size;
    if (s->count % PAIR == 0) return values;
    memset(padded + (s->pairs - 1) * PAIR * size, 0, PAIR * size);
    return memcpy(padded, values, s->count * size);
}

INLINED void load_values(const Stretch *s, int pair, int is_wide, Floats values[2]) {
    load_pair(s->values + pair * PAIR * (is_wide ? 4 : 2), is_wide, values);
}

INLINED int next_pair(const Stretch *s, int pair) { return pair + 1 < s->pairs ? pair + 1 : pair; }

#endif
