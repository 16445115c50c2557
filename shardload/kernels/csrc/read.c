/* Reading a batch's byte ranges from one file, so that threads do not queue for the GIL between reads. */
#define _POSIX_C_SOURCE 200809L
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#include "kernel.h"

enum { MOST_READERS = 32, LEAST_SHARE_BYTES = 1 << 20 };

/* One reader's part: bytes [first, stop) of all the ranges, laid end to end. */
typedef struct {
    const Batch *batch;
    int64_t first, stop;
    int status;
} Share;

static void *read_share(void *argument) {
    Share *share = argument;
    const Batch *batch = share->batch;
    int64_t before = 0;
    for (const Read *read = batch->reads; before < share->stop; before += read++->length) {
        uint8_t *into = read->destination < 0 ? batch->staging : (uint8_t *)(intptr_t)batch->addresses[read->destination];
        const int64_t stop = min64(read->length, share->stop - before);
        for (int64_t at = share->first > before ? share->first - before : 0; at < stop;) {
            const ssize_t got = pread(batch->descriptor, into + read->at + at, (size_t)(stop - at), read->offset + at);
            if (got > 0) at += got;
            else if (got == 0 || errno != EINTR) return share->status = got ? errno : END_OF_FILE, NULL;
        }
    }
    return NULL;
}

int read_batch(const Batch *batch, int64_t readers) {
    int64_t total = 0;
    for (int64_t i = 0; i < batch->count; i++) total += batch->reads[i].length;
    readers = min64(min64(readers, MOST_READERS), total / LEAST_SHARE_BYTES + 1);
    Share shares[MOST_READERS];
    pthread_t threads[MOST_READERS];
    int started[MOST_READERS], status = 0;
    for (int64_t i = readers - 1; i >= 0; i--) {
        shares[i] = (Share){batch, total * i / readers, total * (i + 1) / readers, 0};
        started[i] = i && !pthread_create(&threads[i], NULL, read_share, &shares[i]);
        if (!started[i]) read_share(&shares[i]);
    }
    for (int64_t i = 0; i < readers; i++) {
        if (started[i]) pthread_join(threads[i], NULL);
        status = status ? status : shares[i].status;
    }
    return status;
}
