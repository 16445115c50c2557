"""Computing the buffers of a transformers model that no checkpoint stores, such as rotary frequencies."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from shardload.errors import LayoutError
from shardload.integrations.entries import StateEntry, materialise
from shardload.integrations.transformers.building import is_transformers_model
from shardload.integrations.transformers.swapping import swapped


def recompute_buffers(model: nn.Module, entries: list[StateEntry], device: torch.device) -> None:
    """Fill buffers in place, by the initialiser of the nearest transformers model above each.

    Those that have memory are filled too, since after `to_empty` nothing shows that it holds garbage.
    """
    by_module: dict[int, list[StateEntry]] = {}
    for entry in entries:
        by_module.setdefault(id(entry.holder), []).append(entry)
    for module, owner in _with_owners(model, None):
        if own := by_module.pop(id(module._buffers), None):
            _recompute(module, owner, own, device)


def _with_owners(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    if is_transformers_model(module):
        owner = module
    if owner is not None:
        yield module, owner
    for child in module.children():
        yield from _with_owners(child, owner)


def _recompute(module: Any, owner: Any, entries: list[StateEntry], device: torch.device) -> None:
    on_meta = [entry for entry in entries if entry.tensor.is_meta]
    materialise([[entry] for entry in on_meta], device)
    values: dict[str, torch.Tensor] = {}
    # Remote code may have no initialiser for buffers that it builds itself. Those keep their values.
    with suppress(*([] if on_meta else [AttributeError, KeyError, RuntimeError])):
        values = _initial_values(module, owner, entries)
    for entry in on_meta:
        if entry.key not in values and entry.tensor.is_floating_point():
            raise LayoutError(
                f"{entry.name} is a buffer on the meta device that is neither stored nor recomputed by the model. "
                "Build the model with accelerate's init_empty_weights(include_buffers=False)."
            )
        entry.tensor.zero_()
    for key, value in values.items():
        buffer = module._buffers[key]
        if (buffer.shape, buffer.dtype) != (value.shape, value.dtype):
            module._buffers[key] = value.to(buffer.device)
        elif not torch.equal(buffer, value.to(buffer.device)):
            with torch.inference_mode(buffer.is_inference()):
                buffer.detach().copy_(value)
    if "inv_freq" in values and hasattr(module, "original_max_seq_len"):
        module.max_seq_len_cached = module.original_max_seq_len  # a dynamic rope remembers the length that it grew to


def _initial_values(module: nn.Module, owner: Any, entries: list[StateEntry]) -> dict[str, torch.Tensor]:
    """Return the buffers that the initialiser writes. It would write weights too, so it gets stand-ins for those."""
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        for part in module.modules():
            for holder in (part._parameters, part._buffers):
                stand_ins = {key: _on_meta(tensor) for key, tensor in holder.items() if tensor is not None}
                stack.enter_context(swapped(holder, **stand_ins))
        blanks = {entry.key: _blank(entry.tensor) for entry in entries}
        module._buffers.update(blanks)
        owner._init_weights(module)
        results: dict[str, Any] = {key: module._buffers[key] for key in blanks}
    return {key: result for key, result in results.items() if _is_written(result, blanks[key])}


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(stand_in, requires_grad=False) if isinstance(tensor, nn.Parameter) else stand_in


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.full(like.shape, torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device="cpu")


def _is_written(result: torch.Tensor, blank: torch.Tensor) -> bool:
    if result.is_meta:
        return False
    if result.is_floating_point():
        return not result.isnan().any()
    return result is not blank or result._version > 0 or bool(result.any())
