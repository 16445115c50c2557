"""compressed-tensors' own config matching and decoder, for the files that it can read."""

import copy
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_targets
from packaging.version import InvalidVersion, Version

from shardload.verify import plain

_NAME = f"compressed-tensors {version('compressed-tensors')}"
_LINEAR, _EMBEDDING = torch.nn.Linear(1, 1), torch.nn.Embedding(1, 1)


class Library:
    def __init__(self, settings: dict[str, Any], packed_shapes: dict[str, dict[str, list[int]]]) -> None:
        groups = copy.deepcopy(settings["config_groups"])
        for group in groups.values():
            if isinstance(group, dict) and group.get("weights"):
                # Current releases reject the settings of g_idx and activations in older configs.
                group["weights"].pop("actorder", None)
                group.pop("input_activations", None)
        config = QuantizationConfig.model_validate({"config_groups": groups})
        self._schemes = {target: each for each in config.config_groups.values() for target in each.targets}
        shown = {self._shows_aligned(module, shapes) for module, shapes in packed_shapes.items()} - {None}
        self._aligned = True in shown if shown else _is_before_dense_packing(settings.get("version"))

    def decode(
        self, module: str, parts: dict[str, torch.Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[torch.Tensor, str | None]:
        """The values, and the library's name unless the plain decoder had to stand in."""
        scheme = self._scheme(module)
        args, codes = scheme.weights, parts.get("weight_packed", parts.get("weight"))
        if parts.get("weight_shape", torch.empty(0)).shape != (len(shape),):
            parts["weight_shape"] = torch.tensor(shape)
        for part in ("weight_scale", "weight_zero_point"):
            if args.strategy == "channel" and part in parts and parts[part].ndim == 1:
                parts[part] = parts[part][:, None]  # the library would spread it along the inputs
        shapes = {part: list(each.shape) for part, each in parts.items()}
        shapes["weight"] = parts["weight_shape"].tolist()
        words = codes is not None and codes.dtype == torch.int32
        aligned = words and 32 % args.num_bits != 0 and self._shows_aligned(module, shapes)
        aligned = self._aligned if aligned is None else aligned
        short_group = "group" in args.strategy and shapes["weight"][-1] % args.group_size
        old_zero = words and args.strategy in ("group", "channel") and _is(parts.get("weight_zero_point"), torch.int8)
        small_floats = args.type == "float" and (args.num_bits < 8 or parts["weight_scale"].dtype.itemsize == 1)
        # The library misreads or rejects the first four, and gives small floats only as bfloat16.
        if aligned or short_group or old_zero or "weight_g_idx" in parts or (small_floats and dtype != torch.bfloat16):
            return plain.compressed_tensors(parts, args, shapes["weight"], bool(aligned)), None
        if small_floats:
            family = "nvfp4" if "weight_global_scale" in parts else f"mxfp{args.num_bits}"
            kind = f"{family}{'-pack' if args.num_bits < 8 else ''}"
        else:
            kind = "pack" if words else "naive"
            parts["weight_scale"] = parts["weight_scale"].float()  # it computes in its scales' dtype
        compressor = BaseCompressor.get_value_from_registry(f"{kind}-quantized")
        return compressor.decompress(parts, scheme)["weight"], _NAME

    def _scheme(self, module: str) -> Any:
        stand_in = _EMBEDDING if "embed" in module.rpartition(".")[2] else _LINEAR
        return self._schemes[match_targets(module, stand_in, self._schemes)[0]]

    def _shows_aligned(self, module: str, shapes: dict[str, list[int]]) -> bool | None:
        """None where the stored sizes suit both packings."""
        bits = self._scheme(module).weights.num_bits
        for part, axis in (("weight_packed", -1), ("weight_zero_point", -2)):
            if len(shapes.get(part, ())) > 1:
                values, words = shapes["weight"][axis], shapes[part][axis]
                dense, aligned = -(-values * bits // 32), -(-values // (32 // bits))
                if dense != aligned and words in (dense, aligned):
                    return bool(words == aligned)
        return None


def _is(tensor: torch.Tensor | None, dtype: torch.dtype) -> bool:
    return tensor is not None and tensor.dtype == dtype


def _is_before_dense_packing(stated: str | None) -> bool:
    try:
        return Version(str(stated)) <= Version("0.17.1")
    except InvalidVersion:
        return False
