/* The usual case of encode.c for AVX-512: bfloat16 in cells and rows of a multiple of 32, to codes of 4 or 8 bits. */
#include "kernel.h"

#ifdef HAS_AVX2_KERNEL
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f")))
#define INLINE static inline __attribute__((always_inline)) AVX512

typedef int32_t Ints __attribute__((vector_size(64)));

/* Returns the codes of 16 values, as `nearest` in encode.c does, and adds their squared errors and sizes to `sums`. */
INLINE Ints round_lanes(const Grid *grid, int is_float, __m512 value, __m512 scale, __m512 zero, __m512 sums[2]) {
    __m512 step = _mm512_max_ps(value / scale + zero, _mm512_set1_ps((float)grid->least));
    step = _mm512_min_ps(step, _mm512_set1_ps((float)grid->most));
    Ints code;
    if (is_float) {
        const int32_t first = 127 + (int32_t)grid->least_exponent, mantissa = (int32_t)grid->mantissa_bits;
        const Ints sign = (Ints)step & INT32_MIN, size = (Ints)step & INT32_MAX;
        const Ints binade = (Ints)_mm512_max_epi32((__m512i)(size & 0x7F800000), _mm512_set1_epi32(first << 23));
        const Ints lever = binade + ((23 - mantissa) << 23);
        const __m512 sum = (__m512)size + (__m512)lever;
        const Ints above = (Ints)_mm512_srlv_epi32((__m512i)(binade - (first << 23)), _mm512_set1_epi32(23 - mantissa));
        const Ints negative = (Ints)_mm512_srlv_epi32((__m512i)sign, _mm512_set1_epi32(32 - (int32_t)grid->bits));
        code = ((Ints)sum - lever + above) | negative, step = (__m512)((Ints)(sum - (__m512)lever) | sign);
    } else {
        step += 0x1.8p23f;
        code = ((Ints)step + (int32_t)grid->offset) & ((1 << grid->bits) - 1), step -= 0x1.8p23f;
    }
    const __m512 error = value - (step - zero) * scale;
    sums[0] = _mm512_fmadd_ps(error, error, sums[0]), sums[1] = _mm512_fmadd_ps(value, value, sums[1]);
    return code;
}

/* Each lane is loaded with two neighbouring values, so nothing has to be shuffled. */
INLINE void round_rows(const Grid *shared, int is_float, int bits, double sums[2]) {
    const Grid own = *shared, *grid = &own; /* so that no store can change it */
    const int64_t columns = grid->columns, width = grid->cell_columns, across = (columns - 1) / width + 1;
    const uint8_t *values = grid->values;
    for (int64_t row = 0; row < grid->rows; row++) {
        uint8_t *out = grid->out + row * grid->out_row_bytes;
        __m512 lanes[2] = {{0}, {0}};
        for (int64_t first = 0, at = row / grid->cell_rows * across; first < columns; first += width, at++) {
            const __m512 scale = _mm512_set1_ps(grid->scales[at]);
            const __m512 zero = _mm512_set1_ps(grid->zeros ? grid->zeros[at] : -0.0f);
            for (int64_t left = min64(width, columns - first); left; left -= 32, values += 64, out += 4 * bits) {
                const __m512i pairs = _mm512_loadu_si512(values);
                const Ints low = round_lanes(grid, is_float, (__m512)_mm512_slli_epi32(pairs, 16), scale, zero, lanes);
                const Ints high = round_lanes(grid, is_float, (__m512)((Ints)pairs & ~0xFFFF), scale, zero, lanes);
                const __m512i both = (__m512i)(low | high << bits);
                if (bits == 8) _mm256_storeu_si256((__m256i *)out, _mm512_cvtepi32_epi16(both));
                else _mm_storeu_si128((__m128i *)out, _mm512_cvtepi32_epi8(both));
            }
        }
        sums[0] += _mm512_reduce_add_ps(lanes[0]), sums[1] += _mm512_reduce_add_ps(lanes[1]);
    }
}

AVX512 int encode_avx512(const Grid *grid, double sums[2]) {
    const int64_t bits = grid->packs ? grid->bits : 8;
    if (grid->errors || grid->value_bytes != 2 || (grid->columns | grid->cell_columns) % 32) return 0;
    if (bits != 4 && bits != 8) return 0;
    EITHER_WAY(FLOAT, grid->mantissa_bits, EITHER_WAY(BYTES, bits == 8, round_rows(grid, FLOAT, BYTES ? 8 : 4, sums)))
    return 1;
}
#endif
