"""The decoder, built so that its AVX-512 source runs on a CPU that has only AVX2.

It needs gcc and SIMDe's headers (Debian's libsimde-dev). It shows what the source computes, but not its speed, nor
that a compiler's AVX-512 code for it is right.
"""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

_KERNEL = Path(__file__).parents[3] / "shardload/kernels/csrc"
_DECODER = "avx2 codes compare copy decode factors field module portable repack scatter shuffled"
# Nothing is inlined or optimized, so that the build takes seconds.
_FLAGS = "-std=c11", "-O0", "-mavx2", "-mf16c", "-Dalways_inline=unused", "-Wno-psabi", "-fvisibility=hidden"


def has_simde():
    return subprocess.run(["gcc", "-E", "-"], input=b"#include <simde/hedley.h>", capture_output=True).returncode == 0


def build(folder, *flags):
    """Return the library, which has none of the quantizer's functions."""
    library, no_quantizer = folder / "_native.so", folder / "no_quantizer.c"
    no_quantizer.write_text('#include "module.h"\nPyMethodDef quantizer_methods[1];\n')
    sources = [
        Path(__file__).with_name("avx512.c"),
        no_quantizer,
        *(_KERNEL / f"{name}.c" for name in _DECODER.split()),
    ]
    includes = f"-I{_KERNEL}", f"-I{sysconfig.get_paths()['include']}"
    subprocess.run(["gcc", "-shared", "-fPIC", *_FLAGS, *flags, *includes, *sources, "-o", library], check=True)
    return library


def load(library):
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("emulated._native", library))
