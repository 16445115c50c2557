/* A strip's codes in a form that the decoders read: a dense stream along each row, a byte each, or a word each. */
#include "walk.h"

/* The word in which a value starts, and the one after that in which it ends. */
static int64_t first_word(const Field *field, int axis, int64_t value) {
    if (field->packed_axis != axis) return value;
    return field->word_aligned ? value / (field->word_bits / field->bits) : value * field->bits / field->word_bits;
}

static int64_t end_word(const Field *field, int axis, int64_t value) {
    if (field->packed_axis != axis || field->word_aligned) return first_word(field, axis, value) + 1;
    return ((value + 1) * field->bits - 1) / field->word_bits + 1;
}

/* An odd number of cache lines, so that a column does not crowd into one cache set. */
static int64_t odd_lines(int64_t bytes) { return ((bytes + 63) / 64 | 1) * 64; }

/* Each byte of `pairs` gets a nibble of `even` and the same one of `odd`. */
static inline void pair_nibbles(const uint8_t *restrict even, const uint8_t *restrict odd, int64_t bytes,
                                uint8_t *restrict pairs) {
    for (int64_t i = 0; i < bytes; i++) {
        pairs[2 * i] = (even[i] & 0x0F) | (uint8_t)(odd[i] << 4);
        pairs[2 * i + 1] = even[i] >> 4 | (odd[i] & 0xF0);
    }
}

/* Nibbles packed along the stored rows become a stream along each turned row. Those rows keep the words' order. */
VECTORISED static void turn_nibbles(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop) {
    enum { PAIRS = 64, ROWS_AHEAD = 16 };
    ON_A_LINE uint8_t pairs[PAIRS][BLOCK_ROWS + 64];
    const Field *stored = &w->task->fields[CODES];
    const int64_t size = stored->word_bits / 8, left = first_word(stored, COLUMN_AXIS, row) * size;
    const int64_t base = w->task->bases[CODES] + left, width = end_word(stored, COLUMN_AXIS, last_row) * size - left;
    const int64_t top = first / 2, height = (stop + 1) / 2 - top, row_bytes = odd_lines(height);
    for (int64_t done = 0; done < height; done += PAIRS) {
        const int64_t count = min64(PAIRS, height - done);
        for (int64_t i = 0; i < count; i++) {
            /* A row outside the block may not be staged, so its partner stands in. */
            const int64_t at = 2 * (top + done + i);
            const uint8_t *even = w->staging + (base + (at < first ? first : at) * stored->row_bytes);
            const uint8_t *odd = w->staging + (base + min64(at + 1, stop - 1) * stored->row_bytes);
            for (int64_t j = 0; j < width + 63; j += 64) {
                const int64_t ahead = ROWS_AHEAD * stored->row_bytes + min64(j, width - 1);
                __builtin_prefetch(even + ahead), __builtin_prefetch(odd + ahead);
            }
            pair_nibbles(even, odd, width, pairs[i]);
        }
        transpose(pairs[0], sizeof pairs[0], w->turned_codes + MARGIN + done, row_bytes, count, 2 * width, 1,
                  w->instructions >= WITH_AVX2);
    }
    w->row_order = stored->order, w->codes.order = IN_ORDER, w->codes.word_aligned = 0;
    w->codes.row_bytes = row_bytes, w->code_base = MARGIN - 2 * left * row_bytes - top;
}

static void turn_words(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop) {
    const Field *stored = &w->task->fields[CODES];
    const int64_t size = stored->word_bits / 8;
    const int64_t top = first_word(stored, ROW_AXIS, first), height = end_word(stored, ROW_AXIS, stop - 1) - top;
    const int64_t left = first_word(stored, COLUMN_AXIS, row), width = end_word(stored, COLUMN_AXIS, last_row) - left;
    const int64_t row_bytes = odd_lines(height * size);
    transpose(w->staging + (w->code_base + top * stored->row_bytes + left * size), stored->row_bytes,
              w->turned_codes + MARGIN, row_bytes, height, width, size, w->instructions >= WITH_AVX2);
    if (stored->packed_axis != NO_AXIS) w->codes.packed_axis = 1 - stored->packed_axis;
    w->codes.row_bytes = row_bytes, w->code_base = MARGIN - left * row_bytes - top * size;
}

void gather_codes(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop) {
    const Field *stored = &w->task->fields[CODES];
    w->codes = *stored, w->code_base = w->task->bases[CODES], w->row_order = IN_ORDER;
    w->code_bytes = w->turned ? w->turned_codes : w->staging;
    if (!w->turned) return;
    const int has_nibbles = stored->packed_axis == COLUMN_AXIS && stored->bits == 4;
    if (has_nibbles && !w->shuffled) turn_nibbles(w, row, last_row, first, stop);
    else turn_words(w, row, last_row, first, stop);
}

/* Where each column has its own factors, the arithmetic takes a word for each code anyway. */
static int stays_in_words(const Walk *w) {
    const Field *field = &w->codes;
    return w->strip.cell == 1 && field->packed_axis == ROW_AXIS && field->kind == UINT && field->word_bits == 32 &&
           (field->word_aligned || 32 % field->bits == 0);
}

static void aim_at_words(Walk *w, int64_t row, int64_t rows, int64_t first) {
    Strip *strip = &w->strip;
    strip->pitch = 32, strip->codes_from = first / 8 * 8, strip->high_first = 0;
    for (int64_t i = 0; i < rows; i++, row += w->area.row_step) {
        const int64_t bit = bit_of_row(&w->codes, row);
        strip->codes[i] = w->code_bytes + (w->code_base + (bit >> 5) * w->codes.row_bytes + 4 * strip->codes_from);
        strip->shifts[i] = bit & 31;
    }
}

void aim_at_codes(Walk *w, int64_t row, int64_t rows, int64_t first, int64_t stop) {
    if (stays_in_words(w)) {
        aim_at_words(w, row, rows, first);
        return;
    }
    const Field *field = &w->codes;
    Strip *strip = &w->strip;
    const int spread = field->packed_axis == ROW_AXIS || field->order == INTERLEAVED;
    const int gapped = !spread && field->word_aligned;
    const int64_t unit = gapped ? 8 * (32 / field->bits) : 8, from = first / unit * unit;
    const int64_t left = gapped ? first_word(field, COLUMN_AXIS, from) : 0;
    const int64_t words = gapped ? end_word(field, COLUMN_AXIS, stop - 1) - left : 0;
    strip->codes_from = from;
    strip->pitch = spread ? 8 : field->bits, strip->high_first = !spread && field->order == HIGH_FIRST;
    for (int64_t i = 0; i < rows; i++, row += w->area.row_step) {
        const int64_t at = w->code_base + slot_of(w->row_order, row) * field->row_bytes;
        strip->codes[i] = spread || gapped ? w->spread_codes[i] : w->code_bytes + (at + from / 8 * field->bits);
        if (spread)
            unpack_field(field, w->code_bytes, w->code_base, row, first, stop - first, w->spread_codes[i] + (first - from));
        else if (gapped)
            close_gaps(w->code_bytes + (at + 4 * left), words, field->bits, w->spread_codes[i]);
    }
}
