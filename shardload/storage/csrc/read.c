/* Reading many byte ranges from one file, so that threads do not queue for the GIL between reads. */
#include "module.h"

#include <errno.h>
#include <pthread.h>

#include "reading.h"

/* A row of a table of reads; see core/batch.py. A negative destination is the staging buffer. */
typedef struct {
    int64_t file, offset, length, destination, target;
} Read;

typedef struct {
    int descriptor;
    const Read *reads;
    int64_t count;
    uint8_t *staging;
    const int64_t *addresses;
} Batch;

/* A status is 0, an errno, or END_OF_FILE. */
enum { END_OF_FILE = -1 };
enum { MOST_READERS = 32, LEAST_SHARE_BYTES = 1 << 20 };

/* One reader's part of a batch: the bytes from `first` to `stop` of all its ranges, laid end to end. */
typedef struct {
    const Batch *batch;
    DirectFile direct;
    int64_t first, stop;
    int status;
} Share;

/* This uses the span up. */
static int read_buffered(int descriptor, Span *span) {
    struct iovec *part = span->parts, *const end = part + span->count;
    while (part < end) {
        ssize_t got = preadv(descriptor, part, (int)(end - part), span->offset);
        if (got == 0) return END_OF_FILE;
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return errno;
        span->offset += got;
        for (; part < end && (size_t)got >= part->iov_len; part++) got -= (ssize_t)part->iov_len;
        if (part < end) *part = (struct iovec){(uint8_t *)part->iov_base + got, part->iov_len - (size_t)got};
    }
    return 0;
}

/* Read the span, and empty it. Whatever fails as a direct read is tried as a buffered one, which says what is wrong. */
static int read_span(const Share *share, Span *span) {
    const int descriptor = share->batch->descriptor;
    const bool is_direct = share->direct.descriptor >= 0 && is_cold(descriptor, span->offset, span->length);
    const int status = is_direct && read_directly(&share->direct, span) ? 0 : read_buffered(descriptor, span);
    span->length = span->count = 0;
    return status;
}

static bool can_extend(const Span *span, int64_t offset) {
    return offset == span->offset + span->length && span->count < MOST_PARTS && span->length < MOST_SPAN_BYTES;
}

/* Reads that follow each other in the file are made as one span. */
static int read_share(const Share *share) {
    const Batch *batch = share->batch;
    Span span;
    span.offset = span.length = span.count = 0;
    int64_t before = 0;
    for (const Read *read = batch->reads; before < share->stop; before += read++->length) {
        uint8_t *memory = batch->staging;
        if (read->destination >= 0) memory = (uint8_t *)(intptr_t)batch->addresses[read->destination];
        const int64_t stop = min64(read->length, share->stop - before);
        for (int64_t at = share->first > before ? share->first - before : 0; at < stop;) {
            if (!can_extend(&span, read->offset + at)) {
                const int status = read_span(share, &span);
                if (status) return status;
                span.offset = read->offset + at;
            }
            const int64_t length = min64(stop - at, MOST_SPAN_BYTES - span.length);
            span.parts[span.count++] = (struct iovec){memory + read->target + at, (size_t)length};
            span.length += length;
            at += length;
        }
    }
    return read_span(share, &span);
}

static void *run_reader(void *argument) {
    Share *share = argument;
    share->status = read_share(share);
    return NULL;
}

/* Each reader gets an equal part of the bytes, and of the bounce buffer. */
static int read_batch(const Batch *batch, DirectFile direct, int64_t readers) {
    int64_t total = 0;
    for (int64_t i = 0; i < batch->count; i++) total += batch->reads[i].length;
    readers = min64(min64(readers, MOST_READERS), total / LEAST_SHARE_BYTES + 1);
    direct.bounce_bytes = direct.bounce_bytes / readers / direct.block * direct.block;
    Share shares[MOST_READERS];
    pthread_t threads[MOST_READERS];
    bool started[MOST_READERS];
    for (int64_t i = readers - 1; i >= 0; i--) {
        shares[i] = (Share){batch, direct, total * i / readers, total * (i + 1) / readers, 0};
        shares[i].direct.bounce += i * direct.bounce_bytes;
        started[i] = i > 0 && pthread_create(&threads[i], NULL, run_reader, &shares[i]) == 0;
        if (!started[i]) run_reader(&shares[i]);
    }
    int status = 0;
    for (int64_t i = 0; i < readers; i++) {
        if (started[i]) pthread_join(threads[i], NULL);
        if (!status) status = shares[i].status;
    }
    return status;
}

static PyObject *read_file(PyObject *module, PyObject *args) {
    (void)module;
    int descriptor, direct_descriptor = -1, status;
    long long staging, readers, block = 1, memory_alignment = 1, bounce = 0, bounce_bytes = 0;
    Py_buffer reads, addresses;
    if (!PyArg_ParseTuple(args, "iy*Ly*L|(iLL)LL", &descriptor, &reads, &staging, &addresses, &readers,
                          &direct_descriptor, &block, &memory_alignment, &bounce, &bounce_bytes))
        return NULL;
    const int64_t count = reads.len / (Py_ssize_t)sizeof(Read);
    const Batch batch = {descriptor, reads.buf, count, (uint8_t *)(intptr_t)staging, addresses.buf};
    const DirectFile direct = {direct_descriptor, block, memory_alignment, (uint8_t *)(intptr_t)bounce, bounce_bytes};
    Py_BEGIN_ALLOW_THREADS
    status = read_batch(&batch, direct, readers);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&reads);
    PyBuffer_Release(&addresses);
    if (status == 0) Py_RETURN_NONE;
    if (status == END_OF_FILE) {
        PyErr_SetNone(PyExc_EOFError);
        return NULL;
    }
    errno = status;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *direct_alignment(PyObject *module, PyObject *args) {
    (void)module;
    DirectFile file;
    if (!PyArg_ParseTuple(args, "i", &file.descriptor)) return NULL;
    if (!find_alignment(&file)) Py_RETURN_NONE;
    return Py_BuildValue("LL", (long long)file.block, (long long)file.memory_alignment);
}

static PyObject *range_is_cold(PyObject *module, PyObject *args) {
    (void)module;
    int descriptor;
    long long offset, length;
    if (!PyArg_ParseTuple(args, "iLL", &descriptor, &offset, &length)) return NULL;
    return PyBool_FromLong(is_cold(descriptor, offset, length));
}

PyMethodDef read_methods[] = {
    {"read", read_file, METH_VARARGS, "read(descriptor, reads, staging, addresses, readers[, direct, bounce, nbytes])"},
    {"direct_alignment", direct_alignment, METH_VARARGS, "direct_alignment(descriptor) -> (block, memory) or None"},
    {"is_cold", range_is_cold, METH_VARARGS, "is_cold(descriptor, offset, length) -> bool"},
    {NULL, NULL, 0, NULL},
};
