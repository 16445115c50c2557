/* Moving a block of finished values into a destination that is strided, transposed or subsampled. */
#include "kernel.h"

#ifdef __SSE2__
#include <emmintrin.h>

/* Interleaving the first four rows with the last four, three times over, transposes 8 x 8 values. */
static inline void transpose_8x8(const uint8_t *from, int64_t from_step, uint8_t *to, int64_t to_step) {
    __m128i rows[8], mixed[8];
    for (int i = 0; i < 8; i++) rows[i] = _mm_loadu_si128((const __m128i *)(from + i * from_step));
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 4; i++) {
            mixed[2 * i] = _mm_unpacklo_epi16(rows[i], rows[i + 4]);
            mixed[2 * i + 1] = _mm_unpackhi_epi16(rows[i], rows[i + 4]);
        }
        for (int i = 0; i < 8; i++) rows[i] = mixed[i];
    }
    for (int i = 0; i < 8; i++) _mm_storeu_si128((__m128i *)(to + i * to_step), rows[i]);
}
#else
static inline void transpose_8x8(const uint8_t *from, int64_t from_step, uint8_t *to, int64_t to_step) {
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8; j++) memcpy(to + i * to_step + 2 * j, from + j * from_step + 2 * i, 2);
}
#endif

static inline void copy_line(const uint8_t *from, int64_t from_step, uint8_t *to, int64_t to_step,
                             int64_t count, int64_t size) {
#define COPY_EACH(bytes) for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, bytes)
    if (from_step == size && to_step == size) memcpy(to, from, count * size);
    else if (size == 2) COPY_EACH(2);
    else if (size == 4) COPY_EACH(4);
    else COPY_EACH(size);
}

/* Takes every `column_step`th value of the block's rows, `columns` of them. */
void scatter(const Job *job, const uint8_t *block, int64_t block_row_bytes, int64_t rows, int64_t columns,
             uint8_t *out) {
    const int64_t size = job->out_size, block_column_bytes = job->column_step * size;
    const int64_t out_row_bytes = job->out_row_bytes, out_column_bytes = job->out_column_bytes;
    if (rows == 1 || out_column_bytes <= out_row_bytes) {
        for (int64_t row = 0; row < rows; row++)
            copy_line(block + row * block_row_bytes, block_column_bytes, out + row * out_row_bytes,
                      out_column_bytes, columns, size);
        return;
    }
    const int tiled = size == 2 && out_row_bytes == 2 && job->column_step == 1;
    const int64_t tiled_rows = tiled ? rows / 8 * 8 : 0, tiled_columns = tiled ? columns / 8 * 8 : 0;
    for (int64_t column = 0; column < tiled_columns; column += 8)
        for (int64_t row = 0; row < tiled_rows; row += 8)
            transpose_8x8(block + row * block_row_bytes + 2 * column, block_row_bytes,
                          out + column * out_column_bytes + 2 * row, out_column_bytes);
    for (int64_t column = tiled_rows == rows ? tiled_columns : 0; column < columns; column++) {
        const int64_t row = column < tiled_columns ? tiled_rows : 0;
        copy_line(block + row * block_row_bytes + column * block_column_bytes, block_row_bytes,
                  out + column * out_column_bytes + row * out_row_bytes, out_row_bytes, rows - row, size);
    }
}
