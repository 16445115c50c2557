/* The state of one job's walk. Its rows and columns are the stored ones, or the reverse if it is turned. */
#ifndef SHARDLOAD_WALK_H
#define SHARDLOAD_WALK_H

#include "kernel.h"

enum { SCATTERED_COLUMNS = 512, MOST_FACTORS = 16384, MARGIN = 192 };

#define ON_A_LINE _Alignas(64) /* so that no vector straddles two cache lines */

struct Walk {
    const Task *task;
    const uint8_t *staging;
    Rectangle area;
    int use_avx2, turned, shuffled;
    Strip strip;

    /* The block's scales and zero points: `factor_rows` rows of the grid from `first_factor_row` on. */
    int64_t cell_rows, cell_columns, groups, first_factor_row, factor_rows, factor_stride, factor_columns[2];
    int bounded; /* no value that they give can be infinite, and no factor is NaN */
    ON_A_LINE float scales[MOST_FACTORS], zeros[MOST_FACTORS], channel[CHUNK], scale_book[256];

    /* The block's codes: the staged ones, or a turned copy. */
    Field codes;
    const uint8_t *code_bytes;
    int64_t code_base;
    ON_A_LINE uint8_t turned_codes[MARGIN + (BLOCK_ROWS + 16) * (CHUNK + MARGIN)];
    ON_A_LINE uint8_t spread_codes[STRIP_ROWS][CHUNK + MARGIN];

    ON_A_LINE uint8_t block[BLOCK_ROWS * (SCATTERED_COLUMNS * 4 + 64)];
};

static inline int has(const Walk *w, int role) { return w->task->fields[role].bits != 0; }

static inline int has_last_factor(const Walk *w) { return has(w, CHANNEL_SCALE) || w->task->factor != 1; }

static inline int32_t group_of(const Walk *w, int64_t index) {
    return (int32_t)load32(w->staging + (w->task->bases[GROUP_INDEX] + 4 * index));
}

/* factors.c. `begin_factors` returns how many rows a block of this width may have. */
int64_t begin_factors(Walk *w, int64_t width);
void gather_factors(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop);
void aim_at_factors(Walk *w, int64_t row, int64_t rows);

/* codes.c */
void gather_codes(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop);
void aim_at_codes(Walk *w, int64_t row, int64_t rows, int64_t first, int64_t stop);

#endif
