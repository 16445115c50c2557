/* Parsing a safetensors header. */
#include "module.h"

PyMethodDef header_methods[] = {
    {NULL, NULL, 0, NULL},
};
