/* The vector decoder: one pass from packed bytes to the destination. avx2.c and avx512.c each compile it. */

#define WORK strip, rows, first, stop, top, row_bytes
#define WORK_PARAMETERS const Strip *strip, int64_t rows, int64_t first, int64_t stop, uint8_t *top, int64_t row_bytes

enum { AHEAD = 4096 }; /* the destination is prefetched, by this many bytes */

#include "arithmetic.h"
#include "tables.h"

INLINE int decode_rows(WORK_PARAMETERS) {
    if (suits_tables(strip) && look_up_rows(WORK)) return 1;
    return !strip->key_count && compute_rows(WORK);
}
