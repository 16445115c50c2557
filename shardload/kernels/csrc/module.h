/* What the files with Python's functions share. They know nothing of torch: memory is addresses and strides. */
#ifndef SHARDLOAD_MODULE_H
#define SHARDLOAD_MODULE_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

extern int has_avx2;
extern PyMethodDef quantizer_methods[];

#endif
