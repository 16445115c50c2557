/* Direct reads, which pass by the page cache. They must cover whole blocks of the file, and go to aligned memory.
 *
 * A block goes straight to its place if it lies within one part of the span, at an aligned address. Every other block
 * goes to the bounce buffer, from which the wanted bytes are copied. One system call reads both kinds.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>

#include "reading.h"

/* No disk in use has larger sectors, and a smaller read may make the file system or the disk do more work. */
enum { USUAL_BLOCK = 4096 };

typedef struct {
    uint8_t *to;
    const uint8_t *from;
    int64_t length;
} Copy;

/* One system call, which reads the blocks from `start` to `stop`. The span's bytes among them end at `wanted_stop`.
 * A part of the span adds at most three vectors and three copies: for its head, its middle and its tail. */
typedef struct {
    int64_t start, stop, wanted_stop, bounced_bytes;
    int vector_count, copy_count;
    struct iovec vectors[3 * MOST_PARTS];
    Copy copies[3 * MOST_PARTS];
} Request;

/* Before Linux 6.5, a fork could give the parent a copy of a page that the disk was still filling. So a fork waits for
 * the direct reads under way, and the gate holds back new ones. */
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t under_way = PTHREAD_RWLOCK_INITIALIZER;

static void before_fork(void) {
    pthread_mutex_lock(&gate);
    pthread_rwlock_wrlock(&under_way);
    pthread_rwlock_unlock(&under_way);
}

static void after_fork(void) { pthread_mutex_unlock(&gate); }

void guard_forks(void) { pthread_atfork(before_fork, after_fork, after_fork); }

bool find_alignment(DirectFile *file) {
    file->block = file->memory_alignment = USUAL_BLOCK;
#ifdef STATX_DIOALIGN
    struct statx status;
    if (statx(file->descriptor, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 && status.stx_mask & STATX_DIOALIGN) {
        if (!status.stx_dio_offset_align || !status.stx_dio_mem_align) return false;
        if (status.stx_dio_offset_align > USUAL_BLOCK) file->block = status.stx_dio_offset_align;
        file->memory_alignment = status.stx_dio_mem_align;
    }
#endif
    return true;
}

static void begin_request(Request *request, int64_t start) {
    request->start = request->stop = request->wanted_stop = start;
    request->bounced_bytes = request->vector_count = request->copy_count = 0;
}

/* Make the request, and begin the next where it ends. It may fall short only past the span, where the file may end. */
static bool send_request(const DirectFile *file, Request *request) {
    ssize_t got;
    pthread_mutex_lock(&gate);
    pthread_rwlock_rdlock(&under_way);
    pthread_mutex_unlock(&gate);
    do got = preadv(file->descriptor, request->vectors, request->vector_count, request->start);
    while (got < 0 && errno == EINTR);
    pthread_rwlock_unlock(&under_way);
    if (got < request->wanted_stop - request->start) return false;
    for (const Copy *copy = request->copies; copy < request->copies + request->copy_count; copy++)
        memcpy(copy->to, copy->from, (size_t)copy->length);
    begin_request(request, request->stop);
    return true;
}

static void add_blocks(Request *request, uint8_t *memory, int64_t length) {
    struct iovec *next = &request->vectors[request->vector_count];
    if (request->vector_count && (uint8_t *)next[-1].iov_base + next[-1].iov_len == memory) {
        next[-1].iov_len += (size_t)length;
    } else {
        *next = (struct iovec){memory, (size_t)length};
        request->vector_count++;
    }
    request->stop += length;
}

/* Add the first of the bytes that go from `offset` to `memory`. Return how many, or 0 if the bounce buffer is full. */
static int64_t add_bytes(const DirectFile *file, Request *request, int64_t offset, uint8_t *memory, int64_t length) {
    const int64_t block = file->block;
    const bool is_congruent = ((uintptr_t)memory - (uintptr_t)offset) % (uintptr_t)file->memory_alignment == 0;
    if (offset == request->stop && is_congruent && length >= block) {
        add_blocks(request, memory, length / block * block);
        return length / block * block;
    }
    if (offset >= request->stop) {
        const int64_t room = (file->bounce_bytes - request->bounced_bytes) / block;
        const int64_t wanted = is_congruent ? 1 : (offset + length - request->stop + block - 1) / block;
        if (!room) return 0;
        add_blocks(request, file->bounce + request->bounced_bytes, min64(wanted, room) * block);
        request->bounced_bytes += min64(wanted, room) * block;
    }
    /* The request now ends with bounced blocks, and `offset` is among them. */
    const int64_t bytes_left = request->stop - offset;
    const Copy copy = {memory, file->bounce + request->bounced_bytes - bytes_left, min64(length, bytes_left)};
    request->copies[request->copy_count++] = copy;
    return copy.length;
}

bool read_directly(const DirectFile *file, const Span *span) {
    if (file->bounce_bytes < file->block) return false;
    Request request;
    int64_t offset = span->offset;
    begin_request(&request, offset / file->block * file->block);
    for (const struct iovec *part = span->parts; part < span->parts + span->count; part++) {
        const int64_t length = (int64_t)part->iov_len;
        for (int64_t done = 0; done < length;) {
            const int64_t added = add_bytes(file, &request, offset, (uint8_t *)part->iov_base + done, length - done);
            done += added;
            offset += added;
            request.wanted_stop = offset;
            if (!added && !send_request(file, &request)) return false;
        }
    }
    return send_request(file, &request);
}
