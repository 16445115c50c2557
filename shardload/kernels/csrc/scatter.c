/* Moving elements between matrices that are strided, transposed or subsampled. */
#include "kernel.h"

/* A tile is 16 bytes wide and twice as many elements high, so each row of its transpose has 32 bytes. */
#define TILE_PARAMETERS const uint8_t *from, int64_t from_step, uint8_t *to, int64_t to_step
#define PORTABLE_TILE(count, bits)                                  \
    static inline void portable_##count(TILE_PARAMETERS) {          \
        for (int j = 0; j < count; j++)                             \
            for (int i = 0; i < 2 * count; i++)                     \
                memcpy(to + j * to_step + i * (bits / 8), from + i * from_step + j * (bits / 8), bits / 8); \
    }

/* How many tiles follow each other in one direction, and how far apart they are. */
typedef struct { int64_t count, from_step, to_step; } TileRun;

#define EACH_TILE(tile)                                                                          \
    for (int64_t i = 0; i < outer.count; i++, from += outer.from_step, to += outer.to_step)      \
        for (int64_t j = 0; j < inner.count; j++)                                                \
            tile(from + j * inner.from_step, from_step, to + j * inner.to_step, to_step);
#define ALL_TILES(kind)                                                                          \
    static void kind##_tiles(TILE_PARAMETERS, TileRun outer, TileRun inner, int64_t size) {      \
        if (size == 1) EACH_TILE(kind##_16)                                                      \
        else if (size == 2) EACH_TILE(kind##_8)                                                  \
        else if (size == 4) EACH_TILE(kind##_4)                                                  \
    }

PORTABLE_TILE(16, 8)
PORTABLE_TILE(8, 16)
PORTABLE_TILE(4, 32)
ALL_TILES(portable)

#ifdef HAS_AVX2_KERNEL
#include <immintrin.h>

/* Interleaving the first half of the rows with the second, once for each bit of their count, transposes them. */
#define AVX2_TILE(count, bits)                                                                             \
    static inline __attribute__((always_inline, target("avx2"))) void avx2_##count(TILE_PARAMETERS) {      \
        __m256i rows[count], mixed[count];                                                                 \
        for (int i = 0; i < count; i++)                                                                    \
            rows[i] = _mm256_loadu2_m128i((const __m128i *)(from + (i + count) * from_step),               \
                                          (const __m128i *)(from + i * from_step));                        \
        _Pragma("GCC unroll 4") for (int round = 1; round < count; round *= 2) {                           \
            for (int i = 0; i < count / 2; i++) {                                                          \
                mixed[2 * i] = _mm256_unpacklo_epi##bits(rows[i], rows[i + count / 2]);                    \
                mixed[2 * i + 1] = _mm256_unpackhi_epi##bits(rows[i], rows[i + count / 2]);                \
            }                                                                                              \
            for (int i = 0; i < count; i++) rows[i] = mixed[i];                                            \
        }                                                                                                  \
        for (int i = 0; i < count; i++) _mm256_storeu_si256((__m256i *)(to + i * to_step), rows[i]);       \
    }

AVX2_TILE(16, 8)
AVX2_TILE(8, 16)
AVX2_TILE(4, 32)
__attribute__((target("avx2"))) ALL_TILES(avx2)
#else
#define avx2_tiles portable_tiles
#endif

static inline void copy_line(const uint8_t *from, int64_t from_step, uint8_t *to, int64_t to_step,
                             int64_t count, int64_t size) {
#define COPY_EACH(bytes) for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, bytes)
    if (from_step == size && to_step == size) memcpy(to, from, count * size);
    else if (size == 1) COPY_EACH(1);
    else if (size == 2) COPY_EACH(2);
    else if (size == 4) COPY_EACH(4);
    else COPY_EACH(size);
}

/* A call of memcpy costs more than a short row does. Such rows take moves of a fixed size, and the last overlaps. */
VECTORISED static void copy_rows(TILE_PARAMETERS, int64_t rows, int64_t bytes) {
#define COPY_ROWS(move)                                                                        \
    for (int64_t i = 0; i < rows; i++, from += from_step, to += to_step) {                     \
        memcpy(to, from, move);                                                                \
        for (int64_t at = move; move == 32 && at < bytes - move; at += move) memcpy(to + at, from + at, move); \
        memcpy(to + bytes - move, from + bytes - move, move);                                  \
    }
    if (from_step == bytes && to_step == bytes) memcpy(to, from, rows * bytes);
    else if (bytes > 256) copy_line(from, from_step, to, to_step, rows, bytes);
    else if (bytes >= 32) COPY_ROWS(32)
    else if (bytes >= 16) COPY_ROWS(16)
    else if (bytes >= 8) COPY_ROWS(8)
    else if (bytes >= 4) COPY_ROWS(4)
    else if (bytes >= 2) COPY_ROWS(2)
    else copy_line(from, from_step, to, to_step, rows, 1);
}

/* The side that is not in the cache should be walked along its rows. */
static void transpose_along(int along_target, TILE_PARAMETERS, int64_t rows, int64_t columns, int64_t size,
                            int use_avx2) {
    const int64_t tile = 16 / size;
    const TileRun down = {size <= 4 ? rows / (2 * tile) : 0, 2 * tile * from_step, 32};
    const TileRun across = {columns / tile, 16, tile * to_step};
    const TileRun outer = along_target ? across : down, inner = along_target ? down : across;
    (use_avx2 ? avx2_tiles : portable_tiles)(from, from_step, to, to_step, outer, inner, size);
    const int64_t tiled_rows = down.count * 2 * tile, tiled_columns = across.count * tile;
    for (int64_t j = tiled_rows == rows ? tiled_columns : 0; j < columns; j++) {
        const int64_t i = j < tiled_columns ? tiled_rows : 0;
        copy_line(from + i * from_step + j * size, from_step, to + j * to_step + i * size, size, rows - i, size);
    }
}

void transpose(TILE_PARAMETERS, int64_t rows, int64_t columns, int64_t size, int use_avx2) {
    transpose_along(0, from, from_step, to, to_step, rows, columns, size, use_avx2);
}

void scatter(const Rectangle *area, const uint8_t *block, int64_t block_row_bytes, int64_t rows, int64_t columns,
             uint8_t *out, int use_avx2) {
    const int64_t size = area->out_size, block_column_bytes = area->column_step * size;
    const int64_t row_bytes = area->out_row_bytes, column_bytes = area->out_column_bytes;
    if (column_bytes == size && area->column_step == 1)
        copy_rows(block, block_row_bytes, out, row_bytes, rows, columns * size);
    else if (rows == 1 || column_bytes <= row_bytes)
        for (int64_t i = 0; i < rows; i++)
            copy_line(block + i * block_row_bytes, block_column_bytes, out + i * row_bytes, column_bytes, columns, size);
    else if (row_bytes == size && area->column_step == 1)
        transpose_along(size > 1, block, block_row_bytes, out, column_bytes, rows, columns, size, use_avx2);
    else
        for (int64_t j = 0; j < columns; j++)
            copy_line(block + j * block_column_bytes, block_row_bytes, out + j * column_bytes, row_bytes, rows, size);
}
