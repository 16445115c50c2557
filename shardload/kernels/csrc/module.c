/* The Python module. It knows nothing of torch: destinations are addresses and strides. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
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

static PyObject *decode(PyObject *module, PyObject *args) {
    (void)module;
    Py_buffer staging, jobs;
    int use_avx2;
    if (!PyArg_ParseTuple(args, "y*y*p", &staging, &jobs, &use_avx2)) return NULL;
    Walk *walk = new_walk();
    enum Status status = OK;
    Py_ssize_t done = 0;
    Py_BEGIN_ALLOW_THREADS
    for (; walk && done < jobs.len / (Py_ssize_t)sizeof(Job); done++) {
        Job job;
        memcpy(&job, (const char *)jobs.buf + done * sizeof job, sizeof job);
        if ((status = run_job(&job, staging.buf, use_avx2 && has_avx2, walk)) != OK) break;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&staging);
    PyBuffer_Release(&jobs);
    if (!walk) return PyErr_NoMemory();
    free(walk);
    return Py_BuildValue("in", (int)status, done);
}

static PyObject *encode(PyObject *module, PyObject *args) {
    (void)module;
    long long values, scales, zeros, out, out_row_bytes, rows, columns, cell_rows, cell_columns, bits;
    if (!PyArg_ParseTuple(args, "LLLLLLLLLL", &values, &scales, &zeros, &out, &out_row_bytes, &rows, &columns,
                          &cell_rows, &cell_columns, &bits))
        return NULL;
    const Grid grid = {rows, columns, cell_rows, cell_columns, bits, (float *)(intptr_t)scales, (float *)(intptr_t)zeros};
    double sums[2] = {0, 0};
    Py_BEGIN_ALLOW_THREADS
    encode_rows(&grid, (float *)(intptr_t)values, (uint8_t *)(intptr_t)out, out_row_bytes, sums);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("dd", sums[0], sums[1]);
}

static PyMethodDef methods[] = {
    {"encode", encode, METH_VARARGS, "encode(*addresses, *sizes) -> (squared error, squared size)"},
    {"decode", decode, METH_VARARGS, "decode(staging, jobs, use_avx2) -> (status, jobs done)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    init_tables();
    has_avx2 = cpu_has_avx2();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "HAS_AVX2", has_avx2) < 0 ||
                   PyModule_AddIntConstant(module, "JOB_BYTES", sizeof(Job)) < 0))
        Py_CLEAR(module);
    return module;
}
