/* The quantizer's functions in the Python module. */
#include "module.h"
#include "quantizer.h"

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

PyMethodDef quantizer_methods[] = {
    {"encode", encode, METH_VARARGS, "encode(grid) -> (squared error, squared size, kept, squared change)"},
    {"extremes", extremes, METH_VARARGS, "extremes(grid, lows, highs)"},
    {"run_trials", run_trials, METH_VARARGS, "run_trials(grid, trials)"},
    {"survey", survey, METH_VARARGS, "survey(grid, sums)"},
    {NULL, NULL, 0, NULL},
};
