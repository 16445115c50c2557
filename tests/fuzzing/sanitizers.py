"""Running this process with the C kernel built under AddressSanitizer and UBSan."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

_SOURCES = sorted((Path(__file__).parents[2] / "shardload/kernels/csrc").glob("*.c"))
_FLAGS = (
    "-O1",
    "-Wno-psabi",
    "-g",
    "-std=c11",
    "-ffp-contract=off",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
)


def use_sanitized_kernel():
    """The sanitizer's library must load first, so the work is done by a second process."""
    if built := os.environ.get("SANITIZED_KERNEL"):
        spec = importlib.util.spec_from_file_location("shardload.kernels._native", built)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        return
    with tempfile.TemporaryDirectory() as folder:
        built, include = f"{folder}/_native.so", sysconfig.get_paths()["include"]
        subprocess.run(["gcc", "-shared", "-fPIC", *_FLAGS, f"-I{include}", *_SOURCES, "-o", built], check=True)
        names = (f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so.6"))
        libraries = " ".join(subprocess.check_output(["gcc", flag], text=True).strip() for flag in names)
        settings = {"SANITIZED_KERNEL": built, "LD_PRELOAD": libraries, "ASAN_OPTIONS": "detect_leaks=0"}
        sys.exit(subprocess.run([sys.executable, *sys.orig_argv[1:]], env=os.environ | settings).returncode)
