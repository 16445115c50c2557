/* A chunk: the part of a tile that quantizer_fitting.c works on at once, and choosing a grid for each of its cells. */
#include "quantizer_scales.h"

enum { CHUNK_VALUES = 1 << 16, MOST_CANDIDATES = 3 };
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
        const Floats low = load_floats(c->low + i), high = load_floats(c->high + i);
        const Floats steps = overshoot(grid, load_floats(c->scales + i), zeros_at(c, i), low, high);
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
    const int has_like_groups = c->grid.cell_rows == 1 && c->grid.columns % width == 0 && width % PAIR == 0;
    if (!c->rule->tries_doubled || !has_like_groups || width > CHUNK_VALUES) return;
    EACH_VECTOR_OF_CELLS(c) {
        const Floats reference = load_floats(c->scales + i), covering = load_floats(c->scales + 2 * c->stride + i);
        const Floats units = load_floats(c->units + i), steps[2] = {reference * units, covering * units};
        const Floats inverses[2] = {1.0f / reference, 1.0f / covering}, zeros = zeros_at(c, i);
        const Floats weights[2] = {steps[0] * steps[0] * (1 + 0x1p-8f), steps[1] * steps[1] * (1 - 0x1p-8f)};
        const Floats margins = ((weights[0] + weights[1]) * 0x1p-12f + 1) * (float)width;
        const Ints has_two_grids = reference == load_floats(c->scales + c->stride + i); /* the doubled one is no third */
        const Ints is_open = are_cells(c, i) & ~(Ints)load_floats(c->is_settled + i) & has_two_grids;
        EITHER_WAY(WIDE, c->grid.value_bytes == 4, EITHER_WAY(ZEROS, c->rule->has_zeros, EACH_LANE {
            if (!is_open[k]) continue;
            const uint8_t *values = c->grid.values + (i + k) * width * (WIDE ? 4 : 2);
            const float own_inverses[2] = {inverses[0][k], inverses[1][k]}, own_weights[2] = {weights[0][k], weights[1][k]};
            const float lead = estimate_lead(&c->grid, WIDE, ZEROS, values, width, own_inverses, zeros[k], own_weights);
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
    const Trials trials = {.units = c->units, .settled = settled, .winners = c->winners, .stride = c->stride,
                           .count = c->candidates, .plain = c->candidates, .has_reference = 1,
                           .is_bounded = is_bounded, .most_error = rule->most_error};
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
