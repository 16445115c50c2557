"""Resizing the vocabulary of a sharded model. transformers does it on whole weights, which are then cut again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardload.boxes import ceil_div
from shardload.errors import LayoutError
from shardload.training.forwards import share_forward
from shardload.training.lockstep import Lockstep
from shardload.training.parallel_plans import UNEVEN_GATHERS
from shardload.training.region_dtensor import RegionDTensor
from shardload.versions import require


@contextmanager
def whole_vocabulary(model: Any, lockstep: Lockstep, tokens: int | None, multiple: int | None) -> Iterator[None]:
    """Let a block resize the embeddings and the head. Afterwards all ranks have the first rank's new rows."""
    _check(model, lockstep, tokens, multiple)
    head = model.get_output_embeddings()
    before = {path: module for path, module in model.named_modules() if module is head or _is_embedding(module)}
    sharded: dict[tuple[str, str], RegionDTensor] = {}
    for path, module in before.items():
        for key, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, RegionDTensor):
                sharded[path, key] = parameter
                setattr(module, key, nn.Parameter(parameter.full_tensor().detach(), parameter.requires_grad))
    try:
        yield
    finally:
        _cut_again(model, lockstep.group, before, sharded)


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding)


def _check(model: Any, lockstep: Lockstep, tokens: int | None, multiple: int | None) -> None:
    layout = lockstep.layout
    if layout.pp > 1:
        raise LayoutError(
            f"resize_token_embeddings cannot run under pp={layout.pp}, where one stage has the embedding and another "
            "the head. Resize the model without stages, save it, and load that."
        )
    tokens = len(model.get_input_embeddings().weight) if tokens is None else tokens
    size = ceil_div(tokens, multiple or 1) * (multiple or 1)
    if size % layout.tp and isinstance(getattr(model.get_output_embeddings(), "weight", None), RegionDTensor):
        feature = f"resize_token_embeddings to {size} tokens, without pad_to_multiple_of={layout.tp},"
        require("transformers", feature, UNEVEN_GATHERS, LayoutError)


def _cut_again(
    model: Any, group: dist.ProcessGroup, before: dict[str, nn.Module], sharded: dict[tuple[str, str], RegionDTensor]
) -> None:
    tied: dict[tuple[torch.Tensor, object], nn.Parameter] = {}
    for path, old in before.items():
        module = model.get_submodule(path)
        share_forward(old, module)
        for key, whole in list(module.named_parameters(recurse=False)):
            dist.broadcast(whole.detach(), group=group, group_src=0)
            if (like := sharded.get((path, key))) is not None:
                own = RegionDTensor.cut_from(whole.detach(), like.device_mesh, like.placements)
                setattr(module, key, tied.setdefault((whole, like.placements), nn.Parameter(own, whole.requires_grad)))
