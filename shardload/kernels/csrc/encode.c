/* The way back, for exports and syncs: values to codes on a given grid. rounding.py defines the bits. */
#include "encode_dither.h"

INLINED void divide_values(const Stretch *s, int pair, int is_wide, Floats quotients[2]) {
    __builtin_prefetch(s->values + pair * PAIR * (is_wide ? 4 : 2) + PREFETCH_BYTES);
    load_values(s, pair, is_wide, quotients);
    BOTH quotients[h] /= scale_of(s, pair);
}

/* Finds the nearest steps. Returns 0, and adds nothing to `survey`, if some are not of these `numbers` after all. */
INLINED int find_nearest(const Grid *grid, enum Numbers numbers, int is_wide, int has_zeros, const Stretch *s,
                         int surveys, int64_t *survey) {
    const Floats least = each((float)grid->least), most = each((float)grid->most);
    Floats smallest = most, next[2], values[2];
    Ints counts = {0}, distances = {0};
    divide_values(s, 0, is_wide, next);
    EACH_PAIR(s) {
        const Floats quotients[2] = {next[0], next[1]}, zero = has_zeros ? zero_of(s, p) : each(0);
        divide_values(s, next_pair(s, p), is_wide, next);
        if (has_zeros) load_values(s, p, is_wide, values);
        BOTH {
            const Floats exact = clamped(has_zeros ? quotients[h] + zero : quotients[h], least, most);
            const Floats steps = numbers == NORMAL_E4M3 ? split(exact, E4M3_MANTISSA) : nearest_steps(grid, numbers, exact);
            s->steps[p][h] = steps;
            if (numbers == NORMAL_E4M3) smallest = smaller(smallest, size_of(steps));
            if (!surveys) continue;
            Ints counted, distance;
            if (numbers == NORMAL_E4M3) {
                counted = size_of(steps) < most;
                distance = (Ints)size_of(exact) - (Ints)size_of(steps);
                EACH_LANE distance[k] = distance[k] < 0 ? -distance[k] : distance[k];
                distance = (Ints)((Words)distance / ((1 << E4M3_SPARE) / DISTANCE_UNITS));
            } else {
                counted = (steps != zero) & (steps > least) & (steps < most);
                if (has_zeros) counted &= values[h] != 0;
                const Floats units = inverse_of_gap(gap_at(grid, numbers, exact)) * (float)DISTANCE_UNITS;
                distance = truncated(size_of(exact - steps) * units);
            }
            counts -= counted, distances += distance & counted;
        }
    }
    if (numbers == NORMAL_E4M3 && any(smallest <= 1.0f / (1 << (E4M3_BIAS - 1)))) return 0;
    if (surveys) survey[0] += total(counts), survey[1] += total(distances);
    return 1;
}

/* Returns the kind of numbers that the steps are. */
INLINED enum Numbers round_to_nearest(const Grid *grid, const Stretch *s, int64_t *survey) {
    EITHER_WAY(WIDE, s->is_wide, EITHER_WAY(SURVEYS, survey,
        if (!grid->mantissa_bits) {
            EITHER_WAY(ZEROS, s->zeros, find_nearest(grid, INTEGERS, WIDE, ZEROS, s, SURVEYS, survey))
            return INTEGERS;
        }
        if (grid->bits == 8 && !s->zeros && find_nearest(grid, NORMAL_E4M3, WIDE, 0, s, SURVEYS, survey))
            return NORMAL_E4M3;
        find_nearest(grid, FLOATS, WIDE, 1, s, SURVEYS, survey)))
    return FLOATS;
}

INLINED void add_sums(const Grid *grid, const Stretch *s, double *sums) {
    const int last = s->pairs - 1;
    for (int i = s->count - last * PAIR; i < PAIR; i++) s->steps[last][i % 2][i / 2] = zero_of(s, last)[0]; /* padding */
    Floats errors[2] = {{0}}, sizes[2] = {{0}}, kept = {0}, changes = {0};
    Floats values[2];
    EITHER_WAY(WIDE, s->is_wide, EITHER_WAY(ZEROS, s->zeros, EACH_PAIR(s) {
        load_values(s, p, WIDE, values);
        BOTH {
            const Floats error = values[h] - (ZEROS ? decoded(s, p, s->steps[p][h]) : s->steps[p][h] * scale_of(s, p));
            errors[h] = multiply_add(error, error, errors[h]), sizes[h] = multiply_add(values[h], values[h], sizes[h]);
        }
    }))
    sums[0] += total_of_floats(errors[0] + errors[1]), sums[1] += total_of_floats(sizes[0] + sizes[1]);
    if (!grid->release) return;
    uint8_t padded[4 * STRETCH];
    const uint8_t *releases = in_whole_pairs(grid, s, grid->release, 4, padded);
    EACH_PAIR(s) {
        Floats release[2];
        load_pair(releases + 4 * p * PAIR, 1, release);
        load_values(s, p, s->is_wide, values);
        BOTH {
            const Floats value = values[h], change = only(~is_copy(value, release[h]) & (value != 0), value - release[h]);
            kept += (decoded(s, p, s->steps[p][h]) - release[h]) * change, changes += change * change;
        }
    }
    sums[2] += total_of_floats(kept), sums[3] += total_of_floats(changes);
}

/* Returns a pair's codes. Each lane has an even one at its bottom, and the next `pitch` bits above that. */
INLINED Words codes_of(const Grid *grid, enum Numbers numbers, const Floats steps[2], int pitch) {
    const uint32_t both = 1 + (1u << pitch), sign = 1u << (grid->bits - 1);
    if (numbers == INTEGERS) { /* lifting signed codes keeps the two from borrowing, and flips their top bits */
        const uint32_t lift = grid->least + grid->offset < 0 ? sign : 0;
        const Words sum = (Words)truncated(multiply_add(steps[1], each((float)(1 << pitch)), steps[0]));
        return (sum + (lift + (uint32_t)grid->offset) * both) ^ lift * both;
    }
    if (numbers == NORMAL_E4M3) { /* the pitch is 16 */
        const Words halves = (Words)steps[0] >> 16 | (Words)steps[1];
        const Words sizes = (halves >> (E4M3_SPARE - 16)) - ((127 - E4M3_BIAS) << E4M3_MANTISSA) * both;
        return (sizes & 0x7F * both) | (halves >> 8 & 0x80 * both);
    }
    Words codes[2];
    BOTH {
        const int32_t least_exponent = (int32_t)grid->least_exponent, spare = 23 - (int32_t)grid->mantissa_bits;
        const Ints count = truncated(size_of(steps[h]) * inverse_of_gap(gap_at(grid, 1, steps[h])));
        const Ints above = ((Ints)binade_of(steps[h], least_exponent) - ((127 + least_exponent) << 23)) >> spare;
        codes[h] = (Words)(count + above) | ((Words)((Ints)steps[h] >> 31) & sign);
    }
    return codes[0] | codes[1] << pitch;
}

/* Writes a byte for each code, or with `pairs_up` one for each two. */
INLINED void store_codes(const Grid *grid, enum Numbers numbers, const Stretch *s, int pairs_up, uint8_t *restrict out) {
    union {
        Words vectors[PAIRS];
        uint32_t words[STRETCH / 2];
        uint16_t halves[STRETCH];
    } codes;
    const int pitch = pairs_up ? 4 : 16;
    if (numbers == INTEGERS) EACH_PAIR(s) codes.vectors[p] = codes_of(grid, INTEGERS, s->steps[p], pitch);
    else if (numbers == FLOATS) EACH_PAIR(s) codes.vectors[p] = codes_of(grid, FLOATS, s->steps[p], pitch);
    else EACH_PAIR(s) codes.vectors[p] = codes_of(grid, NORMAL_E4M3, s->steps[p], 16);
    if (pairs_up) for (int64_t i = 0; i < s->count / 2; i++) out[i] = (uint8_t)codes.words[i];
    else for (int64_t i = 0; i < s->count; i++) out[i] = (uint8_t)codes.halves[i];
}

/* Codes that do not fill whole bytes wait in `waiting`, up to the end of the row or a multiple of STRETCH. */
INLINED void write_stretch(const Grid *grid, enum Numbers numbers, const Stretch *s, uint8_t *waiting) {
    const int64_t bits = grid->packs ? grid->bits : 8, stop = s->first + s->count;
    uint8_t *row = grid->out + s->row * grid->out_row_bytes;
    if (bits == 8) {
        store_codes(grid, numbers, s, 0, row + s->first);
    } else if (bits == 4 && (grid->columns | grid->cell_columns) % 2 == 0) {
        store_codes(grid, numbers, s, 1, row + s->first / 2);
    } else {
        const int64_t start = s->first - s->first % STRETCH;
        store_codes(grid, numbers, s, 0, waiting + s->first - start);
        if (stop % STRETCH && stop < grid->columns) return;
        uint8_t stream[STRETCH + 8];
        memset(waiting + stop - start, 0, 8);
        pack_stream(waiting, stop - start, (int)bits, stream);
        memcpy(row + start / 8 * bits, stream, ((stop - start) * bits + 7) / 8);
    }
    const int64_t used = (stop * bits + 7) / 8;
    if (stop == grid->columns && used < grid->out_row_bytes) memset(row + used, 0, grid->out_row_bytes - used);
}

void VARIANT(round_rows)(const Grid *shared, int64_t *survey, double *sums) {
    const Grid own = *shared, *grid = &own; /* so that no store can change it */
    const int64_t width = grid->cell_columns, across = cells_across(grid);
#if defined(VECTOR) && LANES == 8
    const int has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
    if (grid->instructions == WITH_AVX512 && has_avx512 && width % (2 * PAIR) == 0) {
        round_rows_avx512(shared, survey, sums);
        return;
    }
#endif
    /* A stretch has whole cells if their width is a power of two. Otherwise it ends with its cell. */
    const int has_whole_cells = width >= PAIR && STRETCH % width == 0;
    Floats steps[PAIRS][2];
    uint8_t padded[4 * STRETCH], waiting[STRETCH + 8];
    Stretch stretch = {.is_wide = grid->value_bytes == 4, .steps = steps}, *s = &stretch;
    s->shift = __builtin_ctzll(has_whole_cells ? width / PAIR : PAIRS);
    for (s->row = 0; s->row < grid->rows; s->row++) {
        const uint32_t row_key = mixed((Words){0} + (uint32_t)(grid->first_key + s->row))[0];
        const int64_t first_cell = s->row / grid->cell_rows * across;
        for (s->first = 0; s->first < grid->columns; s->first += s->count) {
            const int64_t cell = s->first / width;
            s->count = min64(grid->columns - s->first, STRETCH - s->first % STRETCH);
            if (!has_whole_cells) s->count = min64(s->count, (cell + 1) * width - s->first);
            s->pairs = (int)((s->count + PAIR - 1) / PAIR);
            s->values = in_whole_pairs(grid, s, grid->values, grid->value_bytes, padded);
            s->scales = grid->scales + first_cell + cell;
            s->zeros = grid->zeros ? grid->zeros + first_cell + cell : NULL;
            const enum Numbers numbers = round_to_nearest(grid, s, survey ? survey + 2 * s->row : NULL);
            if (grid->dithers) {
                s->dithers = grid->dithers + s->row * across + cell;
                dither(grid, numbers, s, row_key + (uint32_t)(grid->left + s->first));
            }
            if (grid->out) write_stretch(grid, numbers, s, waiting);
            if (sums) add_sums(grid, s, sums);
        }
    }
}
