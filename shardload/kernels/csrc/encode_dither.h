/* Moving a stretch's nearest steps so that a small change is kept on average. dithering.py defines the bits. */
#include "encode_stretch.h"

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

/* In the usual case every value is dithered, and the scales are far from float32's limits. The tuning began from the
   grid's points in the values' own dtype. A copy of a point then stays if its change is made zero. */
typedef struct {
    enum Numbers numbers;
    int is_wide, has_zeros, fits_float16; /* the last says that float16 holds every point */
} Usual;

INLINED void find_changes(const Stretch *s, int pair, Usual usual, Floats changes[2]) {
    Floats values[2];
    load_values(s, pair, usual.is_wide, values);
    BOTH {
        const Floats point = usual.has_zeros ? decoded(s, pair, s->steps[pair][h]) : s->steps[pair][h] * scale_of(s, pair);
        changes[h] = usual.is_wide ? only(values[h] != split(point, 7), values[h] - point) : values[h] - split(point, 7);
        if (usual.fits_float16) continue;
        const Floats binade = binade_of(point, -14), lever = each(INTEGER_LEVER / (1 << 10));
        const Floats half = multiply_add(binade, -lever, multiply_add(binade, lever, point));
        changes[h] = only(values[h] != split(half, 7), changes[h]);
        if (usual.is_wide) changes[h] = only(values[h] != half, changes[h]);
    }
}

INLINED void dither_as_usual(const Grid *grid, Usual usual, const Stretch *s, uint32_t first_key) {
    Words keys = keys_from(first_key);
    Floats changes[PAIRS][2], next_moves[2];
    Words next_hashes[2];
    EACH_PAIR(s) find_changes(s, p, usual, changes[p]);
    BOTH next_moves[h] = changes[0][h] / scale_of(s, 0), next_hashes[h] = mixed(keys + h);
    EACH_PAIR(s) {
        const int next = next_pair(s, p);
        keys += PAIR;
        BOTH {
            const Floats move = next_moves[h];
            const Words hash = next_hashes[h];
            next_moves[h] = changes[next][h] / scale_of(s, next), next_hashes[h] = mixed(keys + h);
            s->steps[p][h] = dithered(grid, usual.numbers, within_range(grid, s->steps[p][h] + move), hash);
        }
    }
}

INLINED void dither(const Grid *grid, enum Numbers numbers, const Stretch *s, uint32_t first_key) {
    int is_usual = s->is_wide == !grid->from_bfloat16, dithers = 0;
    int fits_float16 = !s->zeros && grid->least >= -8 && grid->most <= 8; /* three bits of a step and eight of a scale */
    for (int cell = 0; cell <= (s->pairs - 1) >> s->shift; cell++) {
        const uint32_t size = as_bits(s->scales[cell]) & SIZE_MASK;
        dithers |= s->dithers[cell];
        is_usual &= s->dithers[cell] & (size > as_bits(0x1p-60f)) & (size < as_bits(0x1p60f));
        if (s->zeros) is_usual &= s->zeros[cell] > -0x1p16f && s->zeros[cell] < 0x1p16f;
        fits_float16 &= !(size & 0xFFFF) & (size >= as_bits(0x1p-17f));
    }
    if (is_usual && numbers == NORMAL_E4M3) {
        EITHER_WAY(WIDE, s->is_wide, dither_as_usual(grid, (Usual){NORMAL_E4M3, WIDE, 0, 0}, s, first_key))
    } else if (is_usual && numbers == INTEGERS && grid->most - grid->least <= 128) {
        EITHER_WAY(WIDE, s->is_wide, EITHER_WAY(FITS, fits_float16,
            dither_as_usual(grid, (Usual){INTEGERS, WIDE, !FITS, FITS}, s, first_key)))
    } else if (dithers) {
        dither_in_general(grid, numbers, s, first_key);
    }
}
