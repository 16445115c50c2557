/* The way back, for exports: values to the nearest codes on a given grid. rounding.py defines the bits. */
#include "kernel.h"

/* Every function that passes a vector is inlined, so their calling convention does not matter. */
#define INLINED static inline __attribute__((always_inline))

enum { COSTS = 3, STRETCH = 512, LANES = 8, AHEAD_BYTES = 4096, SIZE_MASK = 0x7FFFFFFF };
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINED Floats each(float value) { return (Floats){value, value, value, value, value, value, value, value}; }
INLINED Ints choose(Ints mask, Ints yes, Ints no) { return (mask & yes) | (~mask & no); }

INLINED Ints least_of(Ints first, Ints second) {
    Ints least;
    for (int k = 0; k < LANES; k++) least[k] = first[k] < second[k] ? first[k] : second[k];
    return least;
}

INLINED Floats load(const uint8_t *values, int size) {
    Floats floats;
    Ints wide;
    if (size == 4) return memcpy(&floats, values, sizeof floats), floats;
    for (int k = 0; k < LANES; k++) wide[k] = (int32_t)((uint32_t)((const uint16_t *)values)[k] << 16);
    return (Floats)wide;
}

/* Returns the nearest steps, and their codes. Sizes are compared on their bits. */
INLINED Floats nearest(const Grid *grid, int is_float, Floats x, Ints *codes) {
    const Ints sign = (Ints)x & ~SIZE_MASK, most = (Ints)each((float)grid->most);
    const Ints limit = is_float ? most : choose((Ints)x >> 31, (Ints)each(0.0f - (float)grid->least), most);
    const Ints size = least_of((Ints)x & SIZE_MASK, limit);
    if (!is_float) {
        /* Adding so large a number leaves no bits for a fraction. */
        const Floats sum = (Floats)(size | sign) + 0x1.8p23f;
        *codes = ((Ints)sum + (int32_t)grid->offset) & ((1 << grid->bits) - 1);
        return sum - 0x1.8p23f;
    }
    /* Adding a power of two whose last place is the step at this size makes the hardware round, and count the steps. */
    const int32_t first = 127 + (int32_t)grid->least_exponent, mantissa = (int32_t)grid->mantissa_bits;
    const Ints binade = -least_of(-(size >> 23), (Ints){0} - first), lever = (binade + (23 - mantissa)) << 23;
    const Floats sum = (Floats)size + (Floats)lever;
    *codes = ((Ints)sum - lever + ((binade - first) << mantissa)) | ((sign >> 31) & (1 << (grid->bits - 1)));
    return (Floats)((Ints)(sum - (Floats)lever) | sign);
}

/* It writes up to eight bytes past the codes. */
void pack_stream(const uint8_t *codes, int64_t count, int bits, uint8_t *stream) {
    for (int64_t i = 0; i < count; i += 8, stream += bits) {
        uint64_t eight = load64(codes + i);
        eight = (eight & 0x00FF00FF00FF00FF) | (eight >> 8 & 0x00FF00FF00FF00FF) << bits;
        eight = (eight & 0x0000FFFF0000FFFF) | (eight >> 16 & 0x0000FFFF0000FFFF) << 2 * bits;
        eight = (eight & 0xFFFFFFFF) | eight >> 32 << 4 * bits;
        memcpy(stream, &eight, 8);
    }
}

/* A grid's entries for eight columns, which may lie in different cells. */
INLINED Floats gathered(const Grid *grid, const float *row, int64_t column) {
    Floats found;
    for (int k = 0; k < LANES; k++) found[k] = row[min64(column + k, grid->columns - 1) / grid->cell_columns];
    return found;
}

/* Returns whole sizes of at most 2^24, so that a stretch's sum fits in a lane. A NaN gives the most. */
INLINED Ints capped(Floats x) {
    return __builtin_convertvector((Floats)least_of((Ints)x & SIZE_MASK, (Ints)each(0x1p24f)), Ints);
}

/* Rounds `count` values from `column` on. They lie in one cell, unless cells are `uneven` multiples of the lanes. */
INLINED void round_run(const Grid *grid, const uint8_t *values, int64_t at, int64_t column, int64_t count, int size,
                       int is_float, int measures, int uneven, int32_t *codes, Floats sums[2]) {
    Floats scale = each(grid->scales[at]), zero = each(grid->zeros ? grid->zeros[at] : -0.0f);
    Floats unit = each(measures ? grid->units[at] : 0);
    Ints totals[COSTS] = {{0}}, code;
    for (int64_t i = 0; i < count; i += LANES) {
        if (uneven) {
            scale = gathered(grid, grid->scales + at, column + i);
            if (grid->zeros) zero = gathered(grid, grid->zeros + at, column + i);
            if (measures) unit = gathered(grid, grid->units + at, column + i);
        }
        const Floats value = load(values + i * size, size);
        const Floats result = (nearest(grid, is_float, value / scale + zero, &code) - zero) * scale;
        if (!measures) {
            memcpy(codes + i, &code, sizeof code);
            sums[0] += (value - result) * (value - result), sums[1] += value * value;
            continue;
        }
        const Floats error = (Floats)((Ints)(value - result) & SIZE_MASK), scaled = error * unit;
        const Ints forgiven = error <= (Floats)((Ints)result & SIZE_MASK) * (float)grid->slack;
        const Floats coarse = value * unit * 0x1p-4f;
        const Ints against = ((Ints)(value - result) ^ (Ints)value) >> 31;
        const Ints costs[COSTS] = {(capped(scaled * scaled) + 1) & ~forgiven,
                                   ((capped(scaled * coarse) ^ against) - against) & ~forgiven,
                                   capped(coarse * coarse) & (value != 0)};
        for (int c = 0; c < COSTS; c++) {
            totals[c] += costs[c];
            for (int k = 0; uneven && k < min64(LANES, grid->columns - column - i); k++)
                grid->errors[COSTS * (at + (column + i + k) / grid->cell_columns) + c] += costs[c][k];
        }
    }
    for (int c = 0; measures && !uneven && c < COSTS; c++)
        for (int k = 0; k < LANES; k++) grid->errors[COSTS * at + c] += totals[c][k];
}

INLINED void round_rows(const Grid *shared, int size, int is_float, int measures, int uneven, double sums[2]) {
    const Grid own = *shared, *grid = &own; /* so that no store can change it */
    const int64_t across = (grid->columns - 1) / grid->cell_columns + 1, bits = grid->packs ? grid->bits : 8;
    int32_t wide[STRETCH];
    uint8_t codes[STRETCH], stream[STRETCH + 8], padded[4 * STRETCH];
    for (int64_t row = 0; row < grid->rows; row++) {
        const int64_t at = row / grid->cell_rows * across;
        Floats lanes[2] = {{0}, {0}};
        for (int64_t first = 0, cell = 0; first < grid->columns; first += STRETCH) {
            const int64_t count = min64(STRETCH, grid->columns - first), filled = (count + LANES - 1) / LANES * LANES;
            const uint8_t *values = grid->values + (row * grid->columns + first) * size;
            if (filled > count) values = memcpy(memset(padded, 0, filled * size), values, count * size);
            for (int64_t i = 0, run; i < count; i += run) {
                cell += !uneven && first + i == (cell + 1) * grid->cell_columns;
                run = uneven ? count : min64(count, (cell + 1) * grid->cell_columns - first) - i;
                round_run(grid, values + i * size, at + cell, first + i, run, size, is_float, measures, uneven,
                          wide + i, lanes);
            }
            if (measures) continue;
            uint8_t *out = grid->out + row * grid->out_row_bytes + first / 8 * bits;
            const int64_t used = (count * bits + 7) / 8;
            for (int64_t i = 0; i < count; i++) (bits < 8 ? codes : out)[i] = (uint8_t)wide[i];
            memset(codes + count, 0, filled - count);
            if (bits == 4) for (int64_t i = 0; i < used; i++) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
            else if (bits < 8) pack_stream(codes, count, (int)bits, stream), memcpy(out, stream, used);
            if (count < STRETCH) memset(out + used, 0, grid->out_row_bytes - first / 8 * bits - used);
        }
        for (int k = 0; k < LANES; k++) sums[0] += lanes[0][k], sums[1] += lanes[1][k];
    }
}

VECTORISED void encode_rows(const Grid *grid, double sums[2]) {
#ifdef HAS_AVX2_KERNEL
    if (__builtin_cpu_supports("avx512f") && encode_avx512(grid, sums)) return;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && encode_avx2(grid, sums)) return;
#endif
    if (grid->cell_columns % LANES) {
        round_rows(grid, (int)grid->value_bytes, grid->mantissa_bits > 0, grid->errors != NULL, 1, sums);
        return;
    }
    EITHER_WAY(WIDE, grid->value_bytes == 4, EITHER_WAY(FLOAT, grid->mantissa_bits, EITHER_WAY(MEASURES, grid->errors,
        round_rows(grid, WIDE ? 4 : 2, FLOAT, MEASURES, 0, sums))))
}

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

VECTORISED void find_extremes(const Grid *grid, uint32_t *lows, uint32_t *highs) {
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
