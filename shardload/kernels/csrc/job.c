/* Walking a job's rectangle in cache-sized blocks, and finding each row's codes, scales and zero points. */
#include <stdlib.h>

#include "kernel.h"

enum { BLOCK_ROWS = 64, BLOCK_COLUMNS = 256 };
/* An odd number of cache lines, so that a column of the block does not crowd into one cache set. */
enum { BLOCK_ROW_BYTES = BLOCK_COLUMNS * 4 + 64 };

struct Workspace {
    const Job *job;
    const uint8_t *staging;
    int use_avx2;
    int shuffled_axis; /* the axis whose groups a group index gives */
    float global_scale;
    int64_t factor_row; /* the row of the scale grid that `scales` and `zeros` hold */
    Run run;
    float scales[CHUNK], zeros[CHUNK], channel[CHUNK], per_group[CHUNK];
    int32_t groups[CHUNK];
    uint8_t codes[CHUNK + 32 + STAGING_SLACK];
    _Alignas(16) uint8_t block[BLOCK_ROWS * BLOCK_ROW_BYTES];
};

Workspace *new_workspace(void) { return calloc(1, sizeof(Workspace)); }

static int has(const Workspace *w, int role) { return w->job->fields[role].bits != 0; }

static void read_role(const Workspace *w, int role, int64_t row, int64_t first, int64_t count, float *values) {
    read_field(&w->job->fields[role], w->staging, w->job->bases[role], row, first, count, values);
}

static int32_t group_of(const Workspace *w, int64_t index) {
    return (int32_t)load32(w->staging + (w->job->bases[GROUP_INDEX] + 4 * index));
}

/* Stored values choose which scale is read, so all of them are checked before any is used. */
static enum Status check_group_index(Workspace *w) {
    const Job *job = w->job;
    w->shuffled_axis = NO_AXIS;
    if (!has(w, GROUP_INDEX)) return OK;
    const int axis = job->fields[GROUP_INDEX].cell_rows == 1 ? ROW_AXIS : COLUMN_AXIS;
    const int64_t length = axis == ROW_AXIS ? job->matrix_rows : job->matrix_columns;
    const int64_t cell = axis == ROW_AXIS ? job->fields[SCALE].cell_rows : job->fields[SCALE].cell_columns;
    int32_t least = 0, most = 0;
    for (int64_t i = 0; i < length; i++) {
        const int32_t group = group_of(w, i);
        least = group < least ? group : least, most = group > most ? group : most;
    }
    if (least < -1 || most > (length - 1) / cell) return BAD_GROUP_INDEX;
    if (least == 0) w->shuffled_axis = axis; /* a -1 anywhere means ordinary groups */
    return OK;
}

/* Prepares what depends only on the columns [first, stop). */
static void begin_columns(Workspace *w, int64_t first, int64_t stop) {
    const Field *codes = &w->job->fields[CODES];
    const int64_t cell = has(w, SCALE) ? w->job->fields[SCALE].cell_columns : (int64_t)1 << 40;
    Run *run = &w->run;
    run->cell = cell % 16 == 0 && w->shuffled_axis != COLUMN_AXIS ? cell : 1;
    run->first_cell = first / run->cell;
    if (run->cell != cell || w->shuffled_axis == COLUMN_AXIS)
        for (int64_t column = first; column < stop; column++)
            w->groups[column - first] = w->shuffled_axis == COLUMN_AXIS ? group_of(w, column) : column / cell;
    const float offset = (float)(codes->offset + sign_flip(codes->kind, codes->bits));
    for (int64_t i = 0, count = (stop - 1) / run->cell - run->first_cell + 1; i < count; i++)
        w->scales[i] = 1.0f, w->zeros[i] = offset;
    if (has(w, CHANNEL_SCALE)) {
        read_role(w, CHANNEL_SCALE, 0, first, stop - first, w->channel);
        run->channel = w->channel, run->channel_from = first;
    }
    w->factor_row = -1;
}

/* One row of scales or zero points, for each cell of the run. */
static void read_factors(Workspace *w, int role, int64_t row, int64_t count, float *restrict values) {
    const int64_t cell = w->job->fields[role].cell_columns;
    const int64_t groups = (w->job->matrix_columns - 1) / cell + 1;
    if (w->run.cell == cell && w->shuffled_axis != COLUMN_AXIS) {
        read_role(w, role, row, w->run.first_cell, count, values);
    } else if (groups <= CHUNK) {
        read_role(w, role, row, 0, groups, w->per_group);
        for (int64_t i = 0; i < count; i++) values[i] = w->per_group[w->groups[i]];
    } else {
        for (int64_t i = 0; i < count; i++) read_role(w, role, row, w->groups[i], 1, values + i);
    }
}

static void find_factors(Workspace *w, int64_t row, int64_t stop) {
    if (!has(w, SCALE)) return;
    const Field *fields = w->job->fields;
    row = w->shuffled_axis == ROW_AXIS ? group_of(w, row) : row / fields[SCALE].cell_rows;
    if (row == w->factor_row) return;
    w->factor_row = row;
    const int64_t count = (stop - 1) / w->run.cell - w->run.first_cell + 1;
    read_factors(w, SCALE, row, count, w->scales);
    if (has(w, GLOBAL_SCALE)) {
        const float global = w->global_scale;
        if (w->job->global_divides)
            for (int64_t i = 0; i < count; i++) w->scales[i] /= global;
        else
            for (int64_t i = 0; i < count; i++) w->scales[i] *= global;
    }
    if (has(w, ZERO)) {
        const float offset = (float)(fields[CODES].offset + sign_flip(fields[CODES].kind, fields[CODES].bits));
        read_factors(w, ZERO, row, count, w->zeros);
        for (int64_t i = 0; i < count; i++) w->zeros[i] += offset;
    }
}

/* Codes that are not a dense stream along the row are first spread out, a byte each. */
static void find_codes(Workspace *w, int64_t row, int64_t first, int64_t stop) {
    const Field *field = &w->job->fields[CODES];
    const int64_t base = w->job->bases[CODES];
    Run *run = &w->run;
    if (field->packed_axis != ROW_AXIS && !field->word_aligned) {
        run->codes = w->staging + (base + row * field->row_bytes);
        return;
    }
    run->codes = w->codes, run->codes_from = first / 32 * 32, run->pitch = 8;
    unpack_field(field, w->staging, base, row, first, stop - first, w->codes + first % 32);
}

static enum Status decode_run(const Workspace *w, int64_t first, int64_t stop, uint8_t *out) {
#ifdef HAS_AVX2_KERNEL
    const int64_t size = w->job->out_size, from = (first + 31) / 32 * 32, to = stop / 32 * 32;
    if (w->use_avx2 && from < to && decode_avx2(&w->run, from, to, out + (from - first) * size)) {
        if (first < from && decode_portable(&w->run, first, from, out) != OK) return OVERFLOW_IN_DTYPE;
        return to < stop ? decode_portable(&w->run, to, stop, out + (to - first) * size) : OK;
    }
#endif
    return decode_portable(&w->run, first, stop, out);
}

static enum Status decode_block(Workspace *w, int64_t row, int64_t rows, int64_t first, int64_t stop,
                                uint8_t *out, int64_t out_row_bytes) {
    begin_columns(w, first, stop);
    for (; rows > 0; rows--, row += w->job->row_step, out += out_row_bytes) {
        find_factors(w, row, stop);
        find_codes(w, row, first, stop);
        if (decode_run(w, first, stop, out) != OK) return OVERFLOW_IN_DTYPE;
    }
    return OK;
}

enum Status run_job(const Job *job, const uint8_t *staging, int use_avx2, Workspace *w) {
    const Field *codes = &job->fields[CODES];
    w->job = job, w->staging = staging, w->use_avx2 = use_avx2;
    w->run = (Run){.kind = codes->kind, .bits = codes->bits, .pitch = codes->bits,
                   .interleaved = codes->interleaved, .scales = w->scales, .zeros = w->zeros,
                   .out_kind = job->out_kind};
    if (check_group_index(w) != OK) return BAD_GROUP_INDEX;
    if (has(w, GLOBAL_SCALE)) read_role(w, GLOBAL_SCALE, 0, 0, 1, &w->global_scale);

    const int direct = job->column_step == 1 && job->out_column_bytes == job->out_size;
    const int64_t most_columns = direct ? CHUNK : (BLOCK_COLUMNS - 1) / job->column_step + 1;
    for (int64_t i = 0; i < job->rows; i += BLOCK_ROWS) {
        const int64_t row = job->first_row + i * job->row_step, rows = min64(BLOCK_ROWS, job->rows - i);
        for (int64_t j = 0; j < job->columns; j += most_columns) {
            const int64_t columns = min64(most_columns, job->columns - j);
            const int64_t first = job->first_column + j * job->column_step;
            const int64_t stop = first + (columns - 1) * job->column_step + 1;
            uint8_t *out = (uint8_t *)(intptr_t)(job->out + i * job->out_row_bytes + j * job->out_column_bytes);
            if (job->out_kind == VERBATIM) {
                const int64_t at = job->bases[CODES] + row * codes->row_bytes + first * job->out_size;
                scatter(job, staging + at, job->row_step * codes->row_bytes, rows, columns, out);
            } else if (direct) {
                if (decode_block(w, row, rows, first, stop, out, job->out_row_bytes) != OK)
                    return OVERFLOW_IN_DTYPE;
            } else {
                if (decode_block(w, row, rows, first, stop, w->block, BLOCK_ROW_BYTES) != OK)
                    return OVERFLOW_IN_DTYPE;
                scatter(job, w->block, BLOCK_ROW_BYTES, rows, columns, out);
            }
        }
    }
    return OK;
}
