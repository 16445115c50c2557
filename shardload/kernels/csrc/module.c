/* The Python module. It knows nothing of torch: destinations are addresses and strides. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <errno.h>
#include <stdlib.h>

#include "kernel.h"

#ifdef HAS_AVX2_KERNEL
#include <cpuid.h>

static int cpu_has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#else
static int cpu_has_avx2(void) { return 0; }
#endif

static int has_avx2;

static enum Status run_job(const Job *job, const Operation *op, int64_t address, const uint8_t *staging, int use_avx2,
                           Walk *walk) {
    const int64_t corner = op->op == REPACK ? 0 : job->place[0] * job->strides[0] + job->place[1] * job->strides[1];
    int64_t bases[ROLES];
    for (int role = 0; role < ROLES; role++) bases[role] = job->bases[op->fields[role].slot];
    const Task task = {op->fields, op->into, op->matrix_rows, op->matrix_columns, op->divides, op->global_divides,
                       op->nested_blocks, (float)op->factor, (float)job->scale_offset, op->arguments, job->place, bases,
                       {job->first[0], job->step[0], job->count[0], job->first[1], job->step[1], job->count[1],
                        address + job->offset + corner, job->strides[0], job->strides[1], op->out_kind, op->out_size}};
    switch (op->op) {
    case FILL: run_fill(&task); return OK;
    case COPY: run_copy(&task, staging, use_avx2); return OK;
    case REPACK: run_repack(&task, staging); return OK;
    case REGROUP: return run_regroup(&task, staging);
    default: return run_decode(&task, staging, use_avx2, walk);
    }
}

static PyObject *run(PyObject *module, PyObject *args) {
    (void)module;
    long long staging;
    Py_buffer operations, jobs, addresses;
    int use_avx2;
    if (!PyArg_ParseTuple(args, "Ly*y*y*p", &staging, &operations, &jobs, &addresses, &use_avx2)) return NULL;
    Walk *walk = new_walk();
    enum Status status = OK;
    Py_ssize_t done = 0;
    Py_BEGIN_ALLOW_THREADS
    for (; walk && done < jobs.len / (Py_ssize_t)sizeof(Job); done++) {
        const Job *job = (const Job *)jobs.buf + done;
        status = run_job(job, (const Operation *)operations.buf + job->operation,
                         ((const int64_t *)addresses.buf)[job->destination], (const uint8_t *)(intptr_t)staging,
                         use_avx2 && has_avx2, walk);
        if (status != OK) break;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&operations);
    PyBuffer_Release(&jobs);
    PyBuffer_Release(&addresses);
    if (!walk) return PyErr_NoMemory();
    free(walk);
    return Py_BuildValue("in", (int)status, done);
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

#define BEST_VARIANT(name) (grid.use_avx2 && has_avx2 ? name##_avx2 : name)

static int as_grid(PyObject *bytes, void *grid) {
    if (PyBytes_Size(bytes) != sizeof(Grid)) return PyErr_SetString(PyExc_ValueError, "no Grid"), 0;
    return memcpy(grid, PyBytes_AsString(bytes), sizeof(Grid)), 1;
}

static PyObject *encode(PyObject *module, PyObject *args) {
    (void)module;
    Grid grid;
    double sums[SUMS] = {0};
    if (!PyArg_ParseTuple(args, "O&", as_grid, &grid)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    BEST_VARIANT(encode_rows)(&grid, sums);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("dddd", sums[0], sums[1], sums[2], sums[3]);
}

static PyObject *extremes(PyObject *module, PyObject *args) {
    (void)module;
    Grid grid;
    long long lows, highs;
    if (!PyArg_ParseTuple(args, "O&LL", as_grid, &grid, &lows, &highs)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    BEST_VARIANT(find_extremes)(&grid, (uint32_t *)(intptr_t)lows, (uint32_t *)(intptr_t)highs);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *survey(PyObject *module, PyObject *args) {
    (void)module;
    Grid grid;
    long long sums;
    if (!PyArg_ParseTuple(args, "O&L", as_grid, &grid, &sums)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    BEST_VARIANT(survey_grid)(&grid, (int64_t *)(intptr_t)sums);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static int as_trials(PyObject *bytes, void *trials) {
    if (PyBytes_Size(bytes) != sizeof(Trials)) return PyErr_SetString(PyExc_ValueError, "no Trials"), 0;
    memcpy(trials, PyBytes_AsString(bytes), sizeof(Trials));
    return ((Trials *)trials)->count <= MOST_TRIALS || (PyErr_SetString(PyExc_ValueError, "too many trials"), 0);
}

static PyObject *run_trials(PyObject *module, PyObject *args) {
    (void)module;
    Grid grid;
    Trials trials;
    if (!PyArg_ParseTuple(args, "O&O&", as_grid, &grid, as_trials, &trials)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    BEST_VARIANT(try_grids)(&grid, &trials);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *compare(PyObject *module, PyObject *args) {
    (void)module;
    long long first, first_kind, second, second_kind, count;
    if (!PyArg_ParseTuple(args, "LLLLL", &first, &first_kind, &second, &second_kind, &count)) return NULL;
    const uint8_t *const stored[2] = {(const uint8_t *)(intptr_t)first, (const uint8_t *)(intptr_t)second};
    const int64_t kinds[2] = {first_kind, second_kind};
    Distance distance;
    Py_BEGIN_ALLOW_THREADS
    distance = compare_floats(stored, kinds, count);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("ddd", distance.squared_error, distance.squared_norm, distance.largest);
}

static PyMethodDef methods[] = {
    {"compare", compare, METH_VARARGS, "compare(a, kind, b, kind, count) -> (squared error, squared norm, largest)"},
    {"encode", encode, METH_VARARGS, "encode(grid) -> (squared error, squared size, kept, squared change)"},
    {"extremes", extremes, METH_VARARGS, "extremes(grid, lows, highs)"},
    {"read", read_file, METH_VARARGS, "read(descriptor, reads, staging, addresses, readers)"},
    {"run", run, METH_VARARGS, "run(staging, operations, jobs, addresses, use_avx2) -> (status, jobs done)"},
    {"run_trials", run_trials, METH_VARARGS, "run_trials(grid, trials)"},
    {"survey", survey, METH_VARARGS, "survey(grid, sums)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    init_tables();
    has_avx2 = cpu_has_avx2();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "HAS_AVX2", has_avx2) < 0 ||
                   PyModule_AddIntConstant(module, "OPERATION_BYTES", sizeof(Operation)) < 0 ||
                   PyModule_AddIntConstant(module, "JOB_BYTES", sizeof(Job)) < 0))
        Py_CLEAR(module);
    return module;
}
