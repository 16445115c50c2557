/* A block's scales and zero points as floats, read once for all of its rows. */
#include <float.h>

#include "walk.h"

static float code_offset(const Walk *w) {
    const Field *codes = &w->task->fields[CODES];
    return (float)(codes->offset + sign_flip(codes->kind, codes->bits));
}

static void read_role(const Walk *w, int role, int64_t row, int64_t first, int64_t count, float *values) {
    read_field(&w->task->fields[role], w->staging, w->task->bases[role], row, first, count, values);
}

static void read_book(Walk *w) {
    const Field *field = &w->task->fields[CODES];
    uint8_t codes[16];
    for (int i = 0; i < 16; i++) codes[i] = field->bits < 4 ? i % (1 << field->bits) : i;
    if (has(w, CODEBOOK)) read_role(w, CODEBOOK, 0, 0, 16, w->strip.book);
    else if (field->kind < BOOK) to_floats(field->kind, codes, 16, sign_flip(field->kind, field->bits), w->strip.book);
}

int64_t begin_factors(Walk *w, int64_t width) {
    const Field *scale = &w->task->fields[SCALE];
    w->cell_rows = !has(w, SCALE) ? WHOLE : w->turned ? scale->cell_columns : scale->cell_rows;
    w->cell_columns = !has(w, SCALE) ? WHOLE : w->turned ? scale->cell_rows : scale->cell_columns;
    w->groups = ((w->turned ? w->task->matrix_columns : w->task->matrix_rows) - 1) / w->cell_rows + 1;
    w->factor_rows = w->factor_stride = 0;
    w->strip.key_count = 0, w->strip.tables = w->tables, w->strip.channel = NULL, w->strip.divides = w->task->divides;
    read_book(w);
    if (has(w, SCALE_CODEBOOK)) read_role(w, SCALE_CODEBOOK, 0, 0, 256, w->scale_book);
    /* Cells that split a vector are written out for each column. */
    w->strip.cell = w->cell_columns % 16 == 0 ? w->cell_columns : 1;
    const int64_t cells = min64(width, (width - 1) / w->strip.cell + 2), most_rows = MOST_FACTORS / cells;
    for (int64_t i = 0; i < cells; i++) w->scales[i] = 1.0f, w->zeros[i] = code_offset(w);

    int64_t span = BLOCK_ROWS;
    if (w->shuffled && w->groups > most_rows) span = 1;
    while (!w->shuffled && span > 1 && (span - 1) / w->cell_rows + 2 > most_rows) span /= 2;
    return (span - 1) / w->area.row_step + 1;
}

static int64_t entry_bytes(const Field *field) { return field->packed_axis == NO_AXIS ? field->bits / 8 : 1; }

/* Puts `count` cells of each of the block's rows of the grid in `turned_factors`, unpacked. */
static void turn_grid(Walk *w, int role, int64_t first, int64_t count) {
    const Field *field = &w->task->fields[role];
    const int64_t top = w->first_factor_row, rows = w->factor_rows;
    const int64_t size = entry_bytes(field), base = w->task->bases[role];
    const uint8_t *from = w->unpacked_factors;
    int64_t from_step = rows;
    if (field->packed_axis == NO_AXIS)
        from = w->staging + (base + first * field->row_bytes + top * size), from_step = field->row_bytes;
    else
        for (int64_t j = 0; j < count; j++)
            unpack_field(field, w->staging, base, first + j, top, rows, w->unpacked_factors + j * rows);
    transpose(from, from_step, w->turned_factors, count * size, count, rows, size, w->instructions >= WITH_AVX2);
}

/* `count` cells of each of the block's rows of the grid. */
static void read_grid(Walk *w, int role, int64_t first, int64_t count, float *table) {
    const Field *field = &w->task->fields[role];
    const int64_t stride = w->factor_stride, top = w->first_factor_row, rows = w->factor_rows;
    if (w->turned) {
        turn_grid(w, role, first, count);
        const int64_t run = stride == count ? rows : 1;
        for (int64_t i = 0; i < rows; i += run)
            to_values(field, w->turned_factors + i * count * entry_bytes(field), run * count, table + i * stride);
    } else if (field->packed_axis == NO_AXIS && stride == count && count * field->bits == 8 * field->row_bytes) {
        read_role(w, role, top, 0, rows * count, table);
    } else {
        for (int64_t i = 0; i < rows; i++) read_role(w, role, top + i, first, count, table + i * stride);
    }
}

static void read_factors(Walk *w, int role, int64_t first, int64_t stop, float *table) {
    const int64_t cell = w->cell_columns;
    read_grid(w, role, first / cell, (stop - 1) / cell - first / cell + 1, table);
    if (w->strip.cell == cell) return;
    for (float *row = table; row < table + w->factor_rows * w->factor_stride; row += w->factor_stride)
        for (int64_t column = stop - 1, at = column / cell; column >= first; column--) {
            at -= column < at * cell;
            row[column - first] = row[at - first / cell];
        }
}

/* The largest magnitude, or NaN if there is one. */
VECTORISED static float largest(const float *values, int64_t count) {
    int32_t most = 0;
    for (int64_t i = 0; i < count; i++) {
        const int32_t bits = as_bits(values[i]) & 0x7FFFFFFF;
        most = bits > most ? bits : most;
    }
    return as_float(most);
}

VECTORISED static float smallest(const float *values, int64_t count) {
    int32_t least = 0x7F800000;
    for (int64_t i = 0; i < count; i++) {
        const int32_t bits = as_bits(values[i]) & 0x7FFFFFFF;
        least = bits < least ? bits : least;
    }
    return as_float(least);
}

/* Scales that are quantized themselves. Runs of them, counted along the rows, share a nested scale. */
static void decode_scales(Walk *w) {
    const int64_t run = w->task->nested_blocks, stride = w->factor_stride;
    const uint8_t *nested = w->staging + w->task->bases[NESTED_SCALE];
    const float offset = w->task->scale_offset;
    for (int64_t row = 0; row < w->factor_rows; row++) {
        const int64_t first = (w->first_factor_row + row) * w->task->fields[SCALE].row_bytes + w->strip.first_cell;
        float *scales = w->scales + row * stride;
        for (int64_t i = 0, at = first / run; i < stride; at++) {
            const float scale = as_float(load32(nested + 4 * at));
            for (const int64_t stop = min64(stride, (at + 1) * run - first); i < stop; i++)
                scales[i] = w->scale_book[(int)scales[i]] * scale + offset;
        }
    }
}

VECTORISED static void apply_global_scale(Walk *w, int64_t count) {
    float global;
    read_role(w, GLOBAL_SCALE, 0, 0, 1, &global);
    if (w->task->global_divides)
        for (int64_t i = 0; i < count; i++) w->scales[i] /= global;
    else
        for (int64_t i = 0; i < count; i++) w->scales[i] *= global;
}

/* With these, the vector code need not look at its results. */
static int is_bounded(const Walk *w, int64_t count, int64_t columns) {
    const Field *codes = &w->task->fields[CODES];
    const int integer = codes->kind == UINT || codes->kind == INT;
    if (has(w, ZERO) && !integer) return 0;
    const double code = integer               ? 1 << codes->bits
                        : codes->kind == E4M3 ? 480
                        : codes->kind == BOOK ? largest(w->strip.book, 16) : 8;
    const double zero = has(w, ZERO) ? largest(w->zeros, count) : 0;
    double scale = largest(w->scales, count);
    if (w->strip.divides && scale < FLT_MAX) scale = 1.0 / smallest(w->scales, count);
    const double channel = w->strip.channel ? largest(w->channel, columns) : 1;
    return scale < FLT_MAX / 0x1p15 && 1.01 * (code + zero) * scale * channel < as_float(first_unsafe(w->area.out_kind) - 1);
}

void gather_factors(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop) {
    Strip *strip = &w->strip;
    if (strip->key_count) strip->key_count = 0, w->factor_rows = 0;
    strip->first_cell = first / strip->cell;
    const int64_t stride = (stop - 1) / strip->cell - strip->first_cell + 1;
    int64_t top = row / w->cell_rows, rows = last_row / w->cell_rows - top + 1;
    if (w->shuffled) {
        const int all_fit = w->groups * stride <= MOST_FACTORS;
        top = all_fit ? 0 : group_of(w, row), rows = all_fit ? w->groups : 1;
    }
    if (rows == w->factor_rows && top == w->first_factor_row && first == w->factor_columns[0] &&
        stop == w->factor_columns[1])
        return;
    w->first_factor_row = top, w->factor_rows = rows, w->factor_stride = stride, w->bounded = 1;
    w->factor_columns[0] = first, w->factor_columns[1] = stop;
    if (!has(w, SCALE)) return;

    read_factors(w, SCALE, first, stop, w->scales);
    if (has(w, NESTED_SCALE)) decode_scales(w);
    if (has(w, GLOBAL_SCALE)) apply_global_scale(w, rows * stride);
    if (has(w, ZERO)) {
        const float offset = code_offset(w);
        read_factors(w, ZERO, first, stop, w->zeros);
        for (int64_t i = 0; i < rows * stride; i++) w->zeros[i] += offset;
    }
    if (has_last_factor(w)) {
        if (has(w, CHANNEL_SCALE)) read_role(w, CHANNEL_SCALE, 0, first, stop - first, w->channel);
        else for (int64_t i = 0; i < stop - first; i++) w->channel[i] = w->task->factor;
        strip->channel = w->channel, strip->channel_from = first;
    }
    w->bounded = is_bounded(w, rows * stride, stop - first);
}

/* Returns whether a key's lower seven bits are all ones. */
VECTORISED static int find_key_range(Walk *w, int64_t count) {
    /* Rows that touch are one run. */
    const int64_t rows = w->key_row_bytes == count ? 1 : w->factor_rows, length = w->factor_rows / rows * count;
    uint8_t least = 0xFF, most = 0, ones = 0;
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *keys = w->keys + row * w->key_row_bytes;
        for (int64_t i = 0; i < length; i++) {
            least = keys[i] < least ? keys[i] : least, most = keys[i] > most ? keys[i] : most;
            ones |= (keys[i] & 0x7F) == 0x7F;
        }
    }
    w->strip.first_key = least, w->strip.key_count = most - least + 1;
    return ones;
}

static int has_byte_scales(const Walk *w) {
    const Field *scale = &w->task->fields[SCALE];
    const int stand_alone = !has(w, ZERO) && !has(w, NESTED_SCALE) && !has_last_factor(w);
    return scale->bits == 8 && scale->packed_axis == NO_AXIS && stand_alone;
}

/* Scales of one byte have few values. So the bytes stay as they are, and only each value becomes a float. */
int gather_keys(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop) {
    const Field *scale = &w->task->fields[SCALE];
    Strip *strip = &w->strip;
    if (!has_byte_scales(w) || w->shuffled || !suits_tables(strip)) return 0;
    strip->first_cell = first / strip->cell;
    const int64_t cells = (stop - 1) / strip->cell - strip->first_cell + 1;
    w->first_factor_row = row / w->cell_rows, w->factor_rows = last_row / w->cell_rows - w->first_factor_row + 1;
    if (w->turned) {
        turn_grid(w, SCALE, strip->first_cell, cells);
        w->keys = w->turned_factors, w->key_row_bytes = cells;
    } else {
        w->keys = w->staging + (w->task->bases[SCALE] + w->first_factor_row * scale->row_bytes + strip->first_cell);
        w->key_row_bytes = scale->row_bytes;
    }
    if (find_key_range(w, cells) && scale->kind == E4M3) return 0;
    uint8_t keys[256];
    for (int64_t i = 0; i < strip->key_count; i++) keys[i] = strip->first_key + i, w->zeros[i] = code_offset(w);
    /* Between E4M3's signs lies a NaN, which no cell has. */
    if (scale->kind == E4M3 && strip->first_key < 0x7F) keys[0x7F - strip->first_key] = 0x7E;
    to_values(scale, keys, strip->key_count, w->scales);
    if (has(w, GLOBAL_SCALE)) apply_global_scale(w, strip->key_count);
    strip->scales[0] = w->scales, strip->zeros[0] = w->zeros;
    return is_bounded(w, strip->key_count, 0);
}

void aim_at_factors(Walk *w, int64_t row, int64_t rows) {
    const int64_t cell = w->cell_rows, step = w->area.row_step, top = w->first_factor_row;
    const int64_t stride = w->factor_stride, zero_stride = has(w, ZERO) ? stride : 0;
    int64_t grid_rows[STRIP_ROWS];
    if (w->shuffled)
        for (int64_t i = 0; i < rows; i++) grid_rows[i] = group_of(w, row + i * step) - top;
    else if (cell == 1)
        for (int64_t i = 0; i < rows; i++) grid_rows[i] = row + i * step - top;
    else
        for (int64_t i = 0, group = row / cell; i < rows; i++, row += step) {
            if (row >= (group + 1) * cell) group = row / cell;
            grid_rows[i] = group - top;
        }
    Strip *strip = &w->strip;
    if (strip->key_count)
        for (int64_t i = 0; i < rows; i++) strip->keys[i] = w->keys + grid_rows[i] * w->key_row_bytes;
    else
        for (int64_t i = 0; i < rows; i++) {
            strip->scales[i] = w->scales + grid_rows[i] * stride;
            strip->zeros[i] = w->zeros + grid_rows[i] * zero_stride;
        }
}
