/* Trying several grids on each cell, and picking the best. trials.py defines the costs and the choice. */
#include <math.h>

#include "lanes.h"

enum { RUN = 64, BIAS_WEIGHT = 8 }; /* the costs of a run fit in 32 bits */
#define MOST_ERROR 4096.0f
#define SLACK 0x1.4p-8f

/* Where each sum lies among a cell's costs. The errors come first. */
static inline int64_t misses_at(const Trials *trials) { return trials->count; }
static inline int64_t bias_at(const Trials *trials, int64_t trial) { return trials->count + 1 + trial; }
static inline int64_t size_at(const Trials *trials) { return 2 * trials->count + 1; }
static inline int searches(const Trials *trials) { return trials->plain < trials->count; }

INLINED void add_costs(const Grid *grid, const Trials *trials, int64_t at, int64_t cells, const Floats *run, int vectors,
                       int is_float, int searching, int64_t *costs) {
    const float unit = trials->units[at];
    Floats coarse[RUN / LANES];
    Ints sizes = {0};
    for (int i = 0; searching && i < vectors; i++) {
        coarse[i] = clamped(run[i] * unit * 0x1p-4f, each(-MOST_ERROR), each(MOST_ERROR));
        sizes += truncated(coarse[i] * coarse[i]);
    }
    if (searching) costs[size_at(trials)] += total(sizes);
    for (int64_t trial = 0; trial < trials->count; trial++, at += cells) {
        const Floats scale = each(grid->scales[at]), zero = each(grid->zeros ? grid->zeros[at] : -0.0f);
        const int is_reference = trial == 0 && trials->has_reference;
        Ints errors = {0}, biases = {0}, misses = {0};
        EITHER_WAY(REFERENCE, is_reference, for (int i = 0; i < vectors; i++) {
            const Floats result = (nearest_steps(grid, is_float, within_range(grid, run[i] / scale + zero)) - zero) * scale;
            const Floats exact = choose(run[i] != 0, run[i] - result, each(0));
            const Floats error = clamped(exact * unit, each(-MOST_ERROR), each(MOST_ERROR));
            errors += truncated(error * error);
            if (searching) biases += truncated(error * coarse[i]);
            if (REFERENCE) misses -= size_of(exact) > size_of(result) * SLACK;
        })
        costs[trial] += total(errors);
        if (searching) costs[bias_at(trials, trial)] += total(biases);
        if (is_reference) costs[misses_at(trials)] += total(misses);
    }
}

static uint8_t best_of(const Trials *trials, const int64_t *costs) {
    if (trials->has_reference && !costs[misses_at(trials)]) return 0;
    int64_t best = 0;
    for (int64_t trial = 1; trial < trials->plain; trial++)
        if (costs[trial] < costs[best]) best = trial;
    if (!searches(trials)) return (uint8_t)best;
    const int64_t plain = best, size = costs[size_at(trials)] > 1 ? costs[size_at(trials)] : 1;
    double least = INFINITY;
    for (int64_t trial = plain; trial < trials->count; trial++) {
        if (trial != plain && (trial < trials->plain || costs[trial] > costs[plain])) continue;
        const double bias = (double)costs[bias_at(trials, trial)];
        const double score = (double)costs[trial] + bias * bias / (double)size * BIAS_WEIGHT;
        if (score < least) least = score, best = trial;
    }
    return (uint8_t)best;
}

INLINED void try_cells(const Grid *shared, const Trials *trials, int is_float, int searching) {
    const Grid own = *shared, *grid = &own; /* so that no store can change it */
    const int64_t down = (grid->rows - 1) / grid->cell_rows + 1, across = (grid->columns - 1) / grid->cell_columns + 1;
    const int64_t width = searching ? size_at(trials) + 1 : misses_at(trials) + 1;
    int64_t costs[2 * MOST_TRIALS + 2];
    Floats run[RUN / LANES];
    for (int64_t top = 0, at = 0; top < grid->rows; top += grid->cell_rows)
        for (int64_t left = 0; left < grid->columns; left += grid->cell_columns, at++) {
            if (trials->settled && trials->settled[at]) continue;
            const int64_t bottom = min64(grid->rows, top + grid->cell_rows), right = min64(grid->columns, left + grid->cell_columns);
            memset(costs, 0, width * sizeof *costs);
            for (int64_t row = top; row < bottom; row++)
                for (int64_t first = left; first < right; first += RUN) {
                    const int vectors = load_run(grid, row * grid->columns + first, min64(RUN, right - first), run);
                    add_costs(grid, trials, at, down * across, run, vectors, is_float, searching, costs);
                }
            if (trials->costs) memcpy(trials->costs + at * width, costs, width * sizeof *costs);
            else trials->winners[at] = best_of(trials, costs);
        }
}

VECTORISED void try_grids(const Grid *grid, const Trials *trials) {
    EITHER_WAY(FLOAT, grid->mantissa_bits, EITHER_WAY(SEARCHING, searches(trials), try_cells(grid, trials, FLOAT, SEARCHING)))
}
