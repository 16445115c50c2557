/* What the quantizer measures before it picks a grid: each cell's range, and whether all values are finite. */
#include "lanes.h"

enum { AHEAD_BYTES = 4096, LINE_BYTES = 64, STREAMS = 4 };

/* As integers, positive floats are in order, and so are negative ones without their sign. A NaN beats any number. */
#define WIDEN_EXTREMES(Signed, Unsigned, shift)                                         \
    {                                                                                   \
        const Signed *run = (const Signed *)values;                                     \
        Signed high = 0;                                                                \
        Unsigned low = 0;                                                               \
        for (int64_t i = 0; i < count; i++)                                             \
            high = run[i] > high ? run[i] : high, low = (Unsigned)run[i] > low ? (Unsigned)run[i] : low; \
        *highest = (uint32_t)high << shift, *lowest = (uint32_t)low << shift;           \
    }

INLINED void extremes_of(const uint8_t *values, int64_t count, int is_wide, uint32_t *lowest, uint32_t *highest) {
#if defined(VECTOR) && LANES == 8
    if (!is_wide && count % PAIR == 0) { /* one instruction finds the least of eight, and so the greatest of their inverses */
        __m256i high = {0}, low = {0};
        for (int64_t i = 0; i < count; i += PAIR) {
            const __m256i halves = (__m256i)load_floats(values + 2 * i);
            high = _mm256_max_epi16(high, halves), low = _mm256_max_epu16(low, halves);
        }
        const __m256i inner = _mm256_permute2x128_si256(low, high, 0x21), outer = _mm256_blend_epi32(low, high, 0xF0);
        const __m256i inverses = ~_mm256_max_epu16(inner, outer);
        *lowest = ~(uint32_t)_mm_cvtsi128_si32(_mm_minpos_epu16(_mm256_castsi256_si128(inverses))) << 16;
        *highest = ~(uint32_t)_mm_cvtsi128_si32(_mm_minpos_epu16(_mm256_extracti128_si256(inverses, 1))) << 16;
        return;
    }
#endif
    if (is_wide) WIDEN_EXTREMES(int32_t, uint32_t, 0) else WIDEN_EXTREMES(int16_t, uint16_t, 16)
}

void VARIANT(find_extremes)(const Grid *shared, uint32_t *lows, uint32_t *highs) {
    const Grid own = *shared, *grid = &own; /* so that no store can change it */
    const int64_t across = cells_across(grid);
    const uint8_t *values = grid->values;
    for (int64_t row = 0; row < grid->rows; row++)
        for (int64_t first = 0, at = row / grid->cell_rows * across; first < grid->columns; first += grid->cell_columns, at++) {
            const int64_t count = min64(grid->cell_columns, grid->columns - first), bytes = count * grid->value_bytes;
            uint32_t highest, lowest;
            /* The hardware's own prefetching stops at each page. */
            for (int64_t i = 0; i < min64(bytes, AHEAD_BYTES); i += LINE_BYTES) __builtin_prefetch(values + AHEAD_BYTES + i);
            extremes_of(values, count, grid->value_bytes == 4, &lowest, &highest);
            lowest = lowest > 0x80000000 ? lowest : 0;
            highs[at] = highest > highs[at] ? highest : highs[at];
            lows[at] = lowest > lows[at] ? lowest : lows[at];
            values += bytes;
        }
}

/* Adding one to an exponent of all ones carries into the sign. Memory is quicker to read in several places at once. */
int VARIANT(is_finite)(const uint8_t *floats, int64_t bytes, uint32_t exponents) {
    const uint32_t ones = exponents & ~(exponents << 1), signs = exponents + ones;
    const int64_t stream_bytes = bytes / STREAMS / LINE_BYTES * LINE_BYTES;
    Words carries = {0};
    for (int64_t at = 0; at < stream_bytes; at += LINE_BYTES)
        for (int stream = 0; stream < STREAMS; stream++) {
            const uint8_t *line = floats + stream * stream_bytes + at;
            __builtin_prefetch(line + AHEAD_BYTES / STREAMS);
            for (int i = 0; i < LINE_BYTES; i += sizeof carries) carries |= ((Words)load_floats(line + i) & exponents) + ones;
        }
    for (int64_t at = STREAMS * stream_bytes; at < bytes; at += sizeof carries) {
        Words rest = {0};
        memcpy(&rest, floats + at, min64(sizeof rest, bytes - at));
        carries |= (rest & exponents) + ones;
    }
    return !any((carries & signs) != 0);
}
