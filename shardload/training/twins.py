"""A second model with the class, the layout and the present weights of one that `from_pretrained` returned."""

import copy
from typing import Any

import torch
from torch import nn

from shardload.errors import LayoutError, listing
from shardload.models.entries import StateEntry, entries_of, fsdp_modules
from shardload.ranks.communicator import together
from shardload.ranks.dtensors import is_dtensor, region_of_tensor, with_local_tensor
from shardload.sharding.layout import Layout
from shardload.training.division import Division
from shardload.training.loaded import ARGUMENTS, equip
from shardload.training.packed_experts import PackedExperts

_WHOLE = Division(Layout(), {}, {}, {}, {}, frozenset())


def frozen_twin(model: Any) -> Any:
    """Return the model without its adapters and hooks, frozen and in eval mode. All of its ranks must call this."""
    if getattr(model, "_hf_peft_config_loaded", False):
        raise LayoutError(
            "The model has an adapter of its own, which a copy would lack. Load it again, and pass that as `ref_model`."
        )
    spread, arguments = getattr(model, "_spread", None), getattr(model, ARGUMENTS)
    division = _WHOLE if spread is None else spread.division
    with together(None if spread is None else spread.group) as comm:
        twin = _built_like(model, arguments)
        division.apply(twin, comm, model.device)
        _copy_weights(entries_of(model), entries_of(twin))
        equip(twin, comm, division, model.device, arguments)
    return twin


def _built_like(model: Any, arguments: dict[str, Any]) -> Any:
    from accelerate import init_empty_weights

    config = copy.deepcopy(model.config)
    vars(config).pop("distributed_config", None)
    model_class: Any = type(model).__bases__[-1] if model in fsdp_modules(model) else type(model)
    with init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
        twin = model_class._from_config(config, dtype=model.dtype, **arguments)
    if model.can_generate():
        twin.generation_config = copy.deepcopy(model.generation_config)
    return twin.eval()


def _copy_weights(sources: dict[str, StateEntry], entries: dict[str, StateEntry]) -> None:
    changed = [name for name, entry in entries.items() if name not in sources or sources[name].shape != entry.shape]
    if changed:
        raise LayoutError(
            f"{listing(changed)} of the model no longer fit its config, so no reference model can be built like it. "
            "Pass one as `ref_model`."
        )
    tied: dict[object, torch.Tensor] = {}
    for name, entry in entries.items():
        source = sources[name]
        if isinstance(entry.packed_in, PackedExperts) and isinstance(source.packed_in, PackedExperts):
            entry.packed_in.copy_stack(entry.key, source.packed_in)
            continue
        if id(source.tensor) not in tied:
            tied[id(source.tensor)] = _copy_of(source, entry)
        entry.holder[entry.key] = tied[id(source.tensor)]  # type: ignore[index]


def _copy_of(source: StateEntry, entry: StateEntry) -> torch.Tensor:
    values: Any = source.tensor.detach()
    local = source.local
    if is_dtensor(values) and values.placements != getattr(entry.tensor, "placements", None):  # FSDP has sharded it
        local = region_of_tensor(values.full_tensor(), entry.region)
    copied = with_local_tensor(entry.tensor, local.clone())
    return nn.Parameter(copied, requires_grad=False) if isinstance(entry.tensor, nn.Parameter) else copied
