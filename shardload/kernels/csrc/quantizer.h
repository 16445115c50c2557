/* The quantizer's shared types. */
#ifndef SHARDLOAD_QUANTIZER_H
#define SHARDLOAD_QUANTIZER_H

#include "kernel.h"

/* A matrix of values, the grid to round them on, and where their codes go. native_rounding.py fills it. */
typedef struct {
    const uint8_t *values;
    const float *scales, *zeros; /* one for each cell; `zeros` may be NULL */
    int64_t use_avx2, value_bytes, rows, columns, cell_rows, cell_columns, bits;
    double least, most;
    int64_t offset, mantissa_bits, least_exponent;
    /* Only encode.c reads the rest. */
    uint8_t *out;
    int64_t out_row_bytes, packs;
    const float *release;   /* NULL, or the values that the tuning began from */
    const uint8_t *dithers; /* NULL, or a flag for each row of each cell */
    int64_t first_key, left, from_bfloat16;
} Grid;

/* lanes_avx2.c compiles each of these functions a second time. */
#define BOTH_VARIANTS(name, parameters) void name parameters, name##_avx2 parameters

/* encode.c adds the sums of `Rounded` in rounding.py to `sums`. */
enum { SUMS = 4 };
BOTH_VARIANTS(encode_rows, (const Grid *grid, double sums[SUMS]));
/* These two return 0 for a case that they leave to encode_rows. */
int encode_avx2(const Grid *grid, double sums[2]);
int encode_avx512(const Grid *grid, double sums[2]);

/* measure.c */
BOTH_VARIANTS(find_extremes, (const Grid *grid, uint32_t *lows, uint32_t *highs));
BOTH_VARIANTS(survey_grid, (const Grid *grid, int64_t *sums));

/* trials.c. The grid has `count` scales and zero points for each cell, one trial after another. */
enum { MOST_TRIALS = 64 };
typedef struct {
    const float *units;
    const uint8_t *settled; /* NULL, or a flag for each cell that needs no trial */
    int64_t *costs;         /* if it is NULL, each cell's best trial is written to `winners` */
    uint8_t *winners;
    int64_t count, plain, has_reference, is_bounded, most_error, bias_weight;
} Trials;
BOTH_VARIANTS(try_grids, (const Grid *grid, const Trials *trials));

#endif
