"""Stand-ins for SGLang's compiled kernels, and for the packages that only a GPU or a running server needs."""

import re
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import torch

ABSENT = (
    *("sgl_kernel", "tvm_ffi", "torchvision", "gguf", "sentencepiece"),
    *("uvicorn", "blake3", "partial_json_parser", "jsonschema", "referencing", "dill"),
)


class _Unusable(type):
    """A name from an absent package. It can be imported and subclassed, but a call fails the test."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unusable(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **options):
        raise NotImplementedError(f"{cls.__name__} is not installed for these tests.")


class _Module(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unusable(f"{self.__name__}.{name}", (), {})


class _ScalarType(NamedTuple):
    name: str
    size_bits: int


class _ScalarTypes:
    """The kernels' number formats, such as uint4b8."""

    def __getattr__(self, name):
        if not (match := re.search(r"\d+", name)):
            raise AttributeError(name)
        return _ScalarType(name, int(match[0]))


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ABSENT else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def stub_packages():
    import_module("transformers.image_utils")  # so that transformers has already found torchvision absent
    import_module("transformers.modeling_utils")
    sys.meta_path.append(_Finder())
    vars(import_module("sgl_kernel.scalar_type")).update(ScalarType=_ScalarType, scalar_types=_ScalarTypes())


def stub_kernels():
    """Let SGLang choose Marlin's formats, as on a GPU. Its repacking keeps every word, so that a wrong one shows."""
    # On a CPU without AMX, SGLang takes its rotary kernel from vLLM.
    sys.modules |= {"vllm": ModuleType("vllm"), "vllm._custom_ops": _Module("vllm._custom_ops")}
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(multi_processor_count=1)
    marlin = import_module("sglang.srt.layers.quantization.marlin_utils")
    marlin._is_cuda, marlin.get_device_capability = True, torch.cuda.get_device_capability
    import_module("sglang.srt.layers.quantization.awq.awq")._is_cuda = True
    gptq = import_module("sglang.srt.hardware_backend.gpu.quantization.gptq_kernels")
    packed = import_module("sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16")
    gptq.gptq_marlin_repack = packed.gptq_marlin_repack = lambda words, perm, size_k, size_n, num_bits: _tiled(
        words, size_k
    )
    awq = import_module("sglang.srt.hardware_backend.gpu.quantization.awq_kernels")
    awq.awq_marlin_repack = lambda words, size_k, size_n, num_bits: _tiled(words, size_k)
    awq.awq_marlin_moe_repack = lambda words, perm, size_k, size_n, num_bits: _tiled(words, size_k)


def _tiled(words, inputs):
    return words.reshape(*words.shape[:-2], inputs // 16, -1).clone()
