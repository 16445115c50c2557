"""The keywords of transformers' `from_pretrained`: which part of a load each belongs to, or why it cannot apply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardload import devices
from shardload.core.destinations import Device
from shardload.errors import LayoutError, as_flag
from shardload.families.config import FLOAT_DTYPES
from shardload.storage.directories import Access

_LAYOUT = "Pass a shardload.Layout instead"
_ONE_DEVICE = "A rank holds its share on one device. Pass `device`, and divide the model among ranks with a Layout"
_KERNELS = "Call model.set_use_kernels(True) afterwards"
_ADAPTERS = "Give the adapter's folder as the source, or load the base model and then the adapter with peft"
_REFUSED = {
    "quantization_config": "The checkpoint's own config says how it is stored. Pass packed=True to keep its experts so",
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), "Export the model in that format, and pass packed=True"),
    **dict.fromkeys(("tp", "ep", "pp", "etp", "tp_plan", "tp_size", "distributed_config", "device_mesh"), _LAYOUT),
    **dict.fromkeys(("max_memory", "offload_folder", "offload_buffers"), _ONE_DEVICE),
    **dict.fromkeys(("use_kernels", "kernel_config", "kernels_mode", "allow_all_kernels"), _KERNELS),
    **dict.fromkeys(("adapter_kwargs", "adapter_name"), _ADAPTERS),
    **dict.fromkeys(("gguf_file", "from_tf", "from_flax"), "Only safetensors files and DCP folders are read"),
    "state_dict": "Pass from_tensors(state_dict, config) as the source",
    "key_mapping": "Rename the tensors, and pass from_tensors(state_dict, config) as the source",
    "variant": "Give the path of that variant's index or file as the source",
    "proxies": "Set the HTTPS_PROXY environment variable instead",
    "force_download": "Remove the model from the cache instead",
    "fusion_config": "Modules are not fused here. Leave it out",
}
"""Each is accepted while it is None, False or empty."""
_ACCESS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "storage_options", "cache")
_NO_EFFECT = (
    *("low_cpu_mem_usage", "weights_only", "disable_mmap", "offload_state_dict", "tqdm_class", "resume_download"),
    *("mirror", "_fast_init", "_from_auto", "_from_pipeline", "_commit_hash"),
)
"""A load is already lean, unpickles no code, and maps no file."""
_AUTOMATIC_MAPS = {"auto", "balanced", "balanced_low_0", "sequential"}


@dataclass(frozen=True)
class ModelOptions:
    """What to build, where that differs from what the checkpoint's config says."""

    model_class: Any = None
    config: Any = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Settings of the config, or arguments of the model's constructor."""
    generation_config: Any = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Keywords:
    model: ModelOptions
    dtype: torch.dtype | None
    device: Device
    access: Access = field(default_factory=Access)
    ignore_mismatched_sizes: bool = False
    output_loading_info: bool = False


def parse_keywords(given: Mapping[str, Any], dtype: Any, device: Device, model_class: Any, trusts: bool) -> Keywords:
    rest = {key: value for key, value in given.items() if key not in _NO_EFFECT}
    for key, advice in _REFUSED.items():
        if rest.pop(key, None) not in (None, False, {}, ""):
            raise LayoutError(f"from_pretrained cannot honour `{key}`. {advice}.")
    if rest.pop("use_safetensors", None) is False:
        raise LayoutError("from_pretrained cannot honour `use_safetensors=False`. It reads no .bin files.")
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise LayoutError(f"`model_class` must be one of transformers' model or Auto classes, not {model_class!r}.")
    older_dtype, device_map = rest.pop("torch_dtype", None), rest.pop("device_map", None)
    access = Access(**{key: rest.pop(key) for key in _ACCESS if key in rest}, spare_config=rest.get("config"))
    if access.revision == "main":  # scripts pass it with paths too
        access = access._replace(revision=None)
    flags = {key: as_flag(key, rest.pop(key, None)) for key in ("ignore_mismatched_sizes", "output_loading_info")}
    config, generation_config = rest.pop("config", None), rest.pop("generation_config", None)
    model = ModelOptions(model_class, config, rest, generation_config, bool(trusts))
    dtype = older_dtype if dtype is None else dtype
    return Keywords(model, _dtype(dtype), _device(device, device_map), access, **flags)


def _dtype(given: Any) -> Any:
    if given == "auto":
        return None
    if isinstance(given, str):
        return FLOAT_DTYPES.get(given.removeprefix("torch."), given)
    return given


def _device(device: Device, device_map: Any) -> Device:
    if device_map is None:
        return device
    places = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    if places <= _AUTOMATIC_MAPS and devices.count() <= 1:
        return device
    if len(places) != 1 or places & {*_AUTOMATIC_MAPS, "disk", "meta"}:
        raise LayoutError(f"from_pretrained cannot honour `device_map={device_map!r}`. {_ONE_DEVICE}.")
    if device is not None and {str(device)} != set(map(str, places)):
        raise LayoutError(f"`device` is {device!r}, but `device_map` is {device_map!r}. Pass only one of them.")
    return places.pop()  # type: ignore[no-any-return]
