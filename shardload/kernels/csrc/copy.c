/* The jobs that move whole elements: filling and copying. */
#include "kernel.h"

#define FOR_EACH_SIZE(size, ...)                              \
    switch (size) {                                           \
    case 1: { enum { SIZE = 1 }; __VA_ARGS__; } break;          \
    case 2: { enum { SIZE = 2 }; __VA_ARGS__; } break;          \
    case 4: { enum { SIZE = 4 }; __VA_ARGS__; } break;          \
    default: { enum { SIZE = 8 }; __VA_ARGS__; }                \
    }

VECTORISED void run_fill(const Task *task) {
    const Rectangle r = task->area;
    const int64_t value = task->arguments[0];
    for (int64_t i = 0; i < r.rows; i++) {
        uint8_t *out = row_of(&r, i);
        FOR_EACH_SIZE(r.out_size, EITHER_WAY(IS_DENSE, r.out_column_bytes == SIZE,
            const int64_t step = IS_DENSE ? SIZE : r.out_column_bytes;
            for (int64_t j = 0; j < r.columns; j++) memcpy(out + j * step, &value, SIZE)))
    }
}

/* Each stored element stands for a cell of the destination. */
static void repeat_elements(const Task *task, const uint8_t *staging) {
    const Rectangle r = task->area;
    const Field from = task->fields[CODES];
    int64_t offsets[CHUNK];
    for (int64_t done = 0; done < r.columns; done += CHUNK) {
        const int64_t count = min64(CHUNK, r.columns - done);
        for (int64_t j = 0; j < count; j++) offsets[j] = (r.first_column + done + j) / from.cell_columns * r.out_size;
        FOR_EACH_SIZE(r.out_size, for (int64_t i = 0; i < r.rows; i++) {
            const int64_t row = from.cell_rows == 1 ? r.first_row + i : (r.first_row + i) / from.cell_rows;
            const int64_t base = task->bases[CODES] + row * from.row_bytes;
            uint8_t *out = row_of(&r, i) + done * r.out_column_bytes;
            _Pragma("GCC unroll 4") for (int64_t j = 0; j < count; j++)
                memcpy(out + j * r.out_column_bytes, staging + (base + offsets[j]), SIZE);
        })
    }
}

void run_copy(const Task *task, const uint8_t *staging, int use_avx2) {
    const Rectangle r = task->area;
    const Field *from = &task->fields[CODES];
    const int64_t base = task->bases[CODES] + r.first_column * r.out_size;
    if (from->cell_rows != 1 || from->cell_columns != 1) {
        repeat_elements(task, staging);
        return;
    }
    /* Blocks of rows keep both sides of a transposition in cache. */
    for (int64_t i = 0; i < r.rows; i += BLOCK_ROWS)
        scatter(&r, staging + (base + (r.first_row + i * r.row_step) * from->row_bytes), r.row_step * from->row_bytes,
                min64(BLOCK_ROWS, r.rows - i), r.columns, row_of(&r, i), use_avx2);
}
