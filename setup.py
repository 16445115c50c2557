"""Each `csrc` folder is built into the module `_native` beside it. The rest of the settings are in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

# Contraction into fused multiply-adds would change the bits.
FLAGS = ["-O3", "-std=c11", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi", "-pthread"]


def extension(folder: Path) -> Extension:
    return Extension(
        f"shardload.{folder.parent.name}._native",
        sources=sorted(map(str, folder.glob("*.c"))),
        depends=sorted(map(str, folder.glob("*.h"))),
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,
    )


setup(ext_modules=[extension(folder) for folder in sorted(Path("shardload").glob("*/csrc"))])
