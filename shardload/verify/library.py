"""compressed-tensors' own config matching and decoder, for the files that it can read."""

from collections.abc import Sequence
from typing import Any

import torch
from compressed_tensors import __version__
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, is_preset_scheme
from compressed_tensors.utils.match import match_targets

from shardload.errors import ShardloadError
from shardload.verify import plain
from shardload.versions import has_version, release_of

_NAME = f"compressed-tensors {__version__}"
# Before 0.18, it takes no code to cross from one word to the next.
_READS_DENSE_PACKING = has_version("compressed-tensors", "0.18")
_HAS_MXFP6 = has_version("compressed-tensors", "0.20")
# Before 0.19, it guesses the strategy from the scales' shape: wrongly for ragged blocks, and not at all for stacks.
_FOLLOWS_STRATEGY = has_version("compressed-tensors", "0.19")
# Each version rejects some of the others' settings, and only these bear on the values.
_DECODING_SETTINGS = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure")
_LINEAR, _EMBEDDING = torch.nn.Linear(1, 1), torch.nn.Embedding(1, 1)


class Library:
    def __init__(self, settings: dict[str, Any], packed_shapes: dict[str, dict[str, list[int]]]) -> None:
        groups = {name: _for_decoding(name, group) for name, group in settings["config_groups"].items()}
        config = QuantizationConfig.model_validate({"config_groups": groups})
        self._schemes = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}
        shown = {self._shows_aligned(module, shapes) for module, shapes in packed_shapes.items()} - {None}
        self._aligned = True in shown if shown else _is_before_dense_packing(settings.get("version"))

    def decode(
        self, module: str, parts: dict[str, torch.Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[torch.Tensor, str | None]:
        """Return the values and the library's name. The name is None if the plain decoder was used instead."""
        scheme = self._scheme(module)
        args, codes = scheme.weights, parts.get("weight_packed", parts.get("weight"))
        if parts.get("weight_shape", torch.empty(0)).shape != (len(shape),):
            parts["weight_shape"] = torch.tensor(shape)
        for part in ("weight_scale", "weight_zero_point"):
            if args.strategy == "channel" and part in parts and parts[part].ndim == 1:
                parts[part] = parts[part][:, None]  # the library would spread it along the inputs
        shapes = {part: list(tensor.shape) for part, tensor in parts.items()}
        shapes["weight"] = parts["weight_shape"].tolist()
        words = codes is not None and codes.dtype == torch.int32
        has_odd_bits = words and 32 % args.num_bits != 0
        aligned = has_odd_bits and self._shows_aligned(module, shapes)
        aligned = self._aligned if aligned is None else aligned
        short_group = "group" in args.strategy and shapes["weight"][-1] % args.group_size
        old_zero = words and args.strategy in ("group", "channel") and _is(parts.get("weight_zero_point"), torch.int8)
        small_floats = args.type == "float" and (args.num_bits < 8 or parts["weight_scale"].dtype.itemsize == 1)
        misread = aligned or short_group or old_zero or "weight_g_idx" in parts
        too_new = (
            (not _READS_DENSE_PACKING and has_odd_bits)
            or (not _HAS_MXFP6 and small_floats and args.num_bits == 6)
            or (not _FOLLOWS_STRATEGY and (args.strategy == "block" or parts["weight_scale"].ndim > 2))
        )
        # The library gives small floats only as bfloat16.
        if misread or too_new or (small_floats and dtype != torch.bfloat16):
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
        """Return whether the stored sizes prove word-aligned packing, or None if they fit both packings."""
        bits = self._scheme(module).weights.num_bits
        for part, axis in (("weight_packed", -1), ("weight_zero_point", -2)):
            if len(shapes.get(part, ())) > 1:
                values, words = shapes["weight"][axis], shapes[part][axis]
                dense, aligned = -(-values * bits // 32), -(-values // (32 // bits))
                if dense != aligned and words in (dense, aligned):
                    return bool(words == aligned)
        return None


def _for_decoding(name: str, group: dict[str, Any] | list[str]) -> dict[str, Any] | list[str]:
    """Return a config group without the settings that decoding ignores. A list is the targets of a preset."""
    if isinstance(group, dict):
        weights = {key: setting for key, setting in (group.get("weights") or {}).items() if key in _DECODING_SETTINGS}
        weights["zp_dtype"] = torch.int8  # before 0.20, inferring it fails for 6-bit floats
        return {"targets": group["targets"], "weights": weights if group.get("weights") is not None else None}
    if not is_preset_scheme(name):
        raise ShardloadError(
            f"{_NAME} does not know the config's preset {name}, so it cannot verify this checkpoint. The MXFP6 and "
            "MXFP4XFP8 presets need compressed-tensors 0.20 or later."
        )
    return group


def _is(tensor: torch.Tensor | None, dtype: torch.dtype) -> bool:
    return tensor is not None and tensor.dtype == dtype


def _is_before_dense_packing(stated: str | None) -> bool:
    return () < release_of(str(stated)) <= (0, 17, 1)
