/* The way back, for exports and syncs: values to codes on a given grid. rounding.py defines the bits. */
#include "lanes.h"

INLINED Ints codes_of(const Grid *grid, int is_float, Floats steps) {
    if (!is_float) return (truncated(steps) + (int32_t)grid->offset) & ((1 << grid->bits) - 1);
    const Ints binade = binade_of(steps, (int32_t)grid->least_exponent);
    const Ints count = truncated(size_of(steps) * inverse_of_gap(gap_at(grid, 1, steps)));
    const Ints above = (binade - ((127 + (int32_t)grid->least_exponent) << 23)) >> (23 - (int32_t)grid->mantissa_bits);
    return (count + above) | (((Ints)steps >> 31) & (1 << (grid->bits - 1)));
}

/* These three are as in dithering.py. */
INLINED Floats as_bfloat16(Floats x) { return (Floats)(((Words)x + 0x7FFF + ((Words)x >> 16 & 1)) & 0xFFFF0000); }

INLINED Ints is_copy(Floats value, Floats exact) {
    const Floats half = shortened(exact, 10, -14);
    return (value == exact) | (value == as_bfloat16(exact)) | (value == half) | (value == as_bfloat16(half));
}

INLINED Words mixed(Words key) {
    key = (key ^ key >> 16) * 0x7FEB352Du;
    return (key ^ key >> 15) * 0x846CA68Bu;
}

/* A stretch of a row, with a scale and a zero point for each value. Short loops over it keep the processor busy. */
enum { VECTORS = STRETCH / LANES };
typedef struct {
    Floats values[VECTORS], steps[VECTORS];
    Floats scales[VECTORS + 1], zeros[VECTORS + 1], flags[VECTORS + 1]; /* a flag has all bits set, or none */
    int vectors;
} Stretch;

INLINED void fill(Floats *array, int64_t from, int64_t stop, Floats value) {
    for (int64_t i = from; i < stop; i += LANES) memcpy((float *)array + i, &value, sizeof value);
}

/* Returns whether any of its values is dithered. */
INLINED int load_stretch(const Grid *grid, int64_t row, int64_t first, int64_t count, Stretch *s) {
    const int64_t across = (grid->columns - 1) / grid->cell_columns + 1, at = row / grid->cell_rows * across;
    int dithers = 0;
    s->vectors = load_run(grid, row * grid->columns + first, count, s->values);
    for (int64_t i = 0, cell = first / grid->cell_columns, stop; i < count; i = stop, cell++) {
        stop = min64(count, (cell + 1) * grid->cell_columns - first);
        fill(s->scales, i, stop, each(grid->scales[at + cell]));
        fill(s->zeros, i, stop, each(grid->zeros ? grid->zeros[at + cell] : -0.0f));
        if (!grid->dithers) continue;
        dithers |= grid->dithers[row * across + cell];
        fill(s->flags, i, stop, (Floats)((Ints){0} - grid->dithers[row * across + cell]));
    }
    if (count % LANES) fill(s->scales, count, count + 1, each(1)), fill(s->zeros, count, count + 1, each(0));
    return dithers;
}

INLINED Floats decoded(const Stretch *s, int i, Floats steps) { return (steps - s->zeros[i]) * s->scales[i]; }

INLINED void dither(const Grid *grid, int is_float, uint32_t first_key, Stretch *s) {
    Floats places[VECTORS], thresholds[VECTORS];
    Words keys = (Words){0, 1, 2, 3, 4, 5, 6, 7} + first_key;
    for (int i = 0; i < s->vectors; i++, keys += LANES)
        thresholds[i] = __builtin_convertvector((Ints)(mixed(keys) >> 8), Floats) * 0x1p-24f;
    EITHER_WAY(FROM_BFLOAT16, grid->from_bfloat16, for (int i = 0; i < s->vectors; i++) {
        const Floats point = decoded(s, i, s->steps[i]);
        places[i] = (s->values[i] - (FROM_BFLOAT16 ? as_bfloat16(point) : point)) / s->scales[i];
    })
    for (int i = 0; i < s->vectors; i++) {
        const Floats place = within_range(grid, s->steps[i] + places[i]), gap = gap_at(grid, is_float, place);
        const Floats count = size_of(place) * inverse_of_gap(gap), below = __builtin_convertvector(truncated(count), Floats);
        places[i] = with_sign((below + (Floats)((count - below > thresholds[i]) & (Ints)each(1))) * gap, place) + 0.0f;
    }
    const int outresolves_bfloat16 = !is_float && grid->most - grid->least > 128;
    for (int i = 0; outresolves_bfloat16 && i < s->vectors; i++) {
        const Floats exact = within_range(grid, s->values[i] / s->scales[i] + s->zeros[i]);
        const Floats second = within_range(grid, s->steps[i] + choose(exact < s->steps[i], each(-1), each(1)));
        places[i] = choose(is_copy(s->values[i], decoded(s, i, second)), second, places[i]);
    }
    for (int i = 0; i < s->vectors; i++) {
        const Ints moves = ((Ints)places[i] != (Ints)s->steps[i]) & (Ints)s->flags[i];
        if (any(moves)) s->steps[i] = choose(moves & ~is_copy(s->values[i], decoded(s, i, s->steps[i])), places[i], s->steps[i]);
    }
}

INLINED void add_sums(const Grid *grid, int64_t first, int64_t count, const Stretch *s, Floats sums[SUMS]) {
    for (int i = 0; i < s->vectors; i++) {
        const Floats error = s->values[i] - decoded(s, i, s->steps[i]);
        sums[0] += error * error, sums[1] += s->values[i] * s->values[i];
    }
    if (!grid->release) return;
    Floats release[VECTORS];
    load_run(&(Grid){.values = (const uint8_t *)grid->release, .value_bytes = 4}, first, count, release);
    for (int i = 0; i < s->vectors; i++) {
        const Ints counts = ~is_copy(s->values[i], release[i]) & (s->values[i] != 0);
        const Floats change = (Floats)((Ints)(s->values[i] - release[i]) & counts);
        sums[2] += (decoded(s, i, s->steps[i]) - release[i]) * change, sums[3] += change * change;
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
    Stretch stretch = {.vectors = 0}, *s = &stretch;
    Ints codes[VECTORS];
    for (int64_t row = 0; row < grid->rows; row++) {
        const uint32_t row_key = mixed((Words){0} + (uint32_t)(grid->first_key + row))[0];
        Floats lanes[SUMS] = {{0}};
        for (int64_t first = 0; first < grid->columns; first += STRETCH) {
            const int64_t count = min64(STRETCH, grid->columns - first);
            const int dithers = load_stretch(grid, row, first, count, s);
            for (int i = 0; i < s->vectors; i++)
                s->steps[i] = nearest_steps(grid, is_float, within_range(grid, s->values[i] / s->scales[i] + s->zeros[i]));
            if (dithers) dither(grid, is_float, row_key + (uint32_t)(grid->left + first), s);
            for (int i = 0; i < s->vectors; i++) codes[i] = codes_of(grid, is_float, s->steps[i]);
            add_sums(grid, row * grid->columns + first, count, s, lanes);
            store_stretch(grid, row, first, count, (const int32_t *)codes);
        }
        for (int sum = 0; sum < SUMS; sum++)
            for (int k = 0; k < LANES; k++) sums[sum] += lanes[sum][k];
    }
}

void VARIANT(encode_rows)(const Grid *grid, double sums[SUMS]) {
#if defined(HAS_AVX2_KERNEL) && defined(IS_AVX2_VARIANT)
    if (__builtin_cpu_supports("avx512f") && encode_avx512(grid, sums)) return;
    if (__builtin_cpu_supports("fma") && encode_avx2(grid, sums)) return;
#endif
    EITHER_WAY(FLOAT, grid->mantissa_bits, round_rows(grid, FLOAT, sums))
}
