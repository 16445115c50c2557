/* Decoding rows by looking codes up, 32 at a time. Up to four bits, a cell has only sixteen results.
 *
 * Codes with binades need no more, since doubling a value changes no rounding unless it is subnormal. Doubling adds
 * eight to the code's magnitude and sixteen times that to the bfloat's. So the table has each result less sixteen times
 * its code, and the look-up adds that again.
 */

/* Returns 0 if a result with binades may be subnormal. */
INLINE int make_tables(const Strip *strip, const float *scales, const float *zeros, int64_t count, Table *tables,
                       int binades) {
    const __m256i counting = _mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const int divides = (int)strip->divides, is_bf16 = binades || strip->out_kind == BF16;
    const Sixteen book = is_bf16 ? mixed(load_floats(strip->book)) : load_floats(strip->book);
    for (int64_t i = 0; i < count; i++) {
        const uint32_t size = as_bits(scales[i]) & 0x7FFFFFFF;
        if (binades && (divides ? size > as_bits(0x1p100f) : size < as_bits(0x1p-100f))) return 0;
        const Sixteen values = minus(book, repeat(zeros[i])), scale = repeat(scales[i]);
        const Sixteen scaled = divides ? over(values, scale) : times(values, scale);
        const __m256i results = is_bf16 ? to_mixed_bfloats(scaled) : to_halves(scaled);
        tables[i] = table_of(binades ? _mm256_sub_epi16(results, _mm256_slli_epi16(counting, 4)) : results);
    }
    return 1;
}

#define COUNT(i, _) i
#define THIRTY_TWO(i) SIXTEEN_LANES(COUNT, , i), SIXTEEN_LANES(COUNT, , i + 16)
/* The keys of cells that each have a table of their own. */
static const uint8_t OWN_KEYS[CHUNK / 16] = {THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)};

/* `short_cell` is the cell if that is 16 or 32, and otherwise 0. */
INLINE int by_table(WORK_PARAMETERS, enum Packing packing, int short_cell) {
    Table *tables = strip->tables;
    Finder finder = finder_for(strip);
    const int binades = packing >= E2M3_STREAM;
    const int64_t cell = strip->cell, skipped = first / cell - strip->first_cell;
    const int64_t cells = (stop - 1) / cell - first / cell + 1;
    const int64_t first_stop = short_cell ? stop : (first / cell + 1) * cell;
    const int64_t step = 4 * strip->pitch, first_byte = (first - strip->codes_from) / 8 * strip->pitch;
    if (strip->key_count && !strip->follows_strip &&
        !make_tables(strip, strip->scales[0], strip->zeros[0], strip->key_count, tables + strip->first_key, binades))
        return 0;
    for (int64_t row = 0; row < rows; row++) {
        const int has_tables = strip->key_count || (row && strip->scales[row] == strip->scales[row - 1]);
        if (!has_tables &&
            !make_tables(strip, strip->scales[row] + skipped, strip->zeros[row] + skipped, cells, tables, binades))
            return 0;
        const uint8_t *codes = strip->codes[row] + first_byte;
        const uint8_t *keys = strip->key_count ? strip->keys[row] + skipped : OWN_KEYS;
        uint8_t *out = top + row * row_bytes;
        for (int64_t column = first, cell_stop = first_stop; column < stop; cell_stop += cell, keys++) {
            TablePair pair = pair_of(tables + *keys, tables + *keys);
            const int64_t last = min64(stop, cell_stop);
            do {
                __builtin_prefetch(out + AHEAD);
                if (short_cell) pair = pair_of(tables + keys[0], tables + keys[short_cell == 16]);
                if (short_cell) keys += 32 / short_cell;
                look_up(&finder, &pair, codes, packing, out);
                codes += step, out += 64;
            } while ((column += 32) < last);
        }
    }
    return !found_nan(&finder);
}

INLINE int with_any_cell(WORK_PARAMETERS, enum Packing packing) {
    if (strip->cell == 16 && packing < E2M3_STREAM) return by_table(WORK, packing, 16);
    return strip->cell == 32 ? by_table(WORK, packing, 32) : by_table(WORK, packing, 0);
}

static TARGET int look_up_rows(WORK_PARAMETERS) {
    if (strip->kind == E4M3) return with_any_cell(WORK, E4M3_BYTES);
    if (strip->kind == E2M3) return strip->pitch == 6 && with_any_cell(WORK, E2M3_STREAM);
    if (strip->pitch == 8) return with_any_cell(WORK, BYTES);
    return strip->pitch == 4 && !strip->high_first ? with_any_cell(WORK, NIBBLES) : with_any_cell(WORK, STREAM);
}
