/* The Python module, and the decoder's functions in it. */
#include "module.h"

#include <stdlib.h>

#include "kernel.h"

#ifdef HAS_AVX2_KERNEL
#include <cpuid.h>

static enum Instructions best_instructions(void) {
    unsigned a, b, c, d;
    if (!(__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C))) return ANY_CPU;
    return cpu_decodes_in_avx512() ? WITH_AVX512 : WITH_AVX2;
}
#else
static enum Instructions best_instructions(void) { return ANY_CPU; }
#endif

int has_avx2;
static enum Instructions best;

static enum Status run_job(const Job *job, const Operation *op, int64_t address, const uint8_t *staging,
                           enum Instructions instructions, Walk *walk) {
    const int64_t corner = op->op == REPACK ? 0 : job->place[0] * job->strides[0] + job->place[1] * job->strides[1];
    int64_t bases[ROLES];
    for (int role = 0; role < ROLES; role++) bases[role] = job->bases[op->fields[role].slot];
    const Task task = {op->fields, op->into, op->matrix_rows, op->matrix_columns, op->divides, op->global_divides,
                       op->nested_blocks, (float)op->factor, (float)job->scale_offset, op->arguments, job->place, bases,
                       {job->first[0], job->step[0], job->count[0], job->first[1], job->step[1], job->count[1],
                        address + job->offset + corner, job->strides[0], job->strides[1], op->out_kind, op->out_size}};
    switch (op->op) {
    case FILL: run_fill(&task); return OK;
    case COPY: run_copy(&task, staging, instructions >= WITH_AVX2); return OK;
    case REPACK: run_repack(&task, staging); return OK;
    case REGROUP: return run_regroup(&task, staging);
    default: return run_decode(&task, staging, instructions, walk);
    }
}

static PyObject *run(PyObject *module, PyObject *args) {
    (void)module;
    long long staging;
    Py_buffer operations, jobs, addresses;
    int instructions;
    if (!PyArg_ParseTuple(args, "Ly*y*y*i", &staging, &operations, &jobs, &addresses, &instructions)) return NULL;
    Walk *walk = new_walk();
    enum Status status = OK;
    Py_ssize_t done = 0;
    Py_BEGIN_ALLOW_THREADS
    for (; walk && done < jobs.len / (Py_ssize_t)sizeof(Job); done++) {
        const Job *job = (const Job *)jobs.buf + done;
        status = run_job(job, (const Operation *)operations.buf + job->operation,
                         ((const int64_t *)addresses.buf)[job->destination], (const uint8_t *)(intptr_t)staging,
                         min64(instructions, best), walk);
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
    {"run", run, METH_VARARGS, "run(staging, operations, jobs, addresses, instructions) -> (status, jobs done)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    init_tables();
    best = best_instructions(), has_avx2 = best >= WITH_AVX2;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, quantizer_methods) < 0 ||
                   PyModule_AddIntConstant(module, "BEST_INSTRUCTIONS", best) < 0 ||
                   PyModule_AddIntConstant(module, "OPERATION_BYTES", sizeof(Operation)) < 0 ||
                   PyModule_AddIntConstant(module, "JOB_BYTES", sizeof(Job)) < 0))
        Py_CLEAR(module);
    return module;
}
