/* The quantizer's functions in the Python module. */
#include "module.h"
#include "quantizer.h"

#ifdef HAS_AVX2_KERNEL
#define BEST_VARIANT(name, instructions) ((instructions) >= WITH_AVX2 && has_avx2 && __builtin_cpu_supports("fma") ? name##_avx2 : name)
#else
#define BEST_VARIANT(name, instructions) name
#endif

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
    BEST_VARIANT(round_rows, grid.instructions)(&grid, NULL, sums);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("dddd", sums[0], sums[1], sums[2], sums[3]);
}

static PyObject *extremes(PyObject *module, PyObject *args) {
    (void)module;
    Grid grid;
    long long lows, highs;
    if (!PyArg_ParseTuple(args, "O&LL", as_grid, &grid, &lows, &highs)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    BEST_VARIANT(find_extremes, grid.instructions)(&grid, (uint32_t *)(intptr_t)lows, (uint32_t *)(intptr_t)highs);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *survey(PyObject *module, PyObject *args) {
    (void)module;
    Grid grid;
    long long sums;
    if (!PyArg_ParseTuple(args, "O&L", as_grid, &grid, &sums)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    BEST_VARIANT(round_rows, grid.instructions)(&grid, (int64_t *)(intptr_t)sums, NULL);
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
    BEST_VARIANT(try_grids, grid.instructions)(&grid, &trials);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static int as_tile(PyObject *bytes, void *tile) {
    if (PyBytes_Size(bytes) != sizeof(Tile)) return PyErr_SetString(PyExc_ValueError, "no Tile"), 0;
    return memcpy(tile, PyBytes_AsString(bytes), sizeof(Tile)), 1;
}

static int as_address(PyObject *number, void *pointer) {
    void *address = PyLong_AsVoidPtr(number);
    return memcpy(pointer, &address, sizeof address), address || !PyErr_Occurred();
}

static PyObject *fit(PyObject *module, PyObject *args) {
    (void)module;
    Tile tile;
    int adds_sums;
    double sums[SUMS] = {0};
    enum Fit outcome;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&p", as_tile, &tile, as_address, &tile.grid.values, as_address, &tile.reference,
                          as_address, &tile.grid.release, as_address, &tile.grid.out, as_address, &tile.scales,
                          as_address, &tile.zeros, &adds_sums))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    outcome = BEST_VARIANT(fit_tile, tile.grid.instructions)(&tile, adds_sums ? sums : NULL);
    Py_END_ALLOW_THREADS
    if (outcome == OUT_OF_MEMORY) return PyErr_NoMemory();
    if (outcome == UNUSUAL) Py_RETURN_NONE;
    return Py_BuildValue("dddd", sums[0], sums[1], sums[2], sums[3]);
}

static PyObject *all_finite(PyObject *module, PyObject *args) {
    (void)module;
    long long floats, bytes;
    unsigned exponents;
    int instructions, outcome;
    if (!PyArg_ParseTuple(args, "LLIi", &floats, &bytes, &exponents, &instructions)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    outcome = BEST_VARIANT(is_finite, instructions)((const uint8_t *)(intptr_t)floats, bytes, exponents);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(outcome);
}

PyMethodDef quantizer_methods[] = {
    {"all_finite", all_finite, METH_VARARGS, "all_finite(address, bytes, exponents, instructions) -> bool"},
    {"fit", fit, METH_VARARGS, "fit(tile, values, reference, release, codes, scales, zeros, adds_sums) -> sums or None"},
    {"encode", encode, METH_VARARGS, "encode(grid) -> (squared error, squared size, kept, squared change)"},
    {"extremes", extremes, METH_VARARGS, "extremes(grid, lows, highs)"},
    {"run_trials", run_trials, METH_VARARGS, "run_trials(grid, trials)"},
    {"survey", survey, METH_VARARGS, "survey(grid, sums)"},
    {NULL, NULL, 0, NULL},
};
