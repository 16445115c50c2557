/* The way back, for exports and syncs: values to codes on a given grid. rounding.py defines the bits. */
#include "lanes.h"

INLINED Ints codes_of(const Grid *grid, int is_float, Floats steps) {
    if (!is_float) return (truncated(steps) + (int32_t)grid->offset) & ((1 << grid->bits) - 1);
    const Ints binade = binade_of(steps, (int32_t)grid->least_exponent);
    const Ints count = truncated(size_of(steps) * inverse_of_gap(gap_at(grid, 1, steps)));
    const Ints above = (binade - ((127 + (int32_t)grid->least_exponent) << 23)) >> (23 - (int32_t)grid->mantissa_bits);
    return (count + above) | (((Ints)steps >> 31) & (1 << (grid->bits - 1)));
}

/* These four are as in dithering.py. */
INLINED Floats as_bfloat16(Floats x) { return (Floats)(((Words)x + 0x7FFF + ((Words)x >> 16 & 1)) & 0xFFFF0000); }

INLINED Ints is_copy(Floats value, Floats exact) {
    const Floats half = shortened(exact, 10, -14);
    return (value == exact) | (value == as_bfloat16(exact)) | (value == half) | (value == as_bfloat16(half));
}

INLINED Words mixed(Words key) {
    key = (key ^ key >> 16) * 0x7FEB352Du;
    return (key ^ key >> 15) * 0x846CA68Bu;
}

INLINED Floats dithered(const Grid *grid, int is_float, Floats value, Floats scale, Floats zero, Floats exact,
                        Floats steps, Words keys) {
    const Floats point = (steps - zero) * scale, start = grid->from_bfloat16 ? as_bfloat16(point) : point;
    const Floats place = within_range(grid, steps + (value - start) / scale), gap = gap_at(grid, is_float, place);
    const Floats count = size_of(place) * inverse_of_gap(gap), below = __builtin_convertvector(truncated(count), Floats);
    const Floats threshold = __builtin_convertvector((Ints)(mixed(keys) >> 8), Floats) * 0x1p-24f;
    const Floats size = (below + (Floats)((count - below > threshold) & (Ints)each(1))) * gap;
    Floats moved = with_sign(size, place) + 0.0f;
    if (!is_float && grid->most - grid->least > 128) {
        const Floats second = within_range(grid, steps + choose(exact < steps, each(-1), each(1)));
        moved = choose(is_copy(value, (second - zero) * scale), second, moved);
    }
    return choose(is_copy(value, point), steps, moved);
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

/* Rounds the values [first, first + count) of a row, which lie in one cell. */
INLINED void round_run(const Grid *grid, int64_t row, int64_t first, int64_t count, int64_t at, int is_float, int dithers,
                       uint32_t row_key, int32_t *codes, Floats sums[SUMS]) {
    const Floats scale = each(grid->scales[at]), zero = each(grid->zeros ? grid->zeros[at] : -0.0f);
    Words keys = (Words){0, 1, 2, 3, 4, 5, 6, 7} + (row_key + (uint32_t)(grid->left + first));
    Floats run[STRETCH / LANES], results[STRETCH / LANES], release[STRETCH / LANES];
    const int vectors = load_run(grid, row * grid->columns + first, count, run);
    for (int i = 0; i < vectors; i++, keys += LANES) {
        const Floats exact = within_range(grid, run[i] / scale + zero);
        Floats steps = nearest_steps(grid, is_float, exact);
        if (dithers) steps = dithered(grid, is_float, run[i], scale, zero, exact, steps, keys);
        const Ints code = codes_of(grid, is_float, steps);
        memcpy(codes + i * LANES, &code, sizeof code);
        results[i] = (steps - zero) * scale;
    }
    for (int k = (int)(count % LANES); k && k < LANES; k++) results[vectors - 1][k] = 0;
    for (int i = 0; i < vectors; i++) {
        const Floats error = run[i] - results[i];
        sums[0] += error * error, sums[1] += run[i] * run[i];
    }
    if (!grid->release) return;
    Grid released = {.values = (const uint8_t *)grid->release, .value_bytes = 4};
    load_run(&released, row * grid->columns + first, count, release);
    for (int i = 0; i < vectors; i++) {
        const Floats change = choose(is_copy(run[i], release[i]) | (run[i] == 0), each(0), run[i] - release[i]);
        sums[2] += (results[i] - release[i]) * change, sums[3] += change * change;
    }
}

/* Stores the codes of the columns from `first` on. A row's last stretch also clears the rest of its words. */
INLINED void store_stretch(const Grid *grid, int64_t row, int64_t first, int64_t count, const int32_t *wide) {
    const int64_t bits = grid->packs ? grid->bits : 8, used = (count * bits + 7) / 8;
    uint8_t codes[STRETCH + LANES], stream[STRETCH + 8], *out = grid->out + row * grid->out_row_bytes + first / 8 * bits;
    for (int64_t i = 0; i < count; i++) (bits < 8 ? codes : out)[i] = (uint8_t)wide[i];
    memset(codes + count, 0, LANES);
    if (bits == 4) for (int64_t i = 0; i < used; i++) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    else if (bits < 8) pack_stream(codes, count, (int)bits, stream), memcpy(out, stream, used);
    if (count < STRETCH) memset(out + used, 0, grid->out_row_bytes - first / 8 * bits - used);
}

INLINED void round_rows(const Grid *shared, int is_float, double sums[SUMS]) {
    const Grid own = *shared, *grid = &own; /* so that no store can change it */
    const int64_t across = (grid->columns - 1) / grid->cell_columns + 1;
    int32_t wide[STRETCH + LANES];
    for (int64_t row = 0; row < grid->rows; row++) {
        const int64_t at = row / grid->cell_rows * across;
        const uint32_t row_key = mixed((Words){0} + (uint32_t)(grid->first_key + row))[0];
        Floats lanes[SUMS] = {{0}};
        for (int64_t first = 0, cell = 0; first < grid->columns; first += STRETCH) {
            const int64_t count = min64(STRETCH, grid->columns - first);
            for (int64_t i = 0, run; i < count; i += run) {
                cell += first + i == (cell + 1) * grid->cell_columns;
                run = min64(count, (cell + 1) * grid->cell_columns - first) - i;
                EITHER_WAY(DITHERS, grid->dithers && grid->dithers[row * across + cell],
                    round_run(grid, row, first + i, run, at + cell, is_float, DITHERS, row_key, wide + i, lanes))
            }
            store_stretch(grid, row, first, count, wide);
        }
        for (int sum = 0; sum < SUMS; sum++)
            for (int k = 0; k < LANES; k++) sums[sum] += lanes[sum][k];
    }
}

VECTORISED void encode_rows(const Grid *grid, double sums[SUMS]) {
#ifdef HAS_AVX2_KERNEL
    if (__builtin_cpu_supports("avx512f") && encode_avx512(grid, sums)) return;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && encode_avx2(grid, sums)) return;
#endif
    EITHER_WAY(FLOAT, grid->mantissa_bits, round_rows(grid, FLOAT, sums))
}
