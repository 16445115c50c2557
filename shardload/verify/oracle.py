"""Whole weights, read with the safetensors library and decoded without any of shardload's own code."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from shardload.verify import plain
from shardload.verify.folder import files_by_tensor, settings_in
from shardload.verify.store import StoredVersion
from shardload.versions import require

UNQUANTIZED, PLAIN = "safetensors", "the plain decoder"
_LIBRARY_METHODS = ("compressed-tensors", "sparseml", "")
_IMPLIED_METHODS = {"quant_algo": "modelopt", "qformat_weight": "fp8", "load_in_8bit": "bitsandbytes"}
_IMPLIED_METHODS |= {"zero_point": "awq", "w_bit": "awq", "bits": "gptq"}


class Oracle:
    def __init__(self, source: str, version: int | None = None) -> None:
        """With a `version`, the source is a store."""
        self._version = StoredVersion(Path(source), version) if version else None
        path = self._version.folder if self._version else Path(source)
        folder = path if path.is_dir() else path.parent
        self._files = files_by_tensor(path)
        self._settings = settings_in(folder, is_native="tok_embeddings.weight" in self._files)
        implied = next((method for key, method in _IMPLIED_METHODS.items() if key in self._settings), "")
        stated = self._settings.get("quant_method") or self._settings.get("quant_library") or implied
        method = str(stated).lower().replace("_", "-").removeprefix("intel/")
        self.method = "modelopt" if method.startswith("modelopt") else method
        is_bare = self._settings.get("quant_algo") == "MIXED_PRECISION" and not self._settings.get("quantized_layers")
        if is_bare and self.method in ("modelopt", "fp8") and not self._settings.get("moe_quant_algo"):
            self.method = "w4afp8"
        self.has_decoder = self.method in (*plain.BY_METHOD, *_LIBRARY_METHODS)
        self._library: Any = None

    def decode(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Tensor, str]:
        """Return the weight and the decoder's name. `shape` is used only where the files do not record one."""
        parts = self._parts(name)
        weight = parts.get("weight")
        is_float = weight is not None and weight.is_floating_point() and weight.dtype.itemsize > 1
        if weight is not None and (len(parts) == 1 or (is_float and "weight.absmax" not in parts)):
            return weight.to(dtype), UNQUANTIZED
        is_hybrid = self.method in ("gptq", "awq", "auto-round") and "qweight" not in parts
        is_table = "ngram_embedding" in name and parts.get("weight_scale", torch.empty(0)).numel() == 1
        if is_hybrid or is_table:
            return plain.hybrid_fp8(name, parts, self._settings).to(dtype), PLAIN
        codes = parts.get("weight_packed", weight)
        if codes is not None and codes.ndim == 3 and (name.endswith(".weight") or self.method != "modelopt"):
            experts = [self._expert(name, parts, expert, shape, dtype) for expert in range(len(codes))]
            return torch.stack([values for values, _ in experts]), experts[0][1]
        return self._matrix(name, parts, shape, dtype)

    def _expert(
        self, name: str, parts: plain.ReadParts, expert: int, shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[torch.Tensor, str]:
        """Decode one matrix of a stack. A part of two values has one for its gate and one for its up."""
        own = {part: tensor[expert] if tensor.shape[:1] == (shape[0],) else tensor for part, tensor in parts.items()}
        own.pop("weight_shape", None)
        if "gate_up" not in name or all(tensor.shape != (2,) for tensor in own.values()):
            return self._matrix(name, own, shape[1:], dtype)
        halves = ({part: tensor.chunk(2)[half] for part, tensor in own.items()} for half in range(2))
        (gate, decoder), (up, _) = (self._matrix(name, half, (shape[1] // 2, shape[2]), dtype) for half in halves)
        return torch.cat([gate, up]), decoder

    def _matrix(
        self, name: str, parts: plain.ReadParts, shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[torch.Tensor, str]:
        if (decode := plain.BY_METHOD.get("mxfp4" if "blocks" in parts else self.method)) is not None:
            return decode(name, parts, self._settings).to(dtype), PLAIN
        if self._library is None:
            require("compressed-tensors", "Verifying a compressed-tensors checkpoint")
            from shardload.verify.library import Library  # compressed-tensors takes seconds to import

            self._library = Library(self._settings, self._packed_shapes())
        values, decoder = self._library.decode(name.removesuffix(".weight"), parts, shape, dtype)
        return values.to(dtype), decoder or PLAIN

    def _parts(self, name: str) -> dict[str, torch.Tensor]:
        stem = _stem_of(name)
        names = {part: stem + part for part in plain.PARTS} | {"weight": name}
        if f"{name}_packed" in self._files and not name.endswith(".weight"):
            names = {part: stem + part.removeprefix("weight_") for part in plain.PARTS if part.startswith("weight_")}
        if names.get("weight_scale") not in self._files:  # the shards of a table share one
            names["weight_scale"] = re.sub(r"(?<=ngram_embedding)\.shard_\d+", "", stem) + "weight_scale"
        return {part: self._tensor(stored) for part, stored in names.items() if stored in self._files}

    def _tensor(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return self._version.brought_forward(name, tensor) if self._version else tensor

    def _packed_shapes(self) -> dict[str, dict[str, list[int]]]:
        """Return the true shape and the packed parts' shapes of each module that has a `weight_shape`."""
        found: dict[str, dict[str, list[int]]] = {}
        for name in self._files:
            if not name.endswith(".weight_shape"):
                continue
            shape = self._tensor(name).tolist()
            if len(shape) > 1:
                module = name.removesuffix(".weight_shape")
                found[module] = {}
                for part in ("weight_packed", "weight_zero_point"):
                    stored = f"{module}.{part}"
                    if stored in self._files:
                        found[module][part] = self._files[stored].get_slice(stored).get_shape()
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


def _stem_of(name: str) -> str:
    """Return how the names of a weight's parts begin."""
    if name.endswith(".weight"):
        return name.removesuffix("weight")
    return f"{name}." if name.endswith("_weight") else f"{name}_"
