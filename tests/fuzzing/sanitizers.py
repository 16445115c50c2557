"""Running this process with a C module built under AddressSanitizer and UBSan."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

_PACKAGE = Path(__file__).parents[2] / "shardload"
_FLAGS = (
    "-O1",
    "-Wno-psabi",
    "-g",
    "-std=c11",
    "-ffp-contract=off",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
)


def use_sanitized(package):
    """The sanitizer's library must load first, so the work is done by a second process."""
    if built := os.environ.get("SANITIZED_KERNEL"):
        spec = importlib.util.spec_from_file_location(f"shardload.{package}._native", built)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        return
    with tempfile.TemporaryDirectory() as folder:
        built, include = f"{folder}/_native.so", sysconfig.get_paths()["include"]
        sources = sorted((_PACKAGE / package / "csrc").glob("*.c"))
        subprocess.run(["gcc", "-shared", "-fPIC", *_FLAGS, f"-I{include}", *sources, "-o", built], check=True)
        names = (f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so.6"))
        libraries = " ".join(subprocess.check_output(["gcc", flag], text=True).strip() for flag in names)
        settings = {"SANITIZED_KERNEL": built, "LD_PRELOAD": libraries, "ASAN_OPTIONS": "detect_leaks=0"}
        settings["PYTHONMALLOC"] = "malloc"  # so that the ends of Python's own objects are watched too
        sys.exit(subprocess.run([sys.executable, *sys.orig_argv[1:]], env=os.environ | settings).returncode)
