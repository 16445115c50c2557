/* A tile from its values to its scales and codes, in chunks that stay in the cache. fitting.py defines the rule.

   Most rows end on the reference's grid, so the pass that surveys a chunk also rounds it there, on a guess of whether it
   is tuned. A row is rounded again only if the rule then says otherwise. */
#include <stdlib.h>

#include "quantizer_scales.h"

enum { CHUNK_VALUES = 1 << 16, GUESS_VALUES = 512, MOST_CANDIDATES = 3 };
#define LARGEST_USUAL 0x1p40f /* below it, nothing overflows */

/* Some whole bands and cells. The grid is the one in `scales` and `zeros`. */
typedef struct {
    Grid grid;
    const Rule *rule;
    int64_t top, across, cells, stride, candidates;
    int has_reference;
    /* These have an entry for each cell. The first three have one for each candidate, `stride` apart. */
    float *stored, *scales, *zeros, *low, *high, *units;
    int32_t *is_settled; /* all bits are set, or none */
    uint8_t *settled, *winners;
    /* These have two entries for each row, one for each row, and one for each row of each cell. */
    int64_t *survey;
    uint8_t *tuned, *dithers;
} Chunk;

#define EACH_VECTOR_OF_CELLS(chunk) for (int64_t i = 0; i < (chunk)->cells; i += LANES)

INLINED Floats zeros_at(const Chunk *c, int64_t i) { return c->rule->has_zeros ? load_floats(c->zeros + i) : each(0); }

/* Returns which lanes of the vector at `i` are cells. */
INLINED Ints are_cells(const Chunk *c, int64_t i) {
    Ints lanes;
    EACH_LANE lanes[k] = k;
    return lanes < (int32_t)min64(c->cells - i, LANES);
}

INLINED Ints is_unusual(const Rule *rule, Floats scales) {
    return ~(size_of(scales) <= (rule->scale_kind == F16 ? LARGEST_FLOAT16 : LARGEST_USUAL));
}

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

/* Returns 0 if a value is unusual. */
static int find_ranges(Chunk *c) {
    memset(c->low, 0, c->stride * sizeof *c->low), memset(c->high, 0, c->stride * sizeof *c->high);
    VARIANT(find_extremes)(&c->grid, (uint32_t *)c->low, (uint32_t *)c->high);
    Ints usual = ~(Ints){0};
    EACH_VECTOR_OF_CELLS(c) usual &= (load_floats(c->low + i) >= -LARGEST_USUAL) & (load_floats(c->high + i) <= LARGEST_USUAL);
    return !any(~usual);
}

/* A cell with a tuned row keeps the reference's grid, unless its values have outgrown that. Returns whether all do. */
static int settle_tuned_cells(Chunk *c) {
    const Grid *grid = &c->grid;
    memset(c->is_settled, 0, c->stride * sizeof *c->is_settled);
    if (!c->rule->band || !memchr(c->tuned, 1, grid->rows)) return 0;
    for (int64_t top = 0, at = 0; top < grid->rows; top += grid->cell_rows, at += c->across)
        if (memchr(c->tuned + top, 1, min64(grid->cell_rows, grid->rows - top)))
            memset(c->is_settled + at, 0xFF, c->across * sizeof *c->is_settled);
    const Floats widest_gap = gap_at(grid, grid->mantissa_bits != 0, each((float)grid->most));
    Ints unsettled = {0};
    EACH_VECTOR_OF_CELLS(c) {
        const Floats steps = overshoot(grid, load_floats(c->scales + i), zeros_at(c, i), load_floats(c->low + i), load_floats(c->high + i));
        const Ints settled = (Ints)load_floats(c->is_settled + i) & (steps <= widest_gap);
        store_floats(c->is_settled + i, (Floats)settled);
        unsettled |= ~settled & are_cells(c, i);
    }
    return !any(unsettled);
}

/* The covering grid comes last. A cell whose candidates are all the same is settled. Returns 0 if a scale is unusual. */
static int list_candidates(Chunk *c) {
    const Rule *rule = c->rule;
    const int64_t last = (c->candidates - 1) * c->stride;
    Ints unusual = {0};
    EACH_VECTOR_OF_CELLS(c) {
        const Floats low = load_floats(c->low + i), covering = covering_scales(&c->grid, rule, low, load_floats(c->high + i));
        unusual |= is_unusual(rule, covering);
        store_floats(c->stored + last + i, covering);
        if (rule->has_zeros) store_floats(c->zeros + last + i, covering_zeros(&c->grid, rule, low, covering));
        if (!c->has_reference) continue;
        const Floats reference = load_floats(c->stored + i);
        const Ints is_same = (reference == covering) & (zeros_at(c, i) == zeros_at(c, last + i));
        store_floats(c->is_settled + i, (Floats)((Ints)load_floats(c->is_settled + i) | is_same));
        if (!rule->tries_doubled) continue;
        store_floats(c->stored + c->stride + i, doubled_scales(rule, reference, covering));
        if (rule->has_zeros) store_floats(c->zeros + c->stride + i, zeros_at(c, i));
    }
    return !any(unusual);
}

/* Returns the sum over a group of the covering grid's squared errors, less the reference's. Each counts in steps,
   times its weight. Leaving the covering grid's range out can only lower the result. */
INLINED float estimate_lead(const Grid *grid, int is_wide, int has_zeros, const uint8_t *values, int64_t count,
                            const float inverses[2], float zero, const float weights[2]) {
    Floats squares[2][2] = {{{0}}};
    for (int64_t i = 0; i < count; i += PAIR) {
        Floats pair[2];
        load_pair(values + i * (is_wide ? 4 : 2), is_wide, pair);
        _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++) {
            const int trial = k / 2, h = k % 2;
            const Floats exact = has_zeros && !trial ? pair[h] * inverses[trial] + zero : pair[h] * inverses[trial];
            const Floats error = exact - nearest_integer(trial ? exact : within_range(grid, exact));
            squares[trial][h] = multiply_add(error, error, squares[trial][h]);
        }
    }
    return total_of_floats((squares[1][0] + squares[1][1]) * weights[1] - (squares[0][0] + squares[0][1]) * weights[0]);
}

/* Settles the groups in which the reference wins by more than an estimate can be off. The errors must be bounded.
   The margins cover the rounding of the sums, that of each error, and the fraction that each cost drops. */
static void settle_clear_wins(const Chunk *shared) {
    const Chunk own = *shared, *c = &own; /* so that no store can change it */
    const int64_t width = min64(c->grid.cell_columns, c->grid.columns);
    if (!c->rule->tries_doubled || c->grid.cell_rows > 1 || c->grid.columns % width || width % PAIR || width > CHUNK_VALUES) return;
    EACH_VECTOR_OF_CELLS(c) {
        const Floats reference = load_floats(c->scales + i), covering = load_floats(c->scales + 2 * c->stride + i);
        const Floats units = load_floats(c->units + i), steps[2] = {reference * units, covering * units};
        const Floats inverses[2] = {1.0f / reference, 1.0f / covering}, zeros = zeros_at(c, i);
        const Floats weights[2] = {steps[0] * steps[0] * (1 + 0x1p-8f), steps[1] * steps[1] * (1 - 0x1p-8f)};
        const Floats margins = ((weights[0] + weights[1]) * 0x1p-12f + 1) * (float)width;
        const Ints is_open = are_cells(c, i) & ~(Ints)load_floats(c->is_settled + i) & (reference == load_floats(c->scales + c->stride + i));
        EITHER_WAY(WIDE, c->grid.value_bytes == 4, EITHER_WAY(ZEROS, c->rule->has_zeros, EACH_LANE {
            if (!is_open[k]) continue;
            const float lead = estimate_lead(&c->grid, WIDE, ZEROS, c->grid.values + (i + k) * width * (WIDE ? 4 : 2), width,
                                             (float[]){inverses[0][k], inverses[1][k]}, zeros[k], (float[]){weights[0][k], weights[1][k]});
            c->settled[i + k] = lead > margins[k];
        }))
    }
}

/* Finds each cell's winner among the candidates. */
static void find_winners(Chunk *c) {
    const Rule *rule = c->rule;
    const int is_bounded = rule->magnitude_units < rule->most_error;
    EACH_VECTOR_OF_CELLS(c) {
        const Floats low = load_floats(c->low + i), high = load_floats(c->high + i);
        const Floats units = 1.0f / larger(larger(high, -low), each(0x1p-100f)) * (float)rule->magnitude_units;
        store_floats(c->units + i, units);
        for (int64_t at = i; at < c->candidates * c->stride; at += c->stride) {
            Floats scales = usable(load_floats(c->stored + at));
            if (!is_bounded) { /* a grid that clips by more than an error can count must not win */
                const Floats clipped = overshoot(&c->grid, scales, zeros_at(c, at), low, high) * size_of(scales) * units;
                scales = choose(clipped > (float)rule->most_error, each(LEAST_FLOAT), scales);
            }
            store_floats(c->scales + at, scales);
        }
    }
    uint8_t *restrict settled = c->settled;
    const int32_t *is_settled = c->is_settled;
    for (int64_t i = 0, cells = c->cells; i < cells; i++) settled[i] = is_settled[i] & 1;
    if (is_bounded) settle_clear_wins(c);
    const Trials trials = {c->units, settled, NULL, c->winners, c->stride, c->candidates, c->candidates, 1, is_bounded, rule->most_error, 0};
    VARIANT(try_grids)(&c->grid, &trials);
}

/* Leaves each cell's grid in the place of the first candidate. Returns 0 if a scale is unusual. */
static int choose_grids(Chunk *c) {
    memset(c->winners, 0, c->cells);
    if (settle_tuned_cells(c)) return 1;
    if (!list_candidates(c)) return 0;
    if (c->has_reference) {
        find_winners(c);
        for (int64_t i = 0; i < c->cells; i++) {
            if (!c->winners[i]) continue;
            c->stored[i] = c->stored[c->winners[i] * c->stride + i];
            if (c->rule->has_zeros) c->zeros[i] = c->zeros[c->winners[i] * c->stride + i];
        }
    }
    EACH_VECTOR_OF_CELLS(c) store_floats(c->scales + i, usable(load_floats(c->stored + i)));
    return 1;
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
    c->survey = calloc(2 * rows * sizeof(int64_t) + (3 * grids + 4 * cells) * sizeof(float) + 2 * cells + rows * (1 + c->across), 1);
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
