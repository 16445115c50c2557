/* What the quantizer measures before it picks a grid: each cell's range, and how near each row is to a grid. */
#include "lanes.h"

enum { AHEAD_BYTES = 4096, DISTANCE_UNITS = 4096 };

/* As integers, positive floats are in order, and so are negative ones without their sign. A NaN beats any number. */
#define WIDEN_EXTREMES(Signed, Unsigned, shift)                                         \
    {                                                                                   \
        const Signed *run = (const Signed *)grid->values + row * grid->columns + first; \
        Signed high = 0;                                                                \
        Unsigned low = 0;                                                               \
        for (int64_t i = 0; i < count; i++)                                             \
            high = run[i] > high ? run[i] : high, low = (Unsigned)run[i] > low ? (Unsigned)run[i] : low; \
        highest = (uint32_t)high << shift, lowest = (uint32_t)low << shift;             \
    }

void VARIANT(find_extremes)(const Grid *grid, uint32_t *lows, uint32_t *highs) {
    const int64_t across = (grid->columns - 1) / grid->cell_columns + 1;
    for (int64_t row = 0; row < grid->rows; row++)
        for (int64_t first = 0, at = row / grid->cell_rows * across; first < grid->columns; first += grid->cell_columns, at++) {
            const int64_t count = min64(grid->cell_columns, grid->columns - first);
            uint32_t highest, lowest;
            /* The hardware's own prefetching stops at each page. */
            const uint8_t *ahead = grid->values + (row * grid->columns + first) * grid->value_bytes + AHEAD_BYTES;
            for (int64_t i = 0; i < min64(count * grid->value_bytes, AHEAD_BYTES); i += 64) __builtin_prefetch(ahead + i);
            if (grid->value_bytes == 2) WIDEN_EXTREMES(int16_t, uint16_t, 16) else WIDEN_EXTREMES(int32_t, uint32_t, 0)
            if (highest > highs[at]) highs[at] = highest;
            if (lowest > 0x80000000 && lowest > lows[at]) lows[at] = lowest;
        }
}

/* dithering.py defines the two sums. */
INLINED void survey_rows(const Grid *shared, int is_float, int64_t *sums) {
    const Grid own = *shared, *grid = &own; /* so that no store can change it */
    const int64_t across = (grid->columns - 1) / grid->cell_columns + 1;
    Floats run[STRETCH / LANES];
    for (int64_t row = 0; row < grid->rows; row++, sums += 2) {
        Ints counts = {0}, distances = {0};
        for (int64_t first = 0, count, unsummed = 0, cell = 0; first < grid->columns; first += count) {
            cell += first == (cell + 1) * grid->cell_columns;
            count = min64(STRETCH, min64(grid->columns, (cell + 1) * grid->cell_columns) - first);
            const int64_t at = row / grid->cell_rows * across + cell;
            const Floats scale = each(grid->scales[at]), zero = each(grid->zeros ? grid->zeros[at] : -0.0f);
            const int vectors = load_run(grid, row * grid->columns + first, count, run);
            for (int i = 0; i < vectors; i++) {
                const Floats x = within_range(grid, run[i] / scale + zero), steps = nearest_steps(grid, is_float, x);
                const Ints counted = (run[i] != 0) & (steps != zero) & (steps > (float)grid->least) & (steps < (float)grid->most);
                const Floats distance = size_of(x - steps) * inverse_of_gap(gap_at(grid, is_float, x));
                counts -= counted, distances += truncated(distance * (float)DISTANCE_UNITS) & counted;
            }
            if ((unsummed += count) < 1 << 16 && first + count < grid->columns) continue;
            sums[0] += total(counts), sums[1] += total(distances);
            counts = distances = (Ints){0}, unsummed = 0;
        }
    }
}

void VARIANT(survey_grid)(const Grid *grid, int64_t *sums) {
    EITHER_WAY(FLOAT, grid->mantissa_bits, survey_rows(grid, FLOAT, sums))
}
