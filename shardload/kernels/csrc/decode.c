/* Decoding a job's rectangle in cache-sized blocks.
 *
 * Rows are decoded one after another, so the walk is turned to suit them: a shuffled group index must run down the
 * rows, and otherwise the rows should be contiguous in the destination. Turning moves packed words, not values.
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

static Rectangle turned(Rectangle r) {
    return (Rectangle){r.first_column, r.column_step, r.columns, r.first_row, r.row_step, r.rows,
                       r.out, r.out_column_bytes, r.out_row_bytes, r.out_kind, r.out_size};
}

static enum Status decode_strip(Walk *w, int64_t rows, int64_t first, int64_t stop, uint8_t *out, int64_t row_bytes) {
    const Strip *strip = &w->strip;
    int64_t from = stop, to = stop;
#ifdef HAS_AVX2_KERNEL
    const int64_t start = (first + 31) / 32 * 32, end = stop / 32 * 32;
    if (w->use_avx2 && w->bounded && start < end &&
        decode_avx2(strip, rows, start, end, out + (start - first) * w->area.out_size, row_bytes))
        from = start, to = end;
#endif
    for (int64_t row = 0; row < rows && (first < from || to < stop); row++, out += row_bytes)
        if (decode_portable(strip, row, first, from, out) != OK ||
            decode_portable(strip, row, to, stop, out + (to - first) * w->area.out_size) != OK)
            return OVERFLOW_IN_DTYPE;
    return OK;
}

static enum Status decode_block(Walk *w, int64_t row, int64_t rows, int64_t first, int64_t stop, uint8_t *out,
                                int64_t row_bytes) {
    const int64_t step = w->area.row_step, last = row + (rows - 1) * step;
    gather_factors(w, row, last, first, stop);
    gather_codes(w, row, last, first, stop);
    for (int64_t done = 0; done < rows; done += STRIP_ROWS) {
        const int64_t count = min64(STRIP_ROWS, rows - done);
        aim_at_factors(w, row + done * step, count);
        aim_at_codes(w, row + done * step, count, first, stop);
        if (decode_strip(w, count, first, stop, out + done * row_bytes, row_bytes) != OK) return OVERFLOW_IN_DTYPE;
    }
    return OK;
}

static enum Status fill_block(Walk *w, int direct, int64_t i, int64_t rows, int64_t j, int64_t columns) {
    const Rectangle *r = &w->area;
    const int64_t row = r->first_row + i * r->row_step, first = r->first_column + j * r->column_step;
    const int64_t stop = first + (columns - 1) * r->column_step + 1;
    uint8_t *out = (uint8_t *)(intptr_t)(r->out + i * r->out_row_bytes + j * r->out_column_bytes);
    if (direct) return decode_block(w, row, rows, first, stop, out, r->out_row_bytes);
    /* An odd number of cache lines, so that a column of the block does not crowd into one cache set. */
    const int64_t row_bytes = SCATTERED_COLUMNS * r->out_size + 64;
    if (decode_block(w, row, rows, first, stop, w->block, row_bytes) != OK) return OVERFLOW_IN_DTYPE;
    scatter(r, w->block, row_bytes, rows, columns, out, w->use_avx2);
    return OK;
}

enum Status run_decode(const Task *task, const uint8_t *staging, int use_avx2, Walk *w) {
    const Rectangle *r = &w->area;
    int shuffled_axis;
    w->task = task, w->staging = staging, w->use_avx2 = use_avx2, w->area = task->area;
    if (find_shuffled_axis(w, &shuffled_axis) != OK) return BAD_GROUP_INDEX;
    const int down_columns = r->rows > 1 && r->out_row_bytes == r->out_size && r->out_column_bytes != r->out_size;
    w->shuffled = shuffled_axis != NO_AXIS;
    const int can_turn = has(w, SCALE) && !has_last_factor(w) && !has(w, CODEBOOK) && !task->divides;
    w->turned = w->shuffled ? shuffled_axis == COLUMN_AXIS : down_columns && can_turn;
    if (w->turned) w->area = turned(task->area);

    const int direct = r->column_step == 1 && r->out_column_bytes == r->out_size;
    const int64_t span = direct ? CHUNK : SCATTERED_COLUMNS;
    const int64_t width = (span - 1) / r->column_step + 1;
    w->strip.out_kind = r->out_kind;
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
