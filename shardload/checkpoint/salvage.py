"""What opening does in addition when it collects problems: it reports what is damaged, and goes on with the rest."""

import dataclasses
from collections.abc import Collection, Mapping

import torch

from shardload.checkpoint.completeness import check_complete
from shardload.checkpoint.expert_counts import count_experts
from shardload.checkpoint.extra_files import Headers
from shardload.checkpoint.sizes import check_sizes
from shardload.checkpoint.weight import Weight
from shardload.checkpoint.weight_table import WeightTable
from shardload.errors import Problems
from shardload.families.config import ModelConfig
from shardload.families.names import role_of
from shardload.formats.encoding import unquantized
from shardload.formats.parts import gather_parts
from shardload.storage.folder import Folder
from shardload.storage.header import StoredTensor, TensorInfo


class Salvage:
    """The sound part of a folder. Each fault is reported once, without the faults that follow from it."""

    def __init__(self, folder: Folder, headers: Headers, problems: Problems) -> None:
        """`headers` are those that could be read."""
        self._problems = problems
        index = folder.index or {}
        lost = {name for name, file in index.items() if name not in headers.get(file, ())}
        for name in sorted(lost):
            if index[name] in headers:
                problems.found.append(f"The index puts {name} in {index[name]}, which lacks it.")
        if lost:
            sound_index = {name: file for name, file in index.items() if name not in lost}
            folder = dataclasses.replace(folder, index=sound_index)
        self.folder = folder
        """The folder, with an index of only the tensors that were found."""
        self._lost = {name: TensorInfo(name, torch.float32, ()) for name in lost}
        self._knows_all_names = folder.has_file_list and (bool(index) or len(headers) == len(folder.names))
        self._weight_names: Collection[str] = ()

    def intact(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Return the tensors of the weights that have lost no part."""
        parts_by_weight = gather_parts({**tensors, **self._lost})
        self._weight_names = parts_by_weight.keys()
        intact = {}
        for parts in parts_by_weight.values():
            names = [part.name for part in parts.values()]
            if self._lost.keys().isdisjoint(names):
                intact.update({name: tensors[name] for name in names})
        return intact

    def check_whole(self, weights: Mapping[str, Weight], model: ModelConfig) -> None:
        """Report wrong sizes among the sound weights, and the layers, modules and experts that are absent."""
        check_sizes(weights.values(), model, self._problems)
        if not self._knows_all_names:
            return  # an unreadable file may hold anything
        present = dict(weights.items())
        for name in self._weight_names:
            if name not in weights:  # it has been reported as damaged
                present[name] = Weight(name, (), unquantized(torch.float32), {}, role_of(name, model.family))
        count_experts(WeightTable(present), model, self._problems)
        check_complete(present.values(), model, self._problems)
