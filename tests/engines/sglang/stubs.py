"""Stand-ins for SGLang's compiled kernels, and for the packages that only a GPU or some kinds of request need."""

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
    *("xgrammar", "soundfile", "blake3", "partial_json_parser", "jsonschema", "referencing", "dill"),
)

# These of SGLang's own modules call absent packages as they are imported. They are for images and tool calls.
_UNUSED = (
    "multimodal.exact_gpu_image_preprocess",
    "function_call.kimik3_structural_tag",
    "function_call.zyphra_xml_detector",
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


class _Hopper:
    def __getattr__(self, fact):
        return fact == "is_sm90"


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
    import_module("xgrammar").StructuralTag = dict  # it is the type of a field in SGLang's requests
    sys.modules |= {f"sglang.srt.{name}": _Module(name) for name in _UNUSED}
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
    floats = import_module("sglang.srt.layers.quantization.marlin_utils_fp4")
    for module in (gptq, packed, floats):
        module.gptq_marlin_repack = lambda b_q_weight, perm, size_k, size_n, num_bits: _tiled(b_q_weight, size_k)
    methods = import_module("sglang.srt.layers.quantization")
    methods.QUANTIZATION_METHODS["mxfp4"] = methods.Mxfp4Config
    methods.mxfp4.get_platform = _Hopper
    awq = import_module("sglang.srt.hardware_backend.gpu.quantization.awq_kernels")
    awq.awq_marlin_repack = lambda words, size_k, size_n, num_bits: _tiled(words, size_k)
    awq.awq_marlin_moe_repack = lambda words, perm, size_k, size_n, num_bits: _tiled(words, size_k)


def complete_forward_pass():
    """SGLang's own plain-torch paths run 16-bit weights. Under EP or attention replicas, they lack a little."""
    import_module("sglang.srt.platforms").current_platform.get_device = lambda index=None: "cpu"
    attention = import_module("sglang.srt.layers.attention.torch_native_backend").TorchNativeAttnBackend
    attention.get_cuda_graph_seq_len_fill_value = lambda backend: 1
    replicas = import_module("sglang.srt.layers.dp_attention")
    replicas.memcpy_func = replicas.memcpy_cpu
    groups = import_module("sglang.srt.distributed.parallel_state").GroupCoordinator
    groups.all_gather_into_tensor = groups._all_gather_into_tensor
    groups.reduce_scatter_tensor = groups._reduce_scatter_tensor
    import_module("sglang.srt.layers.moe.fused_moe_native").moe_forward_native = _own_experts


def _own_experts(layer, hidden, routing, config):
    """Another rank's experts have the id -1."""
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert, (gate_up, down) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        gate, up = (hidden.float() @ gate_up.float().T).chunk(2, -1)
        share = (routing.topk_weights * (routing.topk_ids == expert)).sum(-1, keepdim=True)
        total += share * ((torch.nn.functional.silu(gate) * up) @ down.float().T)
    return total.to(hidden.dtype)


def _tiled(words, inputs):
    return words.reshape(*words.shape[:-2], inputs // 16, -1).flip(-1)
