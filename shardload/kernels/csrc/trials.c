/* Trying several grids on each cell, and picking the best. trials.py defines the costs and the choice. */
#include <math.h>

#include "lanes.h"

enum { RUN = 128, SEVERAL = 4 }; /* the costs of a run fit in 32 bits */
#define SLACK 0x1.4p-8f

/* Where each sum lies among a cell's costs. The errors come first. */
static inline int64_t misses_at(const Trials *trials) { return trials->count; }
static inline int64_t bias_at(const Trials *trials, int64_t trial) { return trials->count + 1 + trial; }
static inline int64_t size_at(const Trials *trials) { return 2 * trials->count + 1; }
static inline int searches(const Trials *trials) { return trials->plain < trials->count; }

typedef struct {
    int is_float, searching;
    int is_tame; /* zero is on every grid, and no value is above the most error, so no error is either */
} Mode;

typedef struct {
    Words errors;
    Ints biases, misses;
} Sums;

/* Loads up to RUN values from the element `first` on. Zeros follow them, up to a multiple of SEVERAL vectors. */
INLINED int load_run(const Grid *grid, int64_t first, int64_t count, Floats *run) {
    const int64_t size = grid->value_bytes, vectors = (count + SEVERAL * LANES - 1) / (SEVERAL * LANES) * SEVERAL;
    const uint8_t *values = grid->values + first * size;
    uint8_t padded[4 * RUN];
    if (count < vectors * LANES) values = memcpy(memset(padded, 0, sizeof padded), values, count * size);
    if (size == 4) memcpy(run, values, vectors * sizeof *run);
    else for (int i = 0; i < vectors; i += 2) load_pair(values + 2 * LANES * i, 0, run + i);
    return (int)vectors;
}

/* Each lane adds up the costs on its own scale and zero point. With `shares_values`, all lanes take the same values.
   Several vectors go through each stage together, since one stage must wait for the last. */
#define EACH_OF_SEVERAL _Pragma("GCC unroll 4") for (int k = 0; k < SEVERAL; k++)
INLINED Sums sums_of(const Grid *grid, Mode mode, int counts_misses, int shares_values, const Floats *run,
                     const Floats *coarse, int vectors, Floats scale, Floats zero, Floats unit, Floats most) {
    const Floats inverse = 1.0f / scale;
    Sums sums = {{0}, {0}, {0}};
    for (int i = 0; i < (shares_values ? vectors * LANES : vectors); i += SEVERAL) {
        Floats values[SEVERAL], results[SEVERAL], errors[SEVERAL];
        EACH_OF_SEVERAL values[k] = shares_values ? each(((const float *)run)[i + k]) : run[i + k];
        EACH_OF_SEVERAL results[k] = mode.is_tame ? values[k] * inverse : values[k] * inverse + zero;
        EACH_OF_SEVERAL results[k] = within_range(grid, results[k]);
        EACH_OF_SEVERAL results[k] = nearest_steps(grid, mode.is_float, results[k]);
        EACH_OF_SEVERAL results[k] = (mode.is_tame ? results[k] : results[k] - zero) * scale;
        EACH_OF_SEVERAL errors[k] = values[k] - results[k];
        if (!mode.is_tame) EACH_OF_SEVERAL errors[k] = (Floats)((Ints)errors[k] & (values[k] != 0));
        if (counts_misses) EACH_OF_SEVERAL sums.misses -= (size_of(errors[k]) > size_of(results[k]) * SLACK) & (values[k] != 0);
        EACH_OF_SEVERAL errors[k] = mode.is_tame ? errors[k] * unit : clamped(errors[k] * unit, -most, most);
        if (mode.searching)
            EACH_OF_SEVERAL results[k] = errors[k] * (shares_values ? each(((const float *)coarse)[i + k]) : coarse[i + k]);
        EACH_OF_SEVERAL errors[k] *= errors[k];
        if (mode.searching) EACH_OF_SEVERAL sums.biases += truncated(results[k]);
        EACH_OF_SEVERAL sums.errors += (Words)truncated(errors[k]);
    }
    return sums;
}

/* Eight trials of one cell, from `first` on. The last trial fills any lanes that are left. */
INLINED Floats eight_trials(const float *terms, const Trials *trials, int64_t first) {
    Floats found = each(-0.0f);
    for (int k = 0; terms && k < LANES; k++) found[k] = terms[min64(first + k, trials->count - 1) * trials->stride];
    return found;
}

/* A vector has eight values for a plain trial. For the searched ones it has one value, for eight trials. */
INLINED void add_costs(const Grid *grid, const Trials *trials, Mode mode, int64_t at, const Floats *run, int vectors,
                       int64_t *costs) {
    const int64_t stride = trials->stride;
    const Floats unit = each(trials->units[at]), most = each((float)trials->most_error);
    const float *scales = grid->scales + at, *zeros = grid->zeros ? grid->zeros + at : NULL;
    Floats coarse[RUN / LANES];
    Ints sizes = {0};
    for (int i = 0; mode.searching && i < vectors; i++) {
        coarse[i] = clamped(run[i] * unit * 0x1p-4f, -most / 2, most / 2);
        sizes += truncated(coarse[i] * coarse[i]);
    }
    for (int64_t trial = 0; trial < trials->plain; trial++) {
        if (trial == 1 && !mode.searching && scales[stride] == scales[0] && (!zeros || zeros[stride] == zeros[0])) {
            costs[1] = costs[0];
            continue;
        }
        const Floats scale = each(scales[trial * stride]), zero = each(zeros ? zeros[trial * stride] : -0.0f);
        EITHER_WAY(REFERENCE, trial == 0 && trials->has_reference,
            const Sums sums = sums_of(grid, mode, REFERENCE, 0, run, coarse, vectors, scale, zero, unit, most);
            costs[trial] += (uint32_t)total((Ints)sums.errors);
            if (mode.searching) costs[bias_at(trials, trial)] += total(sums.biases);
            if (REFERENCE) costs[misses_at(trials)] += total(sums.misses))
    }
    if (!mode.searching) return;
    costs[size_at(trials)] += total(sizes);
    for (int64_t first = trials->plain; first < trials->count; first += LANES) {
        const Floats scale = eight_trials(scales, trials, first), zero = eight_trials(zeros, trials, first);
        const Sums sums = sums_of(grid, mode, 0, 1, run, coarse, vectors, scale, zero, unit, most);
        for (int k = 0; k < min64(LANES, trials->count - first); k++)
            costs[first + k] += sums.errors[k], costs[bias_at(trials, first + k)] += sums.biases[k];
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
        if ((double)costs[trial] >= least) continue;
        const double bias = (double)costs[bias_at(trials, trial)];
        const double score = (double)costs[trial] + bias * bias / (double)size * (double)trials->bias_weight;
        if (score < least) least = score, best = trial;
    }
    return (uint8_t)best;
}

INLINED void try_cells(const Grid *shared, const Trials *shared_trials, Mode mode) {
    const Grid own = *shared, *grid = &own; /* so that no store can change these */
    const Trials own_trials = *shared_trials, *trials = &own_trials;
    const int64_t width = mode.searching ? size_at(trials) + 1 : misses_at(trials) + 1;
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
                    add_costs(grid, trials, mode, at, run, vectors, costs);
                }
            if (trials->costs) memcpy(trials->costs + at * width, costs, width * sizeof *costs);
            else trials->winners[at] = best_of(trials, costs);
        }
}

void VARIANT(try_grids)(const Grid *grid, const Trials *trials) {
    EITHER_WAY(FLOAT, grid->mantissa_bits, EITHER_WAY(SEARCHING, searches(trials),
        EITHER_WAY(TAME, !grid->zeros && trials->is_bounded, try_cells(grid, trials, (Mode){FLOAT, SEARCHING, TAME}))))
}
