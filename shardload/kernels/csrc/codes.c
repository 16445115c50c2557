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

void gather_codes(Walk *w, int64_t row, int64_t last_row, int64_t first, int64_t stop) {
    const Field *stored = &w->task->fields[CODES];
    w->codes = *stored, w->code_bytes = w->staging, w->code_base = w->task->bases[CODES];
    if (!w->turned) return;
    const int64_t size = stored->word_bits / 8;
    const int64_t top = first_word(stored, ROW_AXIS, first), height = end_word(stored, ROW_AXIS, stop - 1) - top;
    const int64_t left = first_word(stored, COLUMN_AXIS, row), width = end_word(stored, COLUMN_AXIS, last_row) - left;
    const int64_t row_bytes = ((height * size + 63) / 64 | 1) * 64;
    transpose(w->staging + (w->code_base + top * stored->row_bytes + left * size), stored->row_bytes,
              w->turned_codes + MARGIN, row_bytes, height, width, size, w->use_avx2);
    if (stored->packed_axis != NO_AXIS) w->codes.packed_axis = 1 - stored->packed_axis;
    w->codes.row_bytes = row_bytes, w->code_bytes = w->turned_codes;
    w->code_base = MARGIN - left * row_bytes - top * size;
}

/* Closes up the spare bits at the top of each word. */
static void close_gaps(const uint8_t *words, int64_t count, int64_t used_bits, uint8_t *stream) {
    uint64_t pending = 0;
    for (int64_t i = 0, bits = 0; i < count; i++) {
        pending |= (uint64_t)(load32(words + 4 * i) & ((1u << used_bits) - 1)) << bits;
        memcpy(stream, &pending, 8);
        bits += used_bits;
        stream += bits >> 3, pending >>= bits & ~7, bits &= 7;
    }
}

/* Where each column has its own factors, the arithmetic takes a word for each code anyway. */
static int stays_in_words(const Walk *w) {
    const Field *field = &w->codes;
    return w->strip.cell == 1 && field->packed_axis == ROW_AXIS && field->kind == UINT && field->word_bits == 32 &&
           (field->word_aligned || 32 % field->bits == 0);
}

static void aim_at_words(Walk *w, int64_t row, int64_t rows, int64_t first) {
    Strip *strip = &w->strip;
    strip->kind = UINT, strip->bits = w->codes.bits, strip->pitch = 32, strip->codes_from = first / 8 * 8;
    strip->high_first = 0;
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
    strip->kind = field->kind, strip->bits = field->bits, strip->codes_from = from;
    strip->pitch = spread ? 8 : field->bits, strip->high_first = !spread && field->order == HIGH_FIRST;
    for (int64_t i = 0; i < rows; i++, row += w->area.row_step) {
        const int64_t at = w->code_base + row * field->row_bytes;
        strip->codes[i] = spread || gapped ? w->spread_codes[i] : w->code_bytes + (at + from / 8 * field->bits);
        if (spread)
            unpack_field(field, w->code_bytes, w->code_base, row, first, stop - first, w->spread_codes[i] + (first - from));
        else if (gapped)
            close_gaps(w->code_bytes + (at + 4 * left), words, unit / 8 * field->bits, w->spread_codes[i]);
    }
}
