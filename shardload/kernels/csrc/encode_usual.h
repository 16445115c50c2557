/* The usual case of encode.c, at any vector width: bfloat16 in cells and rows of a multiple of 32, to codes of 4 or 8 bits.
   The including file defines INLINE, VECTOR (an intrinsic at its width), Floats, Words, `store_pairs` and `total`. */
typedef int32_t Ints __attribute__((vector_size(sizeof(Words))));
enum { LANES = sizeof(Words) / 4 };

/* These two return the codes of some quotients, as encode.c does, and leave the nearest steps in their place. */
INLINE Ints integer_codes(const Grid *grid, Floats *steps) {
    const Floats least = VECTOR(set1_ps)((float)grid->least), most = VECTOR(set1_ps)((float)grid->most);
    const Floats sum = VECTOR(min_ps)(VECTOR(max_ps)(*steps, least), most) + 0x1.8p23f;
    *steps = sum - 0x1.8p23f;
    return ((Ints)sum + (int32_t)grid->offset) & ((1 << grid->bits) - 1);
}

INLINE Ints float_codes(const Grid *grid, Floats *steps) {
    const int32_t first = 127 + (int32_t)grid->least_exponent, spare = 23 - (int32_t)grid->mantissa_bits;
    const Ints sign = (Ints)*steps & INT32_MIN;
    const Floats size = VECTOR(min_ps)((Floats)((Ints)*steps ^ sign), VECTOR(set1_ps)((float)grid->most));
    const Ints binade = (Ints)VECTOR(max_epi32)((Words)((Ints)size & 0x7F800000), VECTOR(set1_epi32)(first << 23));
    const Ints lever = binade + (spare << 23);
    const Floats sum = size + (Floats)lever;
    const Ints above = (Ints)VECTOR(srlv_epi32)((Words)(binade - (first << 23)), VECTOR(set1_epi32)(spare));
    const Ints negative = (Ints)VECTOR(srlv_epi32)((Words)sign, VECTOR(set1_epi32)(32 - (int32_t)grid->bits));
    *steps = (Floats)((Ints)(sum - (Floats)lever) | sign);
    return ((Ints)sum - lever + above) | negative;
}

/* Each lane is loaded with two neighbouring values, so nothing has to be shuffled. */
INLINE void round_rows(const Grid *shared, int is_float, int has_zeros, int bits, double sums[2]) {
    const Grid own = *shared, *grid = &own; /* so that no store can change it */
    const int64_t columns = grid->columns, width = grid->cell_columns, across = (columns - 1) / width + 1;
    const uint8_t *values = grid->values;
    for (int64_t row = 0; row < grid->rows; row++) {
        uint8_t *out = grid->out + row * grid->out_row_bytes;
        Floats lanes[2] = {{0}, {0}};
        for (int64_t first = 0, at = row / grid->cell_rows * across; first < columns; first += width, at++) {
            const float scale = grid->scales[at], zero = has_zeros ? grid->zeros[at] : -0.0f;
            for (int64_t left = min64(width, columns - first); left; left -= 2 * LANES) {
                Words pairs;
                memcpy(&pairs, values, sizeof pairs);
                const Floats value[2] = {(Floats)VECTOR(slli_epi32)(pairs, 16), (Floats)((Ints)pairs & ~0xFFFF)};
                Floats steps[2] = {value[0] / scale + zero, value[1] / scale + zero};
                Ints codes[2];
                for (int k = 0; k < 2; k++) {
                    codes[k] = is_float ? float_codes(grid, steps + k) : integer_codes(grid, steps + k);
                    const Floats error = value[k] - (steps[k] - (has_zeros ? zero : 0.0f)) * scale;
                    lanes[0] = VECTOR(fmadd_ps)(error, error, lanes[0]);
                    lanes[1] = VECTOR(fmadd_ps)(value[k], value[k], lanes[1]);
                }
                store_pairs((Words)(codes[0] | codes[1] << bits), bits, out);
                values += 4 * LANES, out += LANES / 4 * bits;
            }
        }
        sums[0] += total(lanes[0]), sums[1] += total(lanes[1]);
    }
}

INLINE int encode_usual(const Grid *grid, double sums[2]) {
    const int64_t bits = grid->packs ? grid->bits : 8;
    if (grid->dithers || grid->release || grid->value_bytes != 2 || (grid->columns | grid->cell_columns) % 32) return 0;
    if (bits != 4 && bits != 8) return 0;
    EITHER_WAY(FLOAT, grid->mantissa_bits, EITHER_WAY(ZEROS, grid->zeros, EITHER_WAY(BYTES, bits == 8,
        round_rows(grid, FLOAT, ZEROS, BYTES ? 8 : 4, sums))))
    return 1;
}
