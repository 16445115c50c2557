/* Finding out whether bytes are in the page cache, without bringing them there.
 *
 * cachestat would need no mapping, but it is refused for the same files as mincore, and sees nothing through overlayfs.
 */
#define _GNU_SOURCE
#include "reading.h"

#ifdef __linux__
#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { LEAST_PAGE_BYTES = 4096, MOST_PAGES = MOST_SPAN_BYTES / LEAST_PAGE_BYTES + 1 };

/* Return how many of the pages are cached, or -1. The mapping is never touched, so a file that shrinks does no harm. */
static int64_t cached_pages(int descriptor, int64_t first, int64_t count, int64_t page_bytes) {
    const size_t nbytes = (size_t)(count * page_bytes);
    void *mapping = mmap(NULL, nbytes, PROT_NONE, MAP_SHARED, descriptor, first * page_bytes);
    if (mapping == MAP_FAILED) return -1;
    unsigned char flags[MOST_PAGES];
    int64_t cached = mincore(mapping, nbytes, flags) == 0 ? 0 : -1;
    for (int64_t page = 0; cached >= 0 && page < count; page++) cached += flags[page] & 1;
    munmap(mapping, nbytes);
    return cached;
}

/* Of a file that the user neither owns nor may write, mincore calls every page cached, even one far past the end. */
static bool mincore_is_honest(int descriptor, int64_t page_bytes) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) return false;
    return cached_pages(descriptor, (status.st_size + (1 << 30)) / page_bytes, 1, page_bytes) == 0;
}

/* Try to read one byte without waiting. That fetches its page, so the clock picks another each time. */
static bool read_would_wait(int descriptor, int64_t offset, int64_t length) {
#ifdef RWF_NOWAIT
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint8_t byte;
    const struct iovec into = {&byte, 1};
    return preadv2(descriptor, &into, 1, offset + now.tv_nsec % length, RWF_NOWAIT) < 0 && errno == EAGAIN;
#else
    return false;
#endif
}

bool is_cold(int descriptor, int64_t offset, int64_t length) {
    if (length <= 0) return false;
    const int64_t page_bytes = sysconf(_SC_PAGESIZE), first = offset / page_bytes;
    const int64_t count = min64((offset + length - 1) / page_bytes + 1 - first, MOST_PAGES);
    const int64_t cached = cached_pages(descriptor, first, count, page_bytes);
    if (cached >= 0 && cached < count) return 2 * cached <= count;
    return !mincore_is_honest(descriptor, page_bytes) && read_would_wait(descriptor, offset, length);
}
#else
bool is_cold(int descriptor, int64_t offset, int64_t length) { return false; }
#endif
