/* The state of one job's walk. Its rows and columns are the stored ones, or the reverse if it is turned. */
#ifndef SHARDLOAD_WALK_H
#define SHARDLOAD_WALK_H

#include "strip.h"

enum { SCATTERED_BYTES = 2048, MOST_FACTORS = 16384, MARGIN = 192 };
enum { BAND = 8, BANDED_COLUMNS = 64 }; /* see shuffled.c */

#define ON_A_LINE _Alignas(64) /* so that no vector straddles two cache lines */

struct Walk {
    const Task *task;
    const uint8_t *staging;
    Rectangle area;
    enum Instructions instructions;
    int turned, shuffled;
    Strip strip;

    /* The block's scales and zero points: `factor_rows` rows of the grid from `first_factor_row` on. */
    int64_t cell_rows, cell_columns, groups, first_factor_row, factor_rows, factor_stride, factor_columns[2];
    int bounded; /* no value that they give can be infinite, and no factor is NaN */
    ON_A_LINE float scales[MOST_FACTORS], zeros[MOST_FACTORS], channel[CHUNK], scale_book[256];
    ON_A_LINE uint8_t unpacked_factors[MOST_FACTORS], turned_factors[4 * MOST_FACTORS];
    ON_A_LINE uint8_t tables[256][32];
    const uint8_t *keys; /* if the strip has keys, those of the first row and cell */
    int64_t key_row_bytes;

    /* The block's codes: the staged ones, or a turned copy. */
    Field codes;
    const uint8_t *code_bytes;
    int64_t code_base, row_order;
    ON_A_LINE uint8_t turned_codes[MARGIN + (BLOCK_ROWS + 16) * (CHUNK + MARGIN)];
    ON_A_LINE uint8_t spread_codes[STRIP_ROWS][CHUNK + MARGIN];

    ON_A_LINE uint8_t block[BLOCK_ROWS * (SCATTERED_BYTES + 64)];
};

static inline int has(const Walk *w, int role) { return w->task->fields[role].bits != 0; }

static inline int has_last_factor(const Walk *w) { return has(w, CHANNEL_SCALE) || w->task->factor != 1; }

static inline int32_t group_of(const Walk *w, int64_t index) {
    return (int32_t)load32(w->staging + (w->task->bases[GROUP_INDEX] + 4 * index));
}

/* factors.c. `begin_factors` returns how many rows a block of this width may have. */
int64_t begin_factors(Walk *w, int64_t width);
void gather_factors(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop);
/* It stands in for `gather_factors` if each scale is one byte, and returns 0 if it cannot. */
int gather_keys(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop);
void aim_at_factors(Walk *w, int64_t row, int64_t rows);

/* shuffled.c. The block's codes and factors are gathered, and it is whole bands wide and a multiple of 16 high. */
void decode_bands(Walk *w, int64_t row, int64_t rows, int64_t first, int64_t stop, uint8_t *out);

/* codes.c */
void gather_codes(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop);
void aim_at_codes(Walk *w, int64_t row, int64_t rows, int64_t first, int64_t stop);

#endif
