"""Folders that megatron-core saved, and stand-ins for the ranks that saved them. Megatron itself is not needed."""

import json
import os
import pickle
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.making import ROOT

_FOLDERS = [ROOT / "tests/megatron-checkpoints", *filter(None, [os.environ.get("SHARDLOAD_MEGATRON_CHECKPOINTS")])]
SAMPLES = {path.name: path for folder in _FOLDERS for path in sorted(Path(folder).iterdir()) if path.is_dir()}
SAMPLE = SAMPLES["qwen3_moe"]


def iteration_of(sample):
    (folder,) = sample.glob("megatron/iter_*")
    return folder


def config_of(sample):
    return json.loads((sample / "hf/config.json").read_text())


def expected_of(sample):
    return load_file(sample / "hf/model.safetensors")


def twin_with(sample, change, folder):
    """Write the Hugging Face twin, with `change` applied to every weight."""
    folder.mkdir()
    shutil.copyfile(sample / "hf/config.json", folder / "config.json")
    save_file({name: change(tensor) for name, tensor in expected_of(sample).items()}, folder / "model.safetensors")
    return folder


def saved_tensors(sample):
    """The global tensors, as torch's own reader gives them."""
    records = dcp.FileSystemReader(iteration_of(sample)).read_metadata().state_dict_metadata
    tensors = {}
    for key, record in records.items():
        if isinstance(record, dcp.TensorStorageMetadata):
            tensors[key] = torch.empty(record.size, dtype=record.properties.dtype)
    dcp.load(tensors, checkpoint_id=iteration_of(sample), no_dist=True)
    return tensors


@contextmanager
def edited_metadata(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    yield metadata
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@dataclass
class ShardedTensor:
    key: str
    data: torch.Tensor
    global_shape: tuple
    global_offset: tuple
    replica_id: tuple
    prepend_axis_num: int
    flattened_range: slice | None = None


@dataclass
class Factory:
    key: str
    data: torch.Tensor
    replica_id: tuple
    build: object


class Chunk(nn.Module):
    """It has one rank's parameters of one virtual stage, and describes them as Megatron did."""

    def __init__(self, rows, tensors):
        super().__init__()
        self.config, self._rows = SimpleNamespace(num_layers=None), {}
        for _, parameter, first_row, key, shape, offset, replica in rows:
            described = first_row, key, shape, tuple(tensors[key].shape), tuple(offset), tuple(replica)
            self._rows.setdefault(parameter.replace(".", "/"), []).append(described)
        for name, described in self._rows.items():
            parts = []
            for _, key, shape, _, offset, _ in described:
                sizes = [1] * (len(offset) - len(shape)) + shape
                box = tuple(slice(start, start + size) for start, size in zip(offset, sizes, strict=True))
                parts.append(tensors[key][box].reshape(shape))
            self.register_parameter(name, nn.Parameter(torch.cat(parts)))

    def sharded_state_dict(self):
        state = {"_extra_state": SimpleNamespace(key="a._extra_state", data=None, replica_id=0, global_offset=(0,))}
        for name, parameter in self.named_parameters():
            pieces = []
            for first_row, key, shape, whole, offset, replica in self._rows[name]:
                data = parameter if shape == list(parameter.shape) else parameter.detach()[first_row:][: shape[0]]
                pieces.append(ShardedTensor(key, data, whole, offset, replica, len(whole) - len(shape)))
            state[name] = Factory(key, parameter, replica, pieces.copy) if len(pieces) > 1 else pieces[0]
        return state


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


def chunks_of(sample, rank):
    """A rank's chunks, each wrapped twice as a trainer wraps it."""
    rows, tensors = json.loads((sample / "ranks.json").read_text())["ranks"][rank], saved_tensors(sample)
    names = dict.fromkeys(row[0] for row in rows)
    return [Wrapper(Wrapper(Chunk([row for row in rows if row[0] == name], tensors))) for name in names]


def state_dicts_of(chunks):
    return {f"model{number}": chunk.module.module.sharded_state_dict() for number, chunk in enumerate(chunks)}


def parameters_of(chunks):
    return dict(nn.ModuleList(chunks).named_parameters())
