"""What an export will write: each weight's name, values and encoding, and the file that it goes in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.families.config import is_mistral_native
from shardload.formats.registry import with_quantization
from shardload.quantize.output import Output
from shardload.storage.directories import Directory
from shardload.storage.folder import CONFIG, CONSOLIDATED, NAMED_WEIGHTS, PARAMS
from shardload.storage.header import dtype_name

INCOMPLETE = (
    "Nothing is exported. Give the whole model: pass `group` if it is divided into stages. If its experts are packed, "
    "pass from_tensors the model itself, since they are not in its state dict."
)


class ExportPlan(NamedTuple):
    outputs: list[Output]
    documents: Mapping[str, Any]
    """The JSON files, by name."""
    side_files: Directory | None
    notes: list[str]
    """What to warn the caller of."""

    @property
    def stem(self) -> str:
        """How the names of its weight files begin."""
        return CONSOLIDATED if PARAMS in self.documents else "model"


def config_document(checkpoint: Checkpoint, dtype: torch.dtype, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the export's config, with this dtype and quantization_config, under the name of its file."""
    # Weights under Mistral's own names keep its own kind of config, since only that describes them.
    name = PARAMS if is_mistral_native(checkpoint.config) else CONFIG
    return {name: with_quantization(_with_dtype(checkpoint.config, dtype_name(dtype)), settings)}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return the config with `dtype` at the top, and in each sub-config that states one."""
    changed = {
        key: _with_dtype(setting, dtype) if _is_sub_config(setting) else setting for key, setting in config.items()
    }
    changed.pop(NAMED_WEIGHTS, None)  # it names the source's file
    stated_keys = [key for key in ("dtype", "torch_dtype") if key in config]
    return changed | dict.fromkeys(stated_keys or ["dtype"], dtype)


def _is_sub_config(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value and bool(value.keys() & {"dtype", "torch_dtype"})


def files_by_rank(outputs: list[Output], ranks: int, file_bytes: int, stem: str) -> list[dict[str, list[Output]]]:
    """Give each rank consecutive outputs with about as many elements, and divide those into named files.

    A file exceeds `file_bytes` only if a single weight does.
    """
    total = sum(output.elements for output in outputs) + 1
    done = 0
    files: list[tuple[int, list[Output]]] = []
    filled = 0
    for output in outputs:
        rank = (done + output.elements // 2) * ranks // total
        nbytes = sum(tensor.nbytes for tensor in output.tensors())
        if not files or files[-1][0] != rank or filled + nbytes > file_bytes:
            files.append((rank, []))
            filled = 0
        files[-1][1].append(output)
        done, filled = done + output.elements, filled + nbytes
    shares: list[dict[str, list[Output]]] = [{} for _ in range(ranks)]
    for number, (rank, members) in enumerate(files, start=1):
        name = f"{stem}-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else f"{stem}.safetensors"
        shares[rank][name] = members
    return shares
