"""Whole weights, read with the safetensors library and decoded without any of shardload's own code."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from shardload.verify import plain
from shardload.versions import require

UNQUANTIZED, PLAIN = "safetensors", "the plain decoder"
_LIBRARY_METHODS = ("compressed-tensors", "sparseml", "")


class Oracle:
    def __init__(self, source: str) -> None:
        path = Path(source)
        folder = path if path.is_dir() else path.parent
        self._files = _files_by_tensor(path)
        config = _json(folder / "config.json")
        sections = (config, config.get("text_config") or {})
        found = (each.get(key) for each in sections for key in ("quantization_config", "compression_config"))
        side = _json(folder / "hf_quant_config.json").get("quantization", {})
        self._settings: dict[str, Any] = side | next(filter(None, found), {})
        stated = self._settings.get("quant_method") or self._settings.get("quant_library")
        method = str(stated or ("modelopt" if "quant_algo" in self._settings else "")).lower().replace("_", "-")
        self.method = "modelopt" if method.startswith("modelopt") else method
        self.has_decoder = self.method in (*plain.BY_METHOD, *_LIBRARY_METHODS)
        self._library: Any = None

    def decode(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Tensor, str]:
        """Return the weight and the decoder's name. `shape` is used only where the files do not record one."""
        parts = self._parts(name)
        weight = parts.get("weight")
        if weight is not None and (len(parts) == 1 or weight.dtype.itemsize > 1):
            return weight.to(dtype), UNQUANTIZED
        if (decode := plain.BY_METHOD.get(self.method)) is not None:
            return decode(name, parts, self._settings).to(dtype), PLAIN
        if self._library is None:
            require("compressed-tensors", "Verifying a compressed-tensors checkpoint")
            from shardload.verify.library import Library  # compressed-tensors takes seconds to import

            self._library = Library(self._settings, self._packed_shapes())
        values, decoder = self._library.decode(name.removesuffix(".weight"), parts, shape, dtype)
        return values.to(dtype), decoder or PLAIN

    def _parts(self, name: str) -> dict[str, torch.Tensor]:
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        names = {part: stem + part for part in plain.PARTS} | {"weight": name}
        return {part: self._files[each].get_tensor(each) for part, each in names.items() if each in self._files}

    def _packed_shapes(self) -> dict[str, dict[str, list[int]]]:
        """Return the true shape and the packed parts' shapes of each module that has a `weight_shape`."""
        found = {}
        for name in self._files:
            if name.endswith(".weight_shape") and len(shape := self._files[name].get_tensor(name).tolist()) > 1:
                module = name.removesuffix(".weight_shape")
                parts = {part: f"{module}.{part}" for part in ("weight_packed", "weight_zero_point")}
                stored = {part: each for part, each in parts.items() if each in self._files}
                found[module] = {part: self._files[each].get_slice(each).get_shape() for part, each in stored.items()}
                found[module]["weight"] = shape
        return found


def count_differences(tensor: torch.Tensor, whole: torch.Tensor, region: Sequence[Sequence[range]]) -> int:
    """Count the elements of a rank's tensor that differ from its region of `whole`. Padding must be zero."""
    for axis, runs in enumerate(region):
        whole = torch.cat([whole.narrow(axis, run.start, len(run)) for run in runs], dim=axis)
    expected = torch.zeros(tensor.shape, dtype=whole.dtype)
    expected[tuple(slice(size) for size in whole.shape)] = whole
    actual = tensor.cpu()
    return int(((actual != expected) & ((actual == actual) | (expected == expected))).sum())


def _json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _files_by_tensor(path: Path) -> Mapping[str, Any]:
    folder = path if path.is_dir() else path.parent
    entries = (
        [each for each in sorted(path.iterdir()) if each.name[0] != "." and each.exists()] if path.is_dir() else [path]
    )
    indexes = [each for each in entries if each.name.endswith(".safetensors.index.json")]
    if indexes:
        index = _json(min(indexes, key=lambda each: each.name != "model.safetensors.index.json"))["weight_map"]
        files = {file: safe_open(folder / file, "pt") for file in set(index.values())}
        return {name: files[file] for name, file in index.items()}
    opened = [safe_open(each, "pt") for each in entries if each.suffix == ".safetensors" or each == path]
    return {name: file for file in opened for name in file.keys()}  # noqa: SIM118 - it is no dict
