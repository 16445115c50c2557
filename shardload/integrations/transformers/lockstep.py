"""Making the ranks of a sharded model compute as one: on the batch that they should share, with one randomness."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from shardload.errors import LayoutError
from shardload.integrations.transformers.replicas import Replicas
from shardload.ranks.communicator import Communicator
from shardload.ranks.meshes import mesh_of
from shardload.sharding.layout import Layout
from shardload.storage.writer import bytes_of

_CHECKED_CALLS = 4  # later calls in eval mode communicate no more than their layers do
_SAMPLED_ELEMENTS = 1 << 16


class Lockstep:
    """Wraps a model's `forward` and `generate`. All ranks must create it."""

    def __init__(self, model: Any, comm: Communicator, layout: Layout, device: torch.device, sends_tokens: bool):
        assert comm.group is not None
        self.group, self._device, self._calls, self._is_running = comm.group, device, 0, False
        self.batches = mesh_of(comm, device, tp=layout.tp)
        """Ranks along its "tp" axis get the same batch, and those along "replica" may each get their own."""
        self._one_copy = mesh_of(comm, device, copy=layout.world_size).get_group("copy")
        expert_copies = mesh_of(comm, device, ep=layout.ep * layout.etp).get_group("replica")
        self.replicas = Replicas(model, comm.group, self.batches, expert_copies) if layout.pp == 1 else None
        self.model, model._lockstep = model, self
        if self.replicas is not None:
            model.no_sync = self.replicas.no_sync
        for module in dict.fromkeys((model, model.base_model)):  # some losses call only the model's body
            module.forward = self._forward(module, module.forward)
        if model.can_generate():
            model.generate = self._generate(model.generate, sends_tokens)
            model._has_unfinished_sequences = self._any_unfinished

    def __reduce__(self) -> NoReturn:
        raise LayoutError("A copy of a sharded model would still run the original's weights. Load it a second time.")

    def _forward(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def wrapped(*args: Any, **options: Any) -> Any:
            if self._is_running:
                return forward(*args, **options)
            with self._enter((*args, *options.values()), is_random=module.training):
                outputs = forward(*args, **options)
            self._watch(outputs)
            return outputs

        return wrapped

    def _generate(self, generate: Callable[..., Any], sends_tokens: bool) -> Callable[..., Any]:
        @wraps(generate)
        def wrapped(*args: Any, **options: Any) -> Any:
            # A rank whose own texts have ended must still run its experts for the others.
            options |= {"synced_gpus": True} if sends_tokens else {}
            with torch.no_grad(), self._enter((*args, *options.values()), is_random=True):
                return generate(*args, **options)

        return wrapped

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, inputs: tuple[Any, ...], is_random: bool) -> ExitStack:
        self._calls += 1
        if is_random or self._calls <= _CHECKED_CALLS:
            self._check_same_batch(inputs)
        if self.replicas is not None and torch.is_grad_enabled():
            self.replicas.share_new_parameters()
        stack = ExitStack()
        if is_random:
            stack.enter_context(self._first_ranks_randomness())
        stack.callback(setattr, self, "_is_running", self._is_running)
        self._is_running = True
        return stack

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _watch(self, outputs: object) -> None:
        if self.replicas is not None and torch.is_grad_enabled():
            self.replicas.after_backward_through(tree_leaves(outputs))

    def _check_same_batch(self, inputs: tuple[Any, ...]) -> None:
        group, checksum = self.batches.get_group("tp"), 0
        if group.size() == 1:
            return
        for tensor in (each for each in inputs if type(each) is torch.Tensor):
            sample = tensor.flatten()[:: 1 + tensor.numel() // _SAMPLED_ELEMENTS]
            checksum += zlib.crc32(bytes_of(sample), zlib.crc32(str(tensor.shape).encode()))
        ends = torch.tensor([checksum, -checksum], device=self._device)
        dist.all_reduce(ends, dist.ReduceOp.MAX, group)
        if ends.sum():
            raise LayoutError(
                f"Ranks {dist.get_process_group_ranks(group)} each hold a part of the attention, so they need the same "
                f"batch, but theirs differ. Divide the data by rank // {group.size()}. With accelerate, prepare the "
                "data loader with the model or after it."
            )

    @contextmanager
    def _first_ranks_randomness(self) -> Iterator[None]:
        """Afterwards, a rank that had another seed than the first goes on where it was."""
        generators: list[Any] = [
            torch,
            *([] if self._device.type == "cpu" else [torch.get_device_module(self._device)]),
        ]
        own = [each.get_rng_state() for each in generators]
        joined = torch.cat(own).to(self._device)
        dist.broadcast(joined, group=self._one_copy, group_src=0)
        first = [each.clone() for each in joined.cpu().split(list(map(len, own)))]
        with ExitStack() as stack:
            for generator, mine, theirs in zip(generators, own, first, strict=True):
                if not torch.equal(mine, theirs):
                    generator.set_rng_state(theirs)
                    stack.callback(generator.set_rng_state, mine)
            yield

    def _any_unfinished(self, this_peer_finished: bool, synced_gpus: bool, device: torch.device) -> bool:
        """transformers' own asks the default group, which may have other models."""
        if not synced_gpus:
            return not this_peer_finished
        unfinished = torch.tensor(int(not this_peer_finished), device=self._device)
        dist.all_reduce(unfinished, group=self._one_copy)
        return bool(unfinished)


def lockstep_of(model: object) -> Lockstep | None:
    """Return that of the sharded model within any wrappers, if there is one."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((vars(each)["_lockstep"] for each in modules if "_lockstep" in vars(each)), None)
