/* The quantizer's shared types. native_rounding.py fills them. */
#ifndef SHARDLOAD_QUANTIZER_H
#define SHARDLOAD_QUANTIZER_H

#include "kernel.h"

/* A matrix of values, the grid to round them on, and where their codes go. */
typedef struct {
    const uint8_t *values;
    const float *scales, *zeros; /* one for each cell; `zeros` may be NULL */
    int64_t instructions, value_bytes, rows, columns, cell_rows, cell_columns, bits;
    double least, most;
    int64_t offset, mantissa_bits, least_exponent;
    /* Only encode.c reads the rest. */
    uint8_t *out; /* NULL if no codes are wanted */
    int64_t out_row_bytes, packs;
    const float *release;   /* NULL, or the values that the tuning began from */
    const uint8_t *dithers; /* NULL, or a flag for each row of each cell */
    int64_t first_key, left, from_bfloat16;
} Grid;

static inline int64_t cells_down(const Grid *grid) { return (grid->rows - 1) / grid->cell_rows + 1; }
static inline int64_t cells_across(const Grid *grid) { return (grid->columns - 1) / grid->cell_columns + 1; }

/* lanes_avx2.c compiles each of these functions a second time. */
#define BOTH_VARIANTS(type, name, parameters) type name parameters, name##_avx2 parameters

/* encode.c. It adds each row's two sums of dithering.py to `survey`, and the `ErrorSums` of rounding.py to `sums`.
   Either may be NULL. lanes_avx512.c compiles it a third time. */
enum { SUMS = 4, DISTANCE_UNITS = 4096 };
BOTH_VARIANTS(void, round_rows, (const Grid *grid, int64_t *survey, double *sums));
void round_rows_avx512(const Grid *grid, int64_t *survey, double *sums);

/* measure.c. `lows` and `highs` must begin as zeros. `exponents` has a word of floats' exponent bits. */
BOTH_VARIANTS(void, find_extremes, (const Grid *grid, uint32_t *lows, uint32_t *highs));
BOTH_VARIANTS(int, is_finite, (const uint8_t *floats, int64_t bytes, uint32_t exponents));

/* trials.c. The grid has `count` scales and zero points for each cell. Those of two trials lie `stride` apart. */
enum { MOST_TRIALS = 64 };
typedef struct {
    const float *units;
    const uint8_t *settled; /* NULL, or a flag for each cell that needs no trial */
    int64_t *costs;         /* if it is NULL, each cell's best trial is written to `winners` */
    uint8_t *winners;
    int64_t stride, count, plain, has_reference, is_bounded, most_error, bias_weight;
} Trials;
BOTH_VARIANTS(void, try_grids, (const Grid *grid, const Trials *trials));

/* How one kind of weight gets its scales; see `Rule` in native_rounding.py. */
typedef struct {
    int64_t scale_kind, has_zeros, is_asymmetric, least_zero, powers_of_two, is_microscaled, adds_zero;
    int64_t rounds_reference_up, tries_doubled, magnitude_units, most_error, band;
    double luck;
} Rule;

/* A tile that has all values of its cells and its bands. Its grid has no scales yet. */
typedef struct {
    Grid grid;
    Rule rule;
    const uint8_t *reference; /* NULL, or a plane of scales and then any plane of zero points */
    int64_t reference_kind, reference_plane_bytes, reference_row_bytes;
    uint8_t *scales; /* as they are stored */
    float *zeros;
} Tile;

/* quantizer_fitting.c. `sums` may be NULL. */
enum Fit { FITTED, UNUSUAL, OUT_OF_MEMORY };
BOTH_VARIANTS(enum Fit, fit_tile, (const Tile *tile, double *sums));

#endif
