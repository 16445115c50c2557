/* The jobs that change a packed weight's words: repacking codes, and cutting a group index. */
#include "kernel.h"

/* Two jobs, on two threads, may meet inside a word. Such a word is `shared`. */
static inline void add_to_word(uint8_t *at, int64_t word_bits, uint32_t bits, int shared) {
    if (word_bits == 8 && shared) __atomic_fetch_add(at, (uint8_t)bits, __ATOMIC_RELAXED);
    else if (word_bits == 8) *at += (uint8_t)bits;
    else if (shared) __atomic_fetch_add((uint32_t *)at, bits, __ATOMIC_RELAXED);
    else *(uint32_t *)at += bits;
}

/* Reads `count` codes of row `i` of the rectangle, from its column `j` on, as the destination stores them. */
static void read_codes(const Task *task, const uint8_t *staging, int64_t i, int64_t j, int64_t count, uint8_t *codes) {
    const Field *from = &task->fields[CODES], *into = &task->into;
    if (!from->bits) {
        memset(codes, (int)into->offset, count);
    } else {
        const int64_t repeat = from->cell_columns, column = task->area.first_column + j, first = column / repeat;
        unpack_field(from, staging, task->bases[CODES], (task->area.first_row + i) / from->cell_rows, first,
                     (column + count - 1) / repeat + 1 - first, codes);
        for (int64_t k = count - 1; repeat > 1 && k >= 0; k--) codes[k] = codes[(column + k) / repeat - first];
        /* The middle of one range of codes goes to the middle of the other. Zero points move with them. */
        const int from_middle = 1 << (from->bits - 1), into_middle = 1 << (into->bits - 1);
        const int before = from->kind == INT ? from_middle : 0, after = into->kind == INT ? into_middle : 0;
        for (int64_t k = 0; (from_middle != into_middle || before != after) && k < count; k++)
            codes[k] = (((codes[k] ^ before) - from_middle + into_middle) ^ after) & (2 * into_middle - 1);
    }
    for (int64_t k = 0; into->less_one && into->word_bits % into->bits && k < count; k++)
        codes[k] = (codes[k] - 1) & ((1 << into->bits) - 1);
}

static void add_along_row(const Field *into, const uint8_t *codes, int64_t first, int64_t count, uint8_t *out,
                          int64_t step) {
    const int64_t bits = into->bits, word_bits = into->word_bits, log = word_bits == 8 ? 3 : 5;
    const int64_t left = first * bits >> log, words = (((first + count) * bits - 1) >> log) + 1 - left;
    uint32_t stream[CHUNK + 2];
    if (word_bits == 32 && step == 4 && into->order == IN_ORDER && first % 32 == 0 && count % 32 == 0) {
        pack_stream(codes, count, (int)bits, (uint8_t *)stream);
        for (int64_t k = 0; k < words; k++) ((uint32_t *)out)[left + k] += stream[k];
        return;
    }
    memset(stream, 0, 4 * (words + 1));
    for (int64_t k = 0; k < count; k++) {
        const int64_t bit = bit_of_row(into, first + k);
        const uint64_t shifted = (uint64_t)codes[k] << (bit & (word_bits - 1));
        stream[(bit >> log) - left] |= (uint32_t)shifted, stream[(bit >> log) - left + 1] |= (uint32_t)(shifted >> word_bits);
    }
    for (int64_t k = 0; k < words; k++) add_to_word(out + (left + k) * step, word_bits, stream[k], k == 0 || k == words - 1);
}

/* The job's values down this column are [top, bottom), and `row` is one of them. */
static void add_down_columns(const Task *task, const uint8_t *codes, int64_t row, int64_t first, int64_t count) {
    const Field *into = &task->into;
    const Rectangle *r = &task->area;
    const int64_t word_bits = into->word_bits, bit = bit_of_row(into, row), shift = bit % word_bits;
    const int64_t top = task->place[ROW_AXIS] * into->bits, bottom = top + r->rows * into->bits;
    for (int64_t word = bit / word_bits, down = 0; down < shift + into->bits; word++, down += word_bits) {
        const int shared = word * word_bits < top || (word + 1) * word_bits > bottom;
        uint8_t *out = row_of(r, word) + first * r->out_column_bytes;
        for (int64_t k = 0; k < count; k++)
            add_to_word(out + k * r->out_column_bytes, word_bits, (uint32_t)((uint64_t)codes[k] << shift >> down), shared);
    }
}

static int is_plain_stream(const Field *field) {
    return field->packed_axis == COLUMN_AXIS && field->word_bits == 32 && field->order == IN_ORDER && !field->less_one;
}

/* Whether the codes keep their bits and their order, so that a row need only be shifted. */
static int only_shifts(const Task *task) {
    const Field *from = &task->fields[CODES], *into = &task->into;
    return from->bits == into->bits && from->kind == into->kind && from->cell_rows == 1 && from->cell_columns == 1 &&
           is_plain_stream(from) && is_plain_stream(into) && task->area.out_column_bytes == 4;
}

/* Up to 32 bits of a stream. */
static inline uint32_t bits_at(const uint8_t *stream, int64_t first, int64_t count) {
    return (uint32_t)(load64(stream + (first >> 3)) >> (first & 7) & (((uint64_t)1 << count) - 1));
}

/* Adds `count` bits of a stream, from its bit `from` on, to words, from their bit `to` on. */
static inline void add_bits(const uint8_t *restrict stream, int64_t from, int64_t count, uint32_t *words, int64_t to) {
    const int64_t head = min64(count, -to & 31), whole = (count - head) / 32, tail = (count - head) % 32;
    words += to / 32;
    if (head) add_to_word((uint8_t *)words++, 32, bits_at(stream, from, head) << to % 32, 1);
    const uint8_t *bytes = stream + ((from + head) >> 3);
    const int shift = (from + head) & 7;
    for (int64_t k = 0; k < whole; k++)
        words[k] += load32(bytes + 4 * k) >> shift | load32(bytes + 4 * k + 1) << (8 - shift);
    if (tail) add_to_word((uint8_t *)(words + whole), 32, bits_at(stream, from + count - tail, tail), 1);
}

VECTORISED static void shift_rows(const Task *task, const uint8_t *staging) {
    const Rectangle r = task->area;
    const Field from = task->fields[CODES];
    uint8_t closed[CHUNK + 64];
    for (int64_t j = 0; j < r.columns; j += CHUNK) {
        const int64_t count = min64(CHUNK, r.columns - j), column = r.first_column + j, per_word = 32 / from.bits;
        const int64_t left = from.word_aligned ? column / per_word : 0;
        const int64_t words = (column + count - 1) / per_word + 1 - left;
        for (int64_t i = 0; i < r.rows; i++) {
            const uint8_t *stream = staging + (task->bases[CODES] + (r.first_row + i) * from.row_bytes + 4 * left);
            if (from.word_aligned) close_gaps(stream, words, from.bits, closed), stream = closed;
            add_bits(stream, (column - left * per_word) * from.bits, count * from.bits,
                     (uint32_t *)row_of(&r, task->place[ROW_AXIS] + i), (task->place[COLUMN_AXIS] + j) * from.bits);
        }
    }
}

void run_repack(const Task *task, const uint8_t *staging) {
    const Rectangle *r = &task->area;
    uint8_t codes[CHUNK];
    if (only_shifts(task)) {
        shift_rows(task, staging);
        return;
    }
    for (int64_t i = 0; i < r->rows; i++)
        for (int64_t j = 0; j < r->columns; j += CHUNK) {
            const int64_t count = min64(CHUNK, r->columns - j);
            const int64_t row = task->place[ROW_AXIS] + i, column = task->place[COLUMN_AXIS] + j;
            read_codes(task, staging, i, j, count, codes);
            if (task->into.packed_axis == ROW_AXIS) add_down_columns(task, codes, row, column, count);
            else add_along_row(&task->into, codes, column, count, row_of(r, row), r->out_column_bytes);
        }
}

enum Status run_regroup(const Task *task, const uint8_t *staging) {
    const Rectangle *r = &task->area;
    const uint8_t *index = staging + task->bases[CODES];
    const int64_t size = task->arguments[0], mode = task->arguments[1], new_size = task->arguments[2];
    const enum Groups groups = check_groups(index, task->matrix_columns, size);
    if (groups == OUT_OF_RANGE) return BAD_GROUP_INDEX;
    if (groups == SHUFFLED && mode == RENUMBER) return UNEXPECTED_SHUFFLE;
    for (int64_t j = 0; j < r->columns; j++) {
        const int64_t from = r->first_column + j;
        const int32_t group = mode == RENUMBER                     ? (int32_t)((task->place[COLUMN_AXIS] + j) / new_size)
                              : mode == KEEP || groups == SHUFFLED ? (int32_t)load32(index + 4 * from)
                                                                   : (int32_t)(from / size);
        memcpy(row_of(r, 0) + j * r->out_column_bytes, &group, 4);
    }
    return OK;
}
