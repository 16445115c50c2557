/* Reading a batch's byte ranges from one file, so that threads do not queue for the GIL between reads. */
#include "module.h"

#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#include "kernel.h"

/* A Read is a row of a program's reads; see schedule.py. `read_batch` returns 0, an errno, or END_OF_FILE. */
typedef struct {
    int64_t file, offset, length, destination, at;
} Read;
typedef struct {
    int descriptor;
    const Read *reads;
    int64_t count;
    uint8_t *staging;
    const int64_t *addresses;
} Batch;
enum { END_OF_FILE = -1 };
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

static int read_batch(const Batch *batch, int64_t readers) {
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

static PyObject *read_file(PyObject *module, PyObject *args) {
    (void)module;
    int descriptor, status;
    long long staging, readers;
    Py_buffer reads, addresses;
    if (!PyArg_ParseTuple(args, "iy*Ly*L", &descriptor, &reads, &staging, &addresses, &readers)) return NULL;
    const Batch batch = {descriptor, reads.buf, reads.len / (Py_ssize_t)sizeof(Read), (uint8_t *)(intptr_t)staging,
                         addresses.buf};
    Py_BEGIN_ALLOW_THREADS
    status = read_batch(&batch, readers);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&reads);
    PyBuffer_Release(&addresses);
    if (status == 0) Py_RETURN_NONE;
    errno = status;
    return status == END_OF_FILE ? (PyErr_SetNone(PyExc_EOFError), NULL) : PyErr_SetFromErrno(PyExc_OSError);
}

PyMethodDef read_methods[] = {
    {"read", read_file, METH_VARARGS, "read(descriptor, reads, staging, addresses, readers)"},
    {NULL, NULL, 0, NULL},
};
