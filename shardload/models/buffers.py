"""Computing the buffers of a transformers model that no checkpoint stores, such as rotary frequencies."""

from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from shardload.errors import LayoutError
from shardload.models.building import is_transformers_model
from shardload.models.entries import StateEntry, materialise
from shardload.models.swapping import swapped


def recompute_buffers(model: nn.Module, entries: list[StateEntry], device: torch.device) -> None:
    """Fill buffers in place, by the initialiser of the nearest transformers model above each.

    Those that have memory are filled too, since after `to_empty` nothing shows that it holds garbage.
    """
    if not entries:
        return
    on_meta = {entry.name for entry in entries if entry.tensor.is_meta}
    materialise([[entry] for entry in entries if entry.name in on_meta], device)
    by_holder: dict[int, list[StateEntry]] = {}
    for entry in entries:
        by_holder.setdefault(id(entry.holder), []).append(entry)
    for entry in _fill_below(model, None, by_holder, on_meta):
        if entry.name not in on_meta:
            continue
        if entry.tensor.is_floating_point():
            raise LayoutError(
                f"{entry.name} is a buffer on the meta device that is neither stored nor recomputed by the model. "
                "Build the model with accelerate's init_empty_weights(include_buffers=False)."
            )
        entry.tensor.zero_()


def _fill_below(module: Any, owner: Any, by_holder: dict[int, list[StateEntry]], on_meta: set[str]) -> list[StateEntry]:
    """Return the buffers that are still unwritten. Some are written only when a module above theirs is initialised."""
    if is_transformers_model(module):
        owner = module
    unwritten = by_holder.pop(id(module._buffers), [])
    for child in module.children():
        unwritten += _fill_below(child, owner, by_holder, on_meta)
    if owner is None or not unwritten:
        return unwritten
    values: dict[str, torch.Tensor] = {}
    # Remote code may have no initialiser for buffers that it builds itself. Those keep their values.
    has_values = not any(entry.name in on_meta for entry in unwritten)
    with suppress(AttributeError, KeyError, RuntimeError) if has_values else nullcontext():
        values = _initial_values(module, owner, unwritten)
    for entry in unwritten:
        if entry.name in values:
            _write(entry, values[entry.name].to(entry.tensor.device))
    if values and hasattr(module, "original_max_seq_len"):
        module.max_seq_len_cached = module.original_max_seq_len  # a dynamic rope remembers the length that it grew to
    return [entry for entry in unwritten if entry.name not in values]


def _write(entry: StateEntry, value: torch.Tensor) -> None:
    buffer = entry.tensor
    if (buffer.shape, buffer.dtype) != (value.shape, value.dtype):
        entry.holder[entry.key] = value  # type: ignore[index]
    elif not torch.equal(buffer, value):
        with torch.inference_mode(buffer.is_inference()):
            buffer.detach().copy_(value)


def _initial_values(module: nn.Module, owner: Any, entries: list[StateEntry]) -> dict[str, torch.Tensor]:
    """Return the buffers that the initialiser writes. It would write weights too, so it gets stand-ins for those."""
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        for part in module.modules():
            for holder in (part._parameters, part._buffers):
                stand_ins = {key: _on_meta(tensor) for key, tensor in holder.items() if tensor is not None}
                stack.enter_context(swapped(holder, **stand_ins))
        blanks = {entry.name: _blank(entry.tensor) for entry in entries}
        for entry in entries:
            entry.holder[entry.key] = blanks[entry.name]  # type: ignore[index]
        owner._init_weights(module)
        return {entry.name: entry.tensor for entry in entries if _is_written(entry.tensor, blanks[entry.name])}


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
