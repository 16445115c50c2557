/* Reading any field, however it is packed, as codes or as floats. */
#include <math.h>

#include "kernel.h"

static float small_floats[E2M3 + 1][256];

static float minifloat(int code, int exponent_bits, int mantissa_bits) {
    int bias = (1 << (exponent_bits - 1)) - 1;
    int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
    int mantissa = (code & ((1 << mantissa_bits) - 1)) | (exponent ? 1 << mantissa_bits : 0);
    float magnitude = ldexpf((float)mantissa, (exponent ? exponent : 1) - bias - mantissa_bits);
    return code >> (exponent_bits + mantissa_bits) & 1 ? -magnitude : magnitude;
}

void init_tables(void) {
    for (int code = 0; code < 256; code++) {
        small_floats[E2M1][code] = minifloat(code, 2, 1);
        small_floats[E2M3][code] = minifloat(code, 2, 3);
    }
}

static inline float from_half(uint32_t half) {
    uint32_t magnitude = half & 0x7FFF;
    uint32_t normal = magnitude < 0x7C00 ? (magnitude << 13) + (112u << 23) : magnitude << 13 | 0x7F800000;
    uint32_t tiny = -(uint32_t)(magnitude < 0x0400); /* a mask, since a branch on floats would not vectorise */
    return as_float((as_bits((float)(int32_t)magnitude * 0x1p-24f) & tiny) | (normal & ~tiny) | (half & 0x8000) << 16);
}

static inline float from_e4m3(uint32_t code) {
    const int32_t size = code & 0x7F;
    const uint32_t tiny = -(uint32_t)(size < 8), normal = size == 0x7F ? 0x7FC00000 : (size << 20) + (120 << 23);
    return as_float((as_bits((float)size * 0x1p-9f) & tiny) | (normal & ~tiny) | (code & 0x80) << 24);
}

static inline float from_e8m0(uint32_t code) { return as_float(code << 23 | (code == 0 || code == 0xFF) << 22); }

/* Integer codes come out as `code ^ flip`. */
VECTORISED void to_floats(int64_t kind, const uint8_t *restrict stored, int64_t count, int flip,
               float *restrict values) {
    switch (kind) {
    case UINT:
    case INT:
        for (int64_t i = 0; i < count; i++) values[i] = (float)(stored[i] ^ flip);
        break;
    case BF16:
        for (int64_t i = 0; i < count; i++) values[i] = as_float((uint32_t)load16(stored + 2 * i) << 16);
        break;
    case F16:
        for (int64_t i = 0; i < count; i++) values[i] = from_half(load16(stored + 2 * i));
        break;
    case E4M3:
        for (int64_t i = 0; i < count; i++) values[i] = from_e4m3(stored[i]);
        break;
    case E8M0:
        for (int64_t i = 0; i < count; i++) values[i] = from_e8m0(stored[i]);
        break;
    case F32:
        memcpy(values, stored, 4 * count);
        break;
    default:
        for (int64_t i = 0; i < count; i++) values[i] = small_floats[kind][stored[i]];
    }
}

void unpack_stream(const uint8_t *restrict stream, int64_t bits, int64_t order, int64_t first,
                   int64_t count, uint8_t *restrict codes) {
    const unsigned mask = (1u << bits) - 1;
    int shifts[8];
    for (int k = 0; k < 8; k++) shifts[k] = (int)(slot_of(order, k) * bits);
    for (int64_t i = 0; i < count;) {
        int64_t index = first + i;
        if (index % 8 == 0 && i + 8 <= count) {
            uint64_t eight = load64(stream + index / 8 * bits);
            for (int k = 0; k < 8; k++) codes[i++] = eight >> shifts[k] & mask;
        } else {
            int64_t bit = slot_of(order, index) * bits;
            codes[i++] = load16(stream + bit / 8) >> (bit % 8) & mask;
        }
    }
}

/* Rows of 32-bit words that no value straddles. `addend` undoes a subtraction from the whole word. */
static void unpack_words(const uint8_t *restrict words, int64_t bits, uint32_t addend, int64_t first,
                         int64_t count, uint8_t *restrict codes) {
    const int64_t per_word = 32 / bits;
    const uint32_t mask = (1u << bits) - 1;
    words += first / per_word * 4;
    for (int64_t i = 0, slot = first % per_word; i < count; slot = 0, words += 4) {
        uint32_t word = (load32(words) + addend) >> (slot * bits);
        for (int64_t stop = min64(count, i + per_word - slot); i < stop; word >>= bits)
            codes[i++] = word & mask;
    }
}

/* Makes a dense stream of words that no value straddles. Each spares two bits or four, so four give whole bytes. */
void close_gaps(const uint8_t *words, int64_t count, int64_t bits, uint8_t *stream) {
    EITHER_WAY(SPARES_FOUR, bits == 7,
        const int used = SPARES_FOUR ? 28 : 30;
        const uint64_t mask = (1u << used) - 1;
        for (int64_t i = 0; i < count; i += 4, words += 16, stream += used / 2) {
            const uint64_t first = (load32(words) & mask) | (load32(words + 4) & mask) << used;
            const uint64_t second = (load32(words + 8) & mask) | (load32(words + 12) & mask) << used;
            const uint64_t low = first | second << 2 * used, high = second >> (64 - 2 * used);
            memcpy(stream, &low, 8), memcpy(stream + 8, &high, 8);
        })
}

/* Values packed down the columns: one row of them is the same bits of consecutive words. */
VECTORISED static void unpack_across(const Field *field, const uint8_t *staging, int64_t base, int64_t row,
                                     int64_t first, int64_t count, uint8_t *restrict codes) {
    const int bits = (int)field->bits, word_bits = (int)field->word_bits;
    const int64_t bit = bit_of_row(field, row);
    const int shift = bit & (word_bits - 1), straddles = shift + bits > word_bits;
    const uint8_t mask = (1 << bits) - 1;
    const int64_t at = base + (word_bits == 8 ? bit >> 3 : bit >> 5) * field->row_bytes + first * word_bits / 8;
    const uint8_t *restrict low = staging + at, *restrict high = straddles ? low + field->row_bytes : low;
    if (word_bits == 8 && bits == 4 && shift) {
        for (int64_t i = 0; i < count; i++) codes[i] = low[i] >> 4;
    } else if (word_bits == 8 && !straddles && !shift) {
        for (int64_t i = 0; i < count; i++) codes[i] = low[i] & mask;
    } else if (word_bits == 8) {
        for (int64_t i = 0; i < count; i++) codes[i] = (low[i] | high[i] << 8) >> shift & mask;
    } else if (!straddles) {
        for (int64_t i = 0; i < count; i++) codes[i] = load32(low + 4 * i) >> shift & mask;
    } else {
        for (int64_t i = 0; i < count; i++)
            codes[i] = (load32(low + 4 * i) >> shift | load32(high + 4 * i) << (32 - shift)) & mask;
    }
}

/* One byte for each of `count` packed values of a row. */
void unpack_field(const Field *field, const uint8_t *staging, int64_t base, int64_t row, int64_t first,
                  int64_t count, uint8_t *codes) {
    if (field->packed_axis == ROW_AXIS) {
        unpack_across(field, staging, base, row, first, count, codes);
        return;
    }
    const uint8_t *stored = staging + (base + row * field->row_bytes);
    const uint32_t mask = (1u << field->bits) - 1;
    if (field->less_one && 32 % field->bits == 0) {
        unpack_words(stored, field->bits, 0xFFFFFFFFu / mask, first, count, codes);
    } else if (field->word_aligned) {
        unpack_words(stored, field->bits, 0, first, count, codes);
    } else {
        unpack_stream(stored, field->bits, field->order, first, count, codes);
        if (field->less_one)
            for (int64_t i = 0; i < count; i++) codes[i] = (codes[i] + 1) & mask;
    }
}

/* The true values of entries that are whole or unpacked. */
void to_values(const Field *field, const uint8_t *stored, int64_t count, float *values) {
    const int flip = sign_flip(field->kind, field->bits);
    to_floats(field->kind, stored, count, flip, values);
    const float offset = (float)(field->offset + flip);
    if (offset != 0)
        for (int64_t i = 0; i < count; i++) values[i] -= offset;
}

/* The true values of entries of a row: at most CHUNK, if they are packed. */
void read_field(const Field *field, const uint8_t *staging, int64_t base, int64_t row, int64_t first,
                int64_t count, float *values) {
    uint8_t codes[CHUNK];
    const uint8_t *stored = codes;
    if (field->packed_axis == NO_AXIS)
        stored = staging + (base + row * field->row_bytes + first * field->bits / 8);
    else
        unpack_field(field, staging, base, row, first, count, codes);
    to_values(field, stored, count, values);
}

/* It writes up to eight bytes past the codes. */
void pack_stream(const uint8_t *codes, int64_t count, int bits, uint8_t *stream) {
    for (int64_t i = 0; i < count; i += 8, stream += bits) {
        uint64_t eight = load64(codes + i);
        eight = (eight & 0x00FF00FF00FF00FF) | (eight >> 8 & 0x00FF00FF00FF00FF) << bits;
        eight = (eight & 0x0000FFFF0000FFFF) | (eight >> 16 & 0x0000FFFF0000FFFF) << 2 * bits;
        eight = (eight & 0xFFFFFFFF) | eight >> 32 << 4 * bits;
        memcpy(stream, &eight, 8);
    }
}
