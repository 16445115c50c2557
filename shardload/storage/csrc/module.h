/* What the files with Python's functions share. */
#ifndef SHARDLOAD_STORAGE_MODULE_H
#define SHARDLOAD_STORAGE_MODULE_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

extern PyMethodDef header_methods[], read_methods[];

#endif
