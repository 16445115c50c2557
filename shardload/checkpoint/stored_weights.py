"""The stored tensors of each weight, with the small ones read that describe it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardload.boxes import Shape
from shardload.checkpoint.authority import (
    NO_READER,
    Owners,
    is_complete_shape,
    read_for_all_ranks,
    read_spans,
    shape_in,
)
from shardload.checkpoint.like_experts import Repeats, Sampled, sampled
from shardload.checkpoint.weight_table import renumbered
from shardload.errors import CheckpointError
from shardload.families.family import Family
from shardload.families.names import role_of
from shardload.formats.method import QuantizationMethod
from shardload.formats.parts import gather_parts, is_doubtful
from shardload.ranks.communicator import Communicator
from shardload.storage.files import File
from shardload.storage.header import MOST_READ_BYTES, ReadTensor, StoredTensor
from shardload.storage.table import TensorTable

PartsByName = dict[str, StoredTensor]
"""A weight's stored tensors, by the names of its parts."""


class StatedShape(NamedTuple):
    shape: Shape
    readers: list[int]
    """The rank that read it, for each of the weights that this one stands for."""


class StoredWeights(NamedTuple):
    parts: dict[str, PartsByName]
    """By weight. The weights that a sample stands for are left out."""
    repeats: Mapping[str, Repeats]
    shapes: dict[str, StatedShape]
    """By weight, what its `weight_shape` says, if some rank has a complete one."""


def stored_weights(
    tensors: Mapping[str, StoredTensor], method: QuantizationMethod, family: Family, owners: Owners, comm: Communicator
) -> StoredWeights:
    """Group the tensors into weights. Every rank must call this.

    In a table, one expert stands for those that are stored like it, unless anything else tells them apart.
    """
    if isinstance(tensors, TensorTable) and not method.read_parts:
        samples = sampled(tensors, family)
        parts = gather_parts(samples.tensors)
        if _have_same_settings(parts, samples, method, family):
            shapes, are_alike = _read_shapes(parts, samples.repeats, owners, comm)
            if are_alike:
                return StoredWeights(parts, samples.repeats, shapes)
    parts = gather_parts(tensors)
    if method.read_parts:
        _read_small_parts(parts.values(), method.read_parts, owners, comm)
    shapes, _ = _read_shapes(parts, {}, owners, comm)
    return StoredWeights(parts, {}, shapes)


def _have_same_settings(
    parts_by_weight: Mapping[str, PartsByName], samples: Sampled, method: QuantizationMethod, family: Family
) -> bool:
    """Return whether the config treats each sample as it does the experts that it stands for."""
    for name, parts in parts_by_weight.items():
        tensor = next(iter(parts.values()))
        if tensor.name not in samples.repeats:
            continue
        if tensor.name == name and len(parts) == 1 and is_doubtful(name, tensor):
            return False  # a warning lists each of these
        experts = samples.repeats[tensor.name].experts
        if not method.tells_experts_apart:
            experts = _one_of_each_length(experts)
        names = renumbered(name, role_of(name, family).block, experts)
        if len(set(map(method.scheme_for, names))) > 1:
            return False
    return True


def _one_of_each_length(numbers: list[int]) -> list[int]:
    """Even a pattern that names no digit can count them. The numbers are in rising order."""
    lengths = range(len(str(numbers[0])), len(str(numbers[-1])))
    return [numbers[0], *(10**length for length in lengths)]


def _read_shapes(
    parts_by_weight: Mapping[str, PartsByName], repeats: Mapping[str, Repeats], owners: Owners, comm: Communicator
) -> tuple[dict[str, StatedShape], bool]:
    """Read every `weight_shape`. Return them, and whether those of like experts are all equal."""
    tensors: dict[str, tuple[StoredTensor, int]] = {}
    files: list[File] = []
    offsets: list[int] = []
    lengths: list[int] = []
    for name, parts in parts_by_weight.items():
        tensor = parts.get("weight_shape")
        if tensor and any(is_complete_shape(tensor.dtype, tensor.shape, axes) for axes in (2, 3)):
            places = repeats.get(tensor.name) or Repeats([], [tensor.file], [tensor.offset])
            tensors[name] = tensor, len(places.files)
            files += places.files
            offsets += places.offsets
            lengths += [tensor.nbytes] * len(places.files)
    data, all_readers = read_spans(files, offsets, lengths, owners, comm)

    shapes, are_alike = {}, True
    first_byte = first_span = 0
    for name, (tensor, count) in tensors.items():
        content = data[first_byte : first_byte + tensor.nbytes]
        readers = all_readers[first_span : first_span + count].tolist()
        are_alike &= data.startswith(content * count, first_byte)
        if NO_READER not in readers:
            shapes[name] = StatedShape(shape_in(content, tensor.dtype), readers)
        first_byte += tensor.nbytes * count
        first_span += count
    return shapes, are_alike


def _read_small_parts(weights: Iterable[PartsByName], names: Sequence[str], owners: Owners, comm: Communicator) -> None:
    """Read the parts with these names, which describe a weight, and put their contents in their places."""
    wanted = [(parts, name) for parts in weights for name in names if name in parts]
    tensors = [parts[name] for parts, name in wanted]
    for tensor in tensors:
        if tensor.nbytes > MOST_READ_BYTES:
            raise CheckpointError(f"{tensor.name} has {tensor.nbytes:,} bytes, though it only describes a weight.")
    contents = read_for_all_ranks(tensors, owners, comm)
    for parts, name in wanted:
        tensor = parts[name]
        if tensor.name in contents:
            parts[name] = ReadTensor.of(tensor, contents[tensor.name])
