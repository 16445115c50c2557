/* What the decoders are given: a few rows, whose codes and factors the walk has made easy to read. */
#ifndef SHARDLOAD_STRIP_H
#define SHARDLOAD_STRIP_H

#include "kernel.h"

enum { STRIP_ROWS = 16 };

/* Consecutive columns of a few rows, with all that decodes them. */
typedef struct {
    const uint8_t *codes[STRIP_ROWS]; /* the code of column `codes_from`; the others follow, `pitch` bits apart */
    int64_t codes_from, kind, bits, pitch, high_first, divides;
    float book[16];         /* what the first sixteen codes stand for */
    int shifts[STRIP_ROWS]; /* if `in_words`, the bit of each word at which the row's code starts */
    const float *scales[STRIP_ROWS], *zeros[STRIP_ROWS]; /* column c has entry c / cell - first_cell */
    int64_t cell, first_cell;                            /* zeros include the codes' offset */
    const float *channel; /* NULL, or a further factor: column c has entry c - channel_from */
    int64_t channel_from, out_kind;

    /* If there are keys, each cell has a byte that chooses its scale, and `scales[0]` has one for each key. */
    const uint8_t *keys[STRIP_ROWS];
    int64_t first_key, key_count;
    void *tables;      /* room for the vector code's 256 tables */
    int follows_strip; /* with the same keys, whose tables are still there */
} Strip;

static inline int in_words(const Strip *strip) { return strip->kind == UINT && strip->pitch == 32; }

/* These have three bits of mantissa, so their first sixteen codes are the subnormals and the first binade. */
static inline int has_binades(int64_t kind) { return kind == E4M3 || kind == E2M3; }

/* Whether sixteen results for each cell give all of its values. */
static inline int suits_tables(const Strip *strip) {
    if (strip->channel || strip->out_kind == F32) return 0;
    if (has_binades(strip->kind)) return strip->out_kind == BF16 && strip->cell % 32 == 0;
    return strip->bits <= 4 && (strip->cell == 16 || strip->cell % 32 == 0);
}

/* The decoders write columns [first, stop) to `out`, contiguously. */
enum Status decode_portable(const Strip *strip, int64_t row, int64_t first, int64_t stop, uint8_t *out);
/* Both ends are multiples of 32, and the factors can give no infinity. They return 0 if the work must be redone. */
int decode_avx2(const Strip *strip, int64_t rows, int64_t first, int64_t stop, uint8_t *out, int64_t row_bytes);
int decode_avx512(const Strip *strip, int64_t rows, int64_t first, int64_t stop, uint8_t *out, int64_t row_bytes);

#endif
