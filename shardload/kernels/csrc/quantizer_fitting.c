/* A tile from its values to its scales and codes, in chunks that stay in the cache. fitting.py defines the rule.

   Most rows end on the reference's grid, so the pass that surveys a chunk also rounds it there, on a guess of whether it
   is tuned. A row is rounded again only if the rule then says otherwise. */
#include <stdlib.h>

#include "quantizer_chunk.h"

enum { GUESS_VALUES = 512 };

/* Some rows of a grid. They begin with a cell, or lie within one row of cells. */
static Grid rows_of(const Grid *grid, int64_t top, int64_t count) {
    const int64_t across = cells_across(grid), first_cell = top / grid->cell_rows * across;
    Grid part = *grid;
    part.rows = min64(count, grid->rows - top), part.first_key += top;
    part.values += top * grid->columns * grid->value_bytes;
    if (part.out) part.out += top * grid->out_row_bytes;
    if (part.scales) part.scales += first_cell;
    if (part.zeros) part.zeros += first_cell;
    if (part.release) part.release += top * grid->columns;
    if (part.dithers) part.dithers += top * across;
    return part;
}

/* Makes the reference the first candidate. Returns 0 if it is unusual. */
static int load_reference(const Tile *tile, Chunk *c) {
    const int64_t size = tile->reference_kind == F32 ? 4 : 2, first_row = c->top / c->grid.cell_rows;
    const int64_t run = tile->reference_row_bytes == c->across * size ? c->cells : c->across;
    for (int64_t i = 0; i < c->cells; i += run) {
        const uint8_t *row = tile->reference + (first_row + i / c->across) * tile->reference_row_bytes;
        to_floats(tile->reference_kind, row, run, 0, c->stored + i);
        if (c->rule->has_zeros) to_floats(tile->reference_kind, row + tile->reference_plane_bytes, run, 0, c->zeros + i);
    }
    Ints unusual = {0};
    EACH_VECTOR_OF_CELLS(c) {
        Floats scales = load_floats(c->stored + i);
        if (c->rule->rounds_reference_up) scales = next_power_of_two(scales);
        const Ints is_storable = rounded_to(c->rule->scale_kind, scales) == scales;
        unusual |= are_cells(c, i) & (is_unusual(c->rule, scales) | ~is_storable | ~(size_of(zeros_at(c, i)) <= 256));
        store_floats(c->stored + i, scales), store_floats(c->scales + i, usable(scales));
    }
    return !any(unusual);
}

/* These three are as in tuning.py. */
static double closeness_of(const int64_t *survey) { return (double)survey[0] - (double)survey[1] * (4.0 / DISTANCE_UNITS); }

static int is_above_luck(const Rule *rule, const int64_t *survey) {
    const double counts = (double)survey[0], excess = closeness_of(survey) - counts * rule->luck;
    return excess * fabs(excess) > counts * (16.0 / 3);
}

static void find_tuned_rows(Chunk *c) {
    for (int64_t top = 0; top < c->grid.rows; top += c->rule->band) {
        const int64_t bottom = min64(c->grid.rows, top + c->rule->band);
        int64_t doubtful[2] = {0, 0};
        for (int64_t row = top; row < bottom; row++) {
            const int64_t *survey = c->survey + 2 * row;
            c->tuned[row] = is_above_luck(c->rule, survey) && closeness_of(survey) > (double)survey[0] * 0.5;
            if (!c->tuned[row]) doubtful[0] += survey[0], doubtful[1] += survey[1];
        }
        if (is_above_luck(c->rule, doubtful)) memset(c->tuned + top, 1, bottom - top);
    }
}

static int first_rows_look_tuned(Chunk *c) {
    Grid sample = rows_of(&c->grid, 0, (GUESS_VALUES - 1) / c->grid.columns + 1);
    int64_t sums[2] = {0, 0};
    sample.out = NULL;
    memset(c->survey, 0, 2 * sample.rows * sizeof *c->survey);
    VARIANT(round_rows)(&sample, c->survey, NULL);
    for (int64_t i = 0; i < 2 * sample.rows; i++) sums[i % 2] += c->survey[i];
    return is_above_luck(c->rule, sums);
}

/* Finds the tuned rows. With `writes`, it also writes codes on the reference's grid, and returns whether it dithered. */
static int survey_rows(Chunk *c, int writes) {
    Grid grid = c->grid;
    const int dithers = writes && first_rows_look_tuned(c);
    if (dithers) grid.dithers = memset(c->dithers, 1, grid.rows * c->across);
    if (!writes) grid.out = NULL;
    memset(c->survey, 0, 2 * grid.rows * sizeof *c->survey);
    VARIANT(round_rows)(&grid, c->survey, NULL);
    find_tuned_rows(c);
    return dithers;
}

/* Flags the cells of a row that are dithered. Returns whether all of its cells have the reference's grid. */
static int flag_row(Chunk *c, int64_t row) {
    const uint8_t *winners = c->winners + row / c->grid.cell_rows * c->across, is_tuned = c->tuned[row];
    uint8_t *dithers = c->dithers + row * c->across, others = 0;
    for (int64_t i = 0, across = c->across; i < across; i++) others |= winners[i], dithers[i] = is_tuned & !winners[i];
    return !others;
}

static enum Fit fit_chunk(const Tile *tile, Chunk *c, double *sums) {
    const int surveys = c->rule->band != 0, has_guessed = surveys && !sums;
    if (c->has_reference && !load_reference(tile, c)) return UNUSUAL;
    const int has_dithered = surveys && survey_rows(c, has_guessed);
    if (!find_ranges(c) || !choose_grids(c)) return UNUSUAL;
    if (!surveys) VARIANT(round_rows)(&c->grid, NULL, sums);
    for (int64_t row = 0; surveys && row < c->grid.rows; row++) {
        if (flag_row(c, row) && has_guessed && c->tuned[row] == has_dithered) continue;
        Grid one = rows_of(&c->grid, row, 1);
        if (c->tuned[row]) one.dithers = c->dithers + row * c->across;
        VARIANT(round_rows)(&one, NULL, sums);
    }
    const int64_t first_cell = c->top / c->grid.cell_rows * c->across;
    store_scales(c->rule->scale_kind, c->stored, c->cells, first_cell, tile->scales);
    if (c->rule->has_zeros) memcpy(tile->zeros + first_cell, c->zeros, c->cells * sizeof *c->zeros);
    return FITTED;
}

/* Returns the one allocation that has all of a chunk's arrays. */
static void *allocate_arrays(Chunk *c, int64_t rows) {
    const int64_t cells = c->stride, grids = MOST_CANDIDATES * cells;
    const int64_t words = 3 * grids + 4 * cells, flags = 2 * cells + rows * (1 + c->across);
    c->survey = calloc(2 * rows * sizeof(int64_t) + words * sizeof(float) + flags, 1);
    if (!c->survey) return NULL;
    c->stored = (float *)(c->survey + 2 * rows), c->scales = c->stored + grids, c->zeros = c->scales + grids;
    c->low = c->zeros + grids, c->high = c->low + cells, c->units = c->high + cells;
    c->is_settled = (int32_t *)(c->units + cells);
    c->settled = (uint8_t *)(c->is_settled + cells), c->winners = c->settled + cells;
    c->tuned = c->winners + cells, c->dithers = c->tuned + rows;
    return c->survey;
}

enum Fit VARIANT(fit_tile)(const Tile *tile, double *sums) {
    const Grid *grid = &tile->grid;
    const Rule *rule = &tile->rule;
    int64_t height = grid->cell_rows;
    while (height < grid->rows && (rule->band ? height % rule->band : height * grid->columns < CHUNK_VALUES)) height *= 2;
    const Grid first = rows_of(grid, 0, height);
    Chunk chunk = {.rule = rule, .across = cells_across(grid), .has_reference = tile->reference != NULL}, *c = &chunk;
    c->candidates = 1 + c->has_reference + rule->tries_doubled;
    c->stride = (cells_down(&first) * c->across + LANES - 1) / LANES * LANES;
    void *arrays = allocate_arrays(c, first.rows);
    enum Fit fit = arrays ? FITTED : OUT_OF_MEMORY;
    for (c->top = 0; fit == FITTED && c->top < grid->rows; c->top += height) {
        c->grid = rows_of(grid, c->top, height);
        c->grid.scales = c->scales, c->grid.zeros = rule->has_zeros || rule->adds_zero ? c->zeros : NULL;
        c->cells = cells_down(&c->grid) * c->across;
        fit = fit_chunk(tile, c, sums);
    }
    free(arrays);
    return fit;
}
