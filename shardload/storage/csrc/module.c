/* The Python module. */
#include "module.h"

#include <pthread.h>

#include "reading.h"

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native"};

PyMODINIT_FUNC PyInit__native(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, header_methods) < 0 || PyModule_AddFunctions(module, read_methods) < 0))
        Py_CLEAR(module);
    return module;
}
