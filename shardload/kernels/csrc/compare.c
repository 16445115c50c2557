/* How far two runs of floats are apart, in one pass over each. */
#include "kernel.h"

enum { STRETCH = 4096, LANES = 16 }; /* sums are kept in float32 only within a stretch, in lanes that vectorise */

static inline float value_at(const uint8_t *stored, int is_bf16, int64_t index) {
    return as_float(is_bf16 ? (uint32_t)load16(stored + 2 * index) << 16 : load32(stored + 4 * index));
}

/* Each side is BF16 or F32. */
VECTORISED static void add_stretch(const uint8_t *const sides[2], const int are_bf16[2], Distance *distance) {
    const uint8_t *restrict a = sides[0], *restrict b = sides[1];
    float errors[LANES] = {0}, norms[LANES] = {0};
    int32_t largest[LANES] = {0};
    EITHER_WAY(A_IS_BF16, are_bf16[0], EITHER_WAY(B_IS_BF16, are_bf16[1],
        for (int i = 0; i < STRETCH; i += LANES)
            _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
                const float value = value_at(a, A_IS_BF16, i + lane), change = value_at(b, B_IS_BF16, i + lane) - value;
                const int32_t size = as_bits(change) & 0x7FFFFFFF;
                errors[lane] += change * change, norms[lane] += value * value;
                largest[lane] = size > largest[lane] ? size : largest[lane];
            }))
    for (int lane = 0; lane < LANES; lane++) {
        distance->squared_error += errors[lane], distance->squared_norm += norms[lane];
        if (as_float(largest[lane]) > distance->largest) distance->largest = as_float(largest[lane]);
    }
}

Distance compare_floats(const uint8_t *const stored[2], const int64_t kinds[2], int64_t count) {
    Distance distance = {0, 0, 0};
    float values[2][STRETCH];
    for (int64_t done = 0; done < count; done += STRETCH) {
        const int64_t length = min64(STRETCH, count - done);
        const uint8_t *sides[2];
        int are_bf16[2];
        for (int side = 0; side < 2; side++) {
            sides[side] = stored[side] + done * (kinds[side] == F32 ? 4 : 2), are_bf16[side] = kinds[side] == BF16;
            if (kinds[side] != F16 && length == STRETCH) continue;
            to_floats(kinds[side], sides[side], length, 0, values[side]);
            memset(values[side] + length, 0, 4 * (STRETCH - length));
            sides[side] = (const uint8_t *)values[side], are_bf16[side] = 0;
        }
        add_stretch(sides, are_bf16, &distance);
    }
    return distance;
}
