/* Decoding a job's rectangle in cache-sized blocks.
 *
 * Rows are decoded one after another, so the walk is turned to suit them: a shuffled group index must run down the
 * rows, and otherwise the rows should be contiguous in the destination. Turning moves packed codes, not values.
 */
#include <stdlib.h>

#include "walk.h"

Walk *new_walk(void) { return aligned_alloc(_Alignof(Walk), sizeof(Walk)); }

/* Stored values choose which scale is read, so all of them are checked before any is used. */
enum Groups check_groups(const uint8_t *index, int64_t length, int64_t size) {
    int32_t least = 0, most = 0, shuffled = 0;
    for (int64_t start = 0, ordinary = 0; start < length; start += size, ordinary++)
        for (int64_t i = start, stop = min64(length, start + size); i < stop; i++) {
            const int32_t group = (int32_t)load32(index + 4 * i);
            least = group < least ? group : least, most = group > most ? group : most;
            shuffled |= group != (int32_t)ordinary;
        }
    if (least < -1 || most > (length - 1) / size) return OUT_OF_RANGE;
    return shuffled && least == 0 ? SHUFFLED : ORDINARY; /* a -1 anywhere means ordinary groups */
}

static enum Status find_shuffled_axis(const Walk *w, int *shuffled_axis) {
    const Task *task = w->task;
    *shuffled_axis = NO_AXIS;
    if (!has(w, GROUP_INDEX)) return OK;
    const int axis = task->fields[GROUP_INDEX].cell_rows == 1 ? ROW_AXIS : COLUMN_AXIS;
    const int64_t length = axis == ROW_AXIS ? task->matrix_rows : task->matrix_columns;
    const int64_t cell = axis == ROW_AXIS ? task->fields[SCALE].cell_rows : task->fields[SCALE].cell_columns;
    const enum Groups groups = check_groups(w->staging + task->bases[GROUP_INDEX], length, cell);
    if (groups == SHUFFLED) *shuffled_axis = axis;
    return groups == OUT_OF_RANGE ? BAD_GROUP_INDEX : OK;
}

/* Groups along the stored rows are cheaper to look up there, even if the 16-bit values must then be transposed. */
static int gains_by_turning(const Walk *w) {
    const Field *scale = &w->task->fields[SCALE];
    if (!has(w, SCALE) || has_last_factor(w) || has(w, CODEBOOK) || w->task->divides) return 0;
    return scale->cell_rows % 16 == 0 || scale->cell_columns % 16 != 0 || w->area.out_kind == F32;
}

static Rectangle turned(Rectangle r) {
    return (Rectangle){r.first_column, r.column_step, r.columns, r.first_row, r.row_step, r.rows,
                       r.out, r.out_column_bytes, r.out_row_bytes, r.out_kind, r.out_size};
}

static int decode_vectors(const Walk *w, int64_t rows, int64_t first, int64_t stop, uint8_t *out, int64_t row_bytes) {
#ifdef HAS_AVX2_KERNEL
    if (w->instructions == WITH_AVX512) return decode_avx512(&w->strip, rows, first, stop, out, row_bytes);
    if (w->instructions == WITH_AVX2) return decode_avx2(&w->strip, rows, first, stop, out, row_bytes);
#endif
    return 0;
}

static enum Status decode_strip(Walk *w, int64_t rows, int64_t first, int64_t stop, uint8_t *out, int64_t row_bytes) {
    const Strip *strip = &w->strip;
    int64_t from = (first + 31) / 32 * 32, to = stop / 32 * 32;
    const int can_use_vectors = w->bounded && from < to;
    if (!can_use_vectors || !decode_vectors(w, rows, from, to, out + (from - first) * w->area.out_size, row_bytes))
        from = to = stop;
    for (int64_t row = 0; row < rows && (first < from || to < stop); row++, out += row_bytes)
        if (decode_portable(strip, row, first, from, out) != OK ||
            decode_portable(strip, row, to, stop, out + (to - first) * w->area.out_size) != OK)
            return OVERFLOW_IN_DTYPE;
    return OK;
}

/* Returns whether all strips were decoded. With keys, only the vector code can do that. */
static int decode_strips(Walk *w, int64_t row, int64_t rows, int64_t first, int64_t stop, uint8_t *out,
                         int64_t row_bytes) {
    const int64_t step = w->area.row_step;
    for (int64_t done = 0; done < rows; done += STRIP_ROWS, out += STRIP_ROWS * row_bytes) {
        const int64_t count = min64(STRIP_ROWS, rows - done);
        w->strip.follows_strip = done > 0;
        aim_at_factors(w, row + done * step, count);
        aim_at_codes(w, row + done * step, count, first, stop);
        if (w->strip.key_count ? !decode_vectors(w, count, first, stop, out, row_bytes)
                               : decode_strip(w, count, first, stop, out, row_bytes) != OK)
            return 0;
    }
    return 1;
}

static enum Status decode_block(Walk *w, int64_t row, int64_t rows, int64_t first, int64_t stop, uint8_t *out,
                                int64_t row_bytes) {
    const int64_t last = row + (rows - 1) * w->area.row_step;
    const int is_all_vectors = w->instructions != ANY_CPU && first % 32 == 0 && stop % 32 == 0;
    gather_codes(w, row, last, first, stop);
    const int has_keys = is_all_vectors && gather_keys(w, row, last, first, stop);
    if (has_keys && decode_strips(w, row, rows, first, stop, out, row_bytes)) return OK;
    gather_factors(w, row, last, first, stop);
    return decode_strips(w, row, rows, first, stop, out, row_bytes) ? OK : OVERFLOW_IN_DTYPE;
}

static enum Status fill_block(Walk *w, int direct, int64_t i, int64_t rows, int64_t j, int64_t columns) {
    const Rectangle *r = &w->area;
    const int64_t row = r->first_row + i * r->row_step, first = r->first_column + j * r->column_step;
    const int64_t stop = first + (columns - 1) * r->column_step + 1;
    uint8_t *out = (uint8_t *)(intptr_t)(r->out + i * r->out_row_bytes + j * r->out_column_bytes);
    if (direct) return decode_block(w, row, rows, first, stop, out, r->out_row_bytes);
    /* An odd number of cache lines, so that a column of the block does not crowd into one cache set. */
    const int64_t row_bytes = SCATTERED_BYTES + 64;
    if (decode_block(w, row, rows, first, stop, w->block, row_bytes) != OK) return OVERFLOW_IN_DTYPE;
    scatter(r, w->block, row_bytes, rows, columns, out, w->instructions >= WITH_AVX2);
    return OK;
}

#ifdef HAS_AVX2_KERNEL
static int suits_bands(const Walk *w) {
    const Rectangle *r = &w->area;
    const Field *codes = &w->task->fields[CODES];
    const int has_words = codes->kind == UINT && (codes->bits == 4 || codes->bits == 8) && codes->word_bits == 32 &&
                          codes->order == IN_ORDER && codes->packed_axis == (w->turned ? COLUMN_AXIS : ROW_AXIS);
    const int is_dense = r->row_step == 1 && r->column_step == 1 && r->out_size == 2 && r->out_row_bytes == 2;
    const int is_whole = r->first_row % 8 == 0 && r->rows % 16 == 0 && r->columns % BAND == 0;
    const int only_scales = !has_last_factor(w) && !w->task->divides;
    return w->instructions >= WITH_AVX2 && w->shuffled && has_words && is_dense && is_whole && only_scales;
}

/* Returns 0 if the job must be done the usual way. */
static int decode_in_bands(Walk *w) {
    const Rectangle *r = &w->area;
    begin_factors(w, BANDED_COLUMNS);
    const int64_t width = min64(BANDED_COLUMNS, MOST_FACTORS / w->groups / BAND * BAND);
    if (w->strip.cell != 1 || !width) return 0;
    for (int64_t j = 0; j < r->columns; j += width)
        for (int64_t i = 0; i < r->rows; i += CHUNK) {
            const int64_t row = r->first_row + i, rows = min64(CHUNK, r->rows - i);
            const int64_t first = r->first_column + j, stop = first + min64(width, r->columns - j);
            gather_factors(w, row, row + rows - 1, first, stop);
            if (!w->bounded) return 0;
            gather_codes(w, row, row + rows - 1, first, stop);
            decode_bands(w, row, rows, first, stop, (uint8_t *)(intptr_t)(r->out + i * 2 + j * r->out_column_bytes));
        }
    return 1;
}
#endif

enum Status run_decode(const Task *task, const uint8_t *staging, enum Instructions instructions, Walk *w) {
    const Rectangle *r = &w->area;
    int shuffled_axis;
    w->task = task, w->staging = staging, w->instructions = instructions, w->area = task->area;
    if (find_shuffled_axis(w, &shuffled_axis) != OK) return BAD_GROUP_INDEX;
    const int down_columns = r->rows > 1 && r->out_row_bytes == r->out_size && r->out_column_bytes != r->out_size;
    w->shuffled = shuffled_axis != NO_AXIS;
    w->turned = w->shuffled ? shuffled_axis == COLUMN_AXIS : down_columns && gains_by_turning(w);
    if (w->turned) w->area = turned(task->area);
    w->strip.kind = task->fields[CODES].kind, w->strip.bits = task->fields[CODES].bits, w->strip.out_kind = r->out_kind;
#ifdef HAS_AVX2_KERNEL
    if (suits_bands(w) && decode_in_bands(w)) return OK;
#endif

    const int direct = r->column_step == 1 && r->out_column_bytes == r->out_size;
    const int64_t span = direct ? CHUNK : SCATTERED_BYTES / r->out_size;
    const int64_t width = (span - 1) / r->column_step + 1;
    const int64_t height = begin_factors(w, min64(span, (r->columns - 1) * r->column_step + 1));
    const int64_t down = (r->rows - 1) / height + 1, across = (r->columns - 1) / width + 1;
    for (int64_t n = 0; n < down * across; n++) {
        /* Shuffled rows all use the same factors, so those go down first. */
        const int64_t i = (w->shuffled ? n % down : n / across) * height;
        const int64_t j = (w->shuffled ? n / down : n % across) * width;
        if (fill_block(w, direct, i, min64(height, r->rows - i), j, min64(width, r->columns - j)) != OK)
            return OVERFLOW_IN_DTYPE;
    }
    return OK;
}
