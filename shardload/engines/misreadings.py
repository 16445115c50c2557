"""Stored forms that an engine's own loader would take without an error, and compute wrongly with."""

import re
from collections.abc import Callable, Iterator, Sequence

import torch

from shardload.boxes import share
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.misdescribed import misdescribed_weights, misdescription
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.expectations import SymmetricZeros
from shardload.core.lazy import lazy
from shardload.core.loader import Loader
from shardload.core.quantized import unchanged
from shardload.engines.schemes import EngineCuts, one_of_each_kind
from shardload.errors import CheckpointError
from shardload.families.config import is_mistral_native
from shardload.formats.encoding import COLUMNS, RARE_FP8_DTYPES, Role
from shardload.formats.hybrids import HYBRID
from shardload.formats.method import STATED_LAYOUT
from shardload.formats.registry import method_of, quantization_config
from shardload.storage.header import StoredTensor, dtype_name

_PARTS_AT_ONCE = 1024


def misreading(checkpoint: Checkpoint, cuts: EngineCuts, reorders_correctly: Callable[[Weight], bool]) -> str | None:
    """Return why the engine must not be shown the checkpoint as it is stored, or None.

    `reorders_correctly` says whether the engine, when it reorders a quantized weight's rows, moves all of its parts.
    """
    reordered, is_native = checkpoint.model_config.family.reordered, is_mistral_native(checkpoint.config)
    if STATED_LAYOUT in quantization_config(checkpoint.config):
        return "its config.json mislabels its zero points or omits a setting, and engines would follow that file"
    if reason := _misdescription(checkpoint):
        return reason
    for weight in one_of_each_kind(weight for weight in checkpoint.weights.values() if weight.encoding.quantized):
        codes, (_, columns) = weight.encoding.codes, cuts.of(weight)
        if weight.format.startswith(HYBRID):
            return f"{weight.name} is FP8 under a config of integers, and engines would drop its scales"
        if codes.dtype in RARE_FP8_DTYPES:
            return f"{weight.name} is {dtype_name(codes.dtype)}, and engines would round it to their own FP8"
        if weight.encoding.divides:
            return f"the scales of {weight.name} divide, and engines would multiply by them"
        if is_native and weight.name.endswith((".wq.weight", ".wk.weight")) and "qscale_weight" not in weight.parts:
            return f"the engine reorders the rows of {weight.name}, and knows only Mistral's own scales for that"
        if codes.word_aligned:
            return f"{weight.name} has the word-aligned packing of older compressed-tensors, which engines misread"
        is_cut = weight.role.is_output and columns < weight.shape[-1]
        if weight.encoding.padded and is_cut and columns % codes.period(COLUMNS):
            return f"the ranks would cut {weight.name} every {columns} columns, which is inside a packed word"
        if reordered and re.search(reordered, weight.name) and not reorders_correctly(weight):
            return f"the engine reorders the rows of {weight.name}, but not all of its {', '.join(weight.parts)}"
    return None


def _misdescription(checkpoint: Checkpoint) -> str | None:
    """Return which weights the config does not describe as they are stored, if any."""
    weights, method = checkpoint.weights.values(), method_of(checkpoint.config, checkpoint.modelopt_config)
    if undecodable := next((weight for weight in weights if weight.encoding.fault), None):
        return f"{undecodable.name} is {undecodable.format}, which the config does not explain"
    # vLLM sees from the headers which modules have a `qweight`, and misses that parameter if it errs.
    if "qweight" in method.code_parts and any(weight.encoding.quantized for weight in weights):
        return None
    dense = misdescribed_weights(weights, checkpoint.model_config, method)
    return misdescription(dense, weights) if dense else None


def check_group_indexes(checkpoint: Checkpoint, loader: Loader) -> None:
    """Refuse a `g_idx` or zero points that contradict the config, since engines then skip them.

    Every rank must call this, and each reads its share of them.
    """
    parts = (part for weight in checkpoint.weights.values() for part in weight.parts.values())
    for _ in _read_own_share([part for part in parts if isinstance(part, SymmetricZeros)], loader):
        pass  # reading them is what checks them
    weights, indexes = [], []
    for weight in checkpoint.weights.values():
        field = weight.encoding.field(Role.GROUP_INDEX)
        if field and not weight.encoding.shuffled:
            weights.append(weight)
            indexes.append(weight.parts[field.part])
    for number, index in _read_own_share(indexes, loader):
        ordinary = torch.arange(len(index), device="cpu") // weights[number].encoding.cell[COLUMNS]
        if not (torch.equal(index, ordinary.int()) or index.min() == -1):
            raise CheckpointError(
                f"The g_idx of {weights[number].name} shuffles its groups, but the config does not say so, and engines "
                "would ignore it. Set desc_act or actorder in the config."
            )


def _read_own_share(parts: Sequence[StoredTensor], loader: Loader) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield the position and the values of each part that falls to this rank."""
    for start in range(0, len(parts), _PARTS_AT_ONCE):
        count = min(_PARTS_AT_ONCE, len(parts) - start)
        own = [start + offset for offset in share(count, loader.comm.size, loader.comm.rank)]
        read = {number: torch.empty(parts[number].shape, dtype=parts[number].dtype, device="cpu") for number in own}
        loader.compile([Copy(tensor, lazy(unchanged(parts[number]))) for number, tensor in read.items()]).run()
        yield from read.items()
