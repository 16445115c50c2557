/* Reading byte ranges of a file, through the page cache or past it. */
#ifndef SHARDLOAD_READING_H
#define SHARDLOAD_READING_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

enum { MOST_PARTS = 128, MOST_SPAN_BYTES = 16 << 20 };

/* Bytes that follow each other in a file, and the places in memory that they go to, in order. */
typedef struct {
    int64_t offset, length;
    int count;
    struct iovec parts[MOST_PARTS];
} Span;

/* A file that was opened with O_DIRECT, and one thread's bounce buffer, which is aligned to a block. */
typedef struct {
    int descriptor;
    int64_t block, memory_alignment;
    uint8_t *bounce;
    int64_t bounce_bytes;
} DirectFile;

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }

/* Whether most of the range is not in the page cache. Where the system does not tell, it counts as cached. */
bool is_cold(int descriptor, int64_t offset, int64_t length);
/* Set the file's block and memory alignment, or return false if it has no direct reads. */
bool find_alignment(DirectFile *file);
/* Return false if any read failed or fell short. No byte is written outside the span's parts and the bounce buffer. */
bool read_directly(const DirectFile *file, const Span *span);
void guard_forks(void);

#endif
