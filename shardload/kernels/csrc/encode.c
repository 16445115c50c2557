/* The way back, for exports and syncs: values to codes on a given grid. rounding.py and dithering.py define the bits.

   A stretch of a row goes through a few loops, since one long loop would leave the processor waiting. For the same
   reason, a loop that divides does so one turn ahead. */
#include "lanes.h"

enum { STRETCH = 512, PAIRS = STRETCH / PAIR, PREFETCH_BYTES = 4096 };
/* NORMAL_E4M3 is FP8 where no step is zero or subnormal. A float32's own bits then have the code and the fraction. */
enum Numbers { INTEGERS, FLOATS, NORMAL_E4M3 };
enum { E4M3_MANTISSA = 3, E4M3_SPARE = 23 - E4M3_MANTISSA, E4M3_BIAS = 7 };

/* Some columns of a row. The values of a pair of vectors lie in one cell, whose number is the pair's `>> shift`. */
typedef struct {
    int64_t row, first, count;
    int pairs, shift, is_wide;
    const uint8_t *values; /* in whole pairs */
    const float *scales, *zeros;
    const uint8_t *dithers;
    Floats (*restrict steps)[2];
} Stretch;

#define EACH_PAIR(s) for (int p = 0; p < (s)->pairs; p++)
#define BOTH _Pragma("GCC unroll 2") for (int h = 0; h < 2; h++)

INLINED Floats scale_of(const Stretch *s, int pair) { return each(s->scales[pair >> s->shift]); }
INLINED Floats zero_of(const Stretch *s, int pair) { return each(s->zeros ? s->zeros[pair >> s->shift] : -0.0f); }
INLINED Floats decoded(const Stretch *s, int pair, Floats steps) { return (steps - zero_of(s, pair)) * scale_of(s, pair); }

/* Returns the stretch's part of a matrix. One that ends within a pair is copied to `padded`, with zeros after it. */
INLINED const uint8_t *in_whole_pairs(const Grid *grid, const Stretch *s, const void *matrix, int64_t size, uint8_t *padded) {
    const uint8_t *values = (const uint8_t *)matrix + (s->row * grid->columns + s->first) * size;
    if (s->count % PAIR == 0) return values;
    memset(padded + (s->pairs - 1) * PAIR * size, 0, PAIR * size);
    return memcpy(padded, values, s->count * size);
}

INLINED void load_values(const Stretch *s, int pair, int is_wide, Floats values[2]) {
    load_pair(s->values + pair * PAIR * (is_wide ? 4 : 2), is_wide, values);
}

INLINED int next_pair(const Stretch *s, int pair) { return pair + 1 < s->pairs ? pair + 1 : pair; }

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
                distance = (Ints)exact - (Ints)steps;
                EACH_LANE distance[k] = distance[k] < 0 ? -distance[k] : distance[k];
                distance = (Ints)((Words)distance / ((1 << E4M3_SPARE) / DISTANCE_UNITS));
            } else {
                counted = (steps != zero) & (steps > least) & (steps < most);
                if (has_zeros) counted &= values[h] != 0;
                distance = truncated(size_of(exact - steps) * (inverse_of_gap(gap_at(grid, numbers, exact)) * (float)DISTANCE_UNITS));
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

/* These two are as in dithering.py. */
INLINED Ints is_copy(Floats value, Floats exact) {
    const Floats half = as_float16(exact);
    return (value == exact) | (value == as_bfloat16(exact)) | (value == half) | (value == as_bfloat16(half));
}

INLINED Words mixed(Words key) {
    key = (key ^ key >> 16) * 0x7FEB352Du;
    return (key ^ key >> 15) * 0x846CA68Bu;
}

/* Returns the keys of the first pair's even columns. */
INLINED Words keys_from(uint32_t first_key) {
    Words keys;
    EACH_LANE keys[k] = 2 * k;
    return keys + first_key;
}

/* Rounds a place away from zero if its fraction of a gap is above the threshold that its hash gives. */
INLINED Floats dithered(const Grid *grid, enum Numbers numbers, Floats place, Words hash) {
    if (numbers == NORMAL_E4M3) { /* the fraction carries into the code */
        const uint32_t fraction_mask = (1 << E4M3_SPARE) - 1;
        return (Floats)(((Words)place + fraction_mask - (hash >> (32 - E4M3_SPARE))) & ~fraction_mask);
    }
    const Floats gap = gap_at(grid, numbers, place), count = size_of(place) * inverse_of_gap(gap), below = whole_part(count);
    const Floats size = (below + only(count - below > floats_of((Ints)(hash >> 8)) * 0x1p-24f, each(1))) * gap;
    return numbers == FLOATS ? with_sign(size, place) + 0.0f : with_sign(size, place);
}

INLINED void dither_in_general(const Grid *grid, enum Numbers numbers, const Stretch *s, uint32_t first_key) {
    Floats places[PAIRS][2], values[2];
    EITHER_WAY(FROM_BFLOAT16, grid->from_bfloat16, EACH_PAIR(s) {
        load_values(s, p, s->is_wide, values);
        BOTH {
            const Floats point = decoded(s, p, s->steps[p][h]), change = values[h] - (FROM_BFLOAT16 ? as_bfloat16(point) : point);
            places[p][h] = within_range(grid, s->steps[p][h] + change / scale_of(s, p));
        }
    })
    Words keys = keys_from(first_key);
    EITHER_WAY(FLOAT, numbers != INTEGERS, EACH_PAIR(s) {
        BOTH places[p][h] = dithered(grid, FLOAT ? FLOATS : INTEGERS, places[p][h], mixed(keys + h));
        keys += PAIR;
    })
    if (numbers == INTEGERS && grid->most - grid->least > 128) /* the grid outresolves bfloat16 */
        EACH_PAIR(s) {
            load_values(s, p, s->is_wide, values);
            BOTH {
                const Floats steps = s->steps[p][h], exact = within_range(grid, values[h] / scale_of(s, p) + zero_of(s, p));
                const Floats second = within_range(grid, steps + choose(exact < steps, each(-1), each(1)));
                places[p][h] = choose(is_copy(values[h], decoded(s, p, second)), second, places[p][h]);
            }
        }
    EACH_PAIR(s) {
        if (!s->dithers[p >> s->shift]) continue;
        load_values(s, p, s->is_wide, values);
        BOTH s->steps[p][h] = choose(is_copy(values[h], decoded(s, p, s->steps[p][h])), s->steps[p][h], places[p][h]);
    }
}

/* In the usual case the values are bfloat16, and began as the grid's points in bfloat16. Such a copy has no change, and
   so stays. Only one that came by way of float16 needs a test, and none does if float16 holds every point. */
INLINED void find_changes(const Stretch *s, int pair, int fits_float16, Floats changes[2]) {
    Floats values[2];
    load_values(s, pair, 0, values);
    BOTH {
        const Floats point = s->steps[pair][h] * scale_of(s, pair);
        changes[h] = values[h] - split(point, 7);
        if (fits_float16) continue;
        const Floats binade = binade_of(point, -14), lever = each(INTEGER_LEVER / (1 << 10));
        const Floats half = multiply_add(binade, -lever, multiply_add(binade, lever, point));
        changes[h] = only(values[h] != split(half, 7), changes[h]);
    }
}

INLINED void dither_as_usual(const Grid *grid, enum Numbers numbers, int fits_float16, const Stretch *s, uint32_t first_key) {
    Words keys = keys_from(first_key);
    Floats changes[PAIRS][2], next_moves[2];
    Words next_hashes[2];
    EACH_PAIR(s) find_changes(s, p, fits_float16, changes[p]);
    BOTH next_moves[h] = changes[0][h] / scale_of(s, 0), next_hashes[h] = mixed(keys + h);
    EACH_PAIR(s) {
        const int next = next_pair(s, p);
        keys += PAIR;
        BOTH {
            const Floats move = next_moves[h];
            const Words hash = next_hashes[h];
            next_moves[h] = changes[next][h] / scale_of(s, next), next_hashes[h] = mixed(keys + h);
            s->steps[p][h] = dithered(grid, numbers, within_range(grid, s->steps[p][h] + move), hash);
        }
    }
}

INLINED void dither(const Grid *grid, enum Numbers numbers, const Stretch *s, uint32_t first_key) {
    int is_usual = !s->is_wide && grid->from_bfloat16 && !s->zeros, dithers = 0;
    int fits_float16 = grid->least >= -8 && grid->most <= 8; /* three bits of a step and eight of a scale */
    for (int cell = 0; cell <= (s->pairs - 1) >> s->shift; cell++) {
        const uint32_t size = as_bits(s->scales[cell]) & SIZE_MASK;
        dithers |= s->dithers[cell];
        is_usual &= s->dithers[cell] & (size > as_bits(0x1p-60f)) & (size < as_bits(0x1p60f));
        fits_float16 &= !(size & 0xFFFF) & (size >= as_bits(0x1p-17f));
    }
    if (is_usual && numbers == NORMAL_E4M3) {
        dither_as_usual(grid, NORMAL_E4M3, 0, s, first_key);
    } else if (is_usual && numbers == INTEGERS && grid->most - grid->least <= 128) {
        EITHER_WAY(FITS, fits_float16, dither_as_usual(grid, INTEGERS, FITS, s, first_key))
    } else if (dithers) {
        dither_in_general(grid, numbers, s, first_key);
    }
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
    if (width % (2 * PAIR) == 0 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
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
            if (grid->dithers) s->dithers = grid->dithers + s->row * across + cell, dither(grid, numbers, s, row_key + (uint32_t)(grid->left + s->first));
            if (grid->out) write_stretch(grid, numbers, s, waiting);
            if (sums) add_sums(grid, s, sums);
        }
    }
}
