"""`save_pretrained` for a model whose weights are packed or spread over ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._C._distributed_c10d import _resolve_process_group

from shardload.checkpoint.tensors import tensors_among
from shardload.core.compile import Copy
from shardload.core.lazy import lazy
from shardload.core.loader import Loader
from shardload.errors import LayoutError
from shardload.models.entries import PackedModule, fsdp_modules
from shardload.models.swapping import swapped
from shardload.ranks.communicator import Communicator, together
from shardload.ranks.dtensors import is_dtensor
from shardload.training.checkpoint_folders import check_shared


def save_whole(
    model: Any, save: Callable[..., Any], group_name: Any, has_stages: bool, args: Any, options: dict[str, Any]
) -> Any:
    """Gather the weights on the group's first rank, which then saves them with transformers' own method, `save`."""
    has_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if not has_adapters and any(isinstance(module, PackedModule) for module in model.modules()):
        raise LayoutError(
            "Packed experts are not in the state dict, so saving would lose them. Use "
            "export_checkpoint(from_tensors(model, model.config), ...)."
        )
    for module in fsdp_modules(model):
        module.reshard()
    is_spread = has_stages or any(map(is_dtensor, model.parameters()))
    state = options.get("state_dict")
    # A state dict that is whole already may be on one rank alone.
    is_gathered = state is not None and not has_stages and not any(map(is_dtensor, state.values()))
    if not is_spread:
        return save(*args, **options)
    group = None if group_name is None else _resolve_process_group(group_name)
    if options.get("distributed_checkpoint"):
        check_shared(args[0] if args else options["save_directory"], group)
        return save(*args, **options)
    if is_gathered:
        return _save_alone(model, save, args, options) if state and (group is None or group.rank() == 0) else None
    state = model.state_dict() if state is None else state
    if has_adapters:
        state = {name: tensor for name, tensor in state.items() if model.peft_config.keys() & name.split(".")}
    with together(group) as comm:
        whole = _gathered(comm, state, model.config)
        if comm.rank == 0:
            _save_alone(model, save, args[:1], options | {"state_dict": whole, "is_main_process": True})
    return None


def _save_alone(model: Any, save: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    with (
        swapped(vars(model.config), distributed_config=None),
        swapped(vars(model), should_save_on_this_rank=lambda is_main_process: True),
    ):
        save(*args, **options)


def _gathered(comm: Communicator, state: Mapping[str, Any], config: Any) -> dict[str, torch.Tensor]:
    source = tensors_among(comm, state, config)
    weights = source.weights if comm.rank == 0 else {}
    whole = {
        name: torch.empty(weight.shape, dtype=weight.encoding.codes.dtype, device="cpu")
        for name, weight in weights.items()
    }
    loader = Loader(comm, source.files)
    loader.run(loader.compile(Copy(tensor, lazy(weights[name])) for name, tensor in whole.items() if tensor.numel()))
    return whole
