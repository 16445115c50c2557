/* The way back, for exports: float32 values to the nearest codes on a given grid, packed along their rows. */
#include "kernel.h"

enum { STRETCH = 512, LANES = 16 };

/* To nearest even. Adding so large a number leaves no bits for a fraction. */
static inline float to_integer(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

/* On the bits, since comparing floats would not vectorise. */
static inline float clamped(float value, float least, float most) {
    const int32_t size = as_bits(value) & 0x7FFFFFFF, limit = as_bits(as_bits(value) >> 31 ? -least : most);
    return as_float((size < limit ? size : limit) | (as_bits(value) & 0x80000000));
}

/* Adding a power of two whose last place is E4M3's step at this size makes the hardware round, and count the steps. */
static inline uint8_t to_e4m3(float value, float *rounded) {
    const int32_t size = as_bits(value) & 0x7FFFFFFF, binade = size >> 23 < 121 ? 121 : size >> 23;
    const uint32_t sign = as_bits(value) & 0x80000000;
    const float lever = as_float((binade + 20) << 23), sum = as_float(size) + lever;
    *rounded = as_float(as_bits(sum - lever) | sign);
    return (as_bits(sum) - as_bits(lever) + ((binade - 121) << 3)) | sign >> 24;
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

VECTORISED static void round_stretch(const float *restrict values, const float *restrict scales,
                                     const float *restrict zeros, int64_t count, int bits, uint8_t *restrict codes,
                                     double sums[2]) {
    float errors[STRETCH], sizes[STRETCH], lanes[2][LANES] = {{0}};
    const int offset = bits ? 1 << (bits - 1) : 0;
    for (int64_t i = 0; bits && i < count; i++) {
        const float step = to_integer(clamped(values[i] / scales[i] + zeros[i], -offset, offset - 1));
        codes[i] = (int32_t)step + offset, errors[i] = values[i] - (step - zeros[i]) * scales[i], sizes[i] = values[i];
    }
    for (int64_t i = 0; !bits && i < count; i++) {
        float step;
        codes[i] = to_e4m3(clamped(values[i] / scales[i], -448, 448), &step);
        errors[i] = values[i] - step * scales[i], sizes[i] = values[i];
    }
    for (int64_t i = count; i % LANES; i++) errors[i] = sizes[i] = codes[i] = 0;
    for (int64_t i = 0; i < count; i += LANES) {
#pragma GCC unroll 1
        for (int k = 0; k < LANES; k++)
            lanes[0][k] += errors[i + k] * errors[i + k], lanes[1][k] += sizes[i + k] * sizes[i + k];
    }
    for (int k = 0; k < LANES; k++) sums[0] += lanes[0][k], sums[1] += lanes[1][k];
}

VECTORISED static void spread(const float *restrict grid, int64_t cell, int64_t first, int64_t count,
                              float *restrict values) {
    if (cell == 1) memcpy(values, grid + first, 4 * count);
    for (int64_t i = 0, at = first / cell; cell > 1 && i < count; at++)
        for (const int64_t stop = min64(count, (at + 1) * cell - first); i < stop; i++) values[i] = grid[at];
}

void encode_rows(const Grid *grid, const float *values, uint8_t *out, int64_t out_row_bytes, double sums[2]) {
    const int64_t across = (grid->columns - 1) / grid->cell_columns + 1, bits = grid->bits ? grid->bits : 8;
    float scales[STRETCH], zeros[STRETCH] = {0};
    uint8_t codes[STRETCH], stream[STRETCH + 8];
    for (int64_t row = 0; row < grid->rows; row++, values += grid->columns, out += out_row_bytes)
        for (int64_t first = 0; first < grid->columns; first += STRETCH) {
            const int64_t count = min64(STRETCH, grid->columns - first), at = row / grid->cell_rows * across;
            const int64_t start = first / 8 * bits, used = (count * bits + 7) / 8;
            spread(grid->scales + at, grid->cell_columns, first, count, scales);
            if (grid->zeros) spread(grid->zeros + at, grid->cell_columns, first, count, zeros);
            round_stretch(values + first, scales, zeros, count, (int)grid->bits, codes, sums);
            if (bits < 8) pack_stream(codes, count, (int)bits, stream);
            memcpy(out + start, bits < 8 ? stream : codes, used);
            if (count < STRETCH) memset(out + start + used, 0, out_row_bytes - start - used);
        }
}
