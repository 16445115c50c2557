"""Making the ranks of a sharded model compute as one: on the batch that they should share, with one randomness."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from shardload import devices
from shardload.errors import LayoutError
from shardload.models.private_names import require_names
from shardload.ranks.communicator import Communicator
from shardload.sharding.layout import Layout
from shardload.training.batch_check import BatchCheck
from shardload.training.meshes import dense_mesh, expert_mesh, mesh_of
from shardload.training.replicas import Replicas


class Lockstep:
    """Wraps a model's `forward` and `generate`. All ranks must create it."""

    def __init__(self, model: Any, comm: Communicator, layout: Layout, device: torch.device, sends_tokens: bool):
        assert comm.group is not None
        self.group, self.layout, self._device, self._is_running = comm.group, layout, device, False
        self.batches = mesh_of(comm, device, tp=layout.tp)
        """Ranks along its "tp" axis get the same batch, and those along "replica" may each get their own."""
        self._one_copy = mesh_of(comm, device, copy=layout.world_size).get_group("copy")
        axes = dense_mesh(comm, device, layout)
        self._same_batch = [axes.get_group(axis) for axis in ("tp", "pp") if axes[axis].size() > 1]
        # gloo ends the process if a layer's ranks send different sizes, and each layer blocks there in any case.
        self._checks_first = device.type == "cpu"
        expert_copies = expert_mesh(comm, device, layout).get_group("replica")
        self.replicas = Replicas(model, comm.group, self.batches, expert_copies) if layout.pp == 1 else None
        self.model, model._lockstep = model, self
        if self.replicas is not None:
            model.no_sync = self.replicas.no_sync
        for module in dict.fromkeys((model, model.base_model)):  # some losses call only the model's body
            module.forward = self._forward(module, module.forward)
        for head in model.children():  # and some call the head by itself
            if head is not model.base_model and model is not model.base_model:
                head.register_forward_hook(lambda module, inputs, outputs: self._watch(outputs))
        if model.can_generate():
            require_names("transformers", import_module("transformers").GenerationMixin, ["_has_unfinished_sequences"])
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
            if sends_tokens:
                options["synced_gpus"] = True
            with torch.no_grad(), self._enter((*args, *options.values()), is_random=True):
                return generate(*args, **options)

        return wrapped

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, inputs: tuple[Any, ...], is_random: bool) -> ExitStack:
        stack = ExitStack()
        if self._same_batch and not devices.is_capturing(self._device):
            check = BatchCheck(inputs, self._same_batch, self._device)
            if is_random or self._checks_first:
                check.finish()
            else:
                stack.callback(check.finish)
        if self.replicas is not None and torch.is_grad_enabled():
            self.replicas.share_new_parameters()
        if is_random and self._same_batch:
            stack.enter_context(self._first_ranks_randomness())
        stack.callback(setattr, self, "_is_running", self._is_running)
        self._is_running = True
        return stack

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _watch(self, outputs: object) -> None:
        if self._is_running or not torch.is_grad_enabled():
            return
        if self.replicas is not None:
            return self.replicas.after_backward_through(tree_leaves(outputs))
        for output in tree_leaves(outputs):
            if torch.is_tensor(output) and output.grad_fn is not None:
                output.register_hook(self._refuse_backward)

    def _refuse_backward(self, gradient: torch.Tensor) -> NoReturn:
        raise LayoutError(f"Gradients do not pass between the stages of pp={self.layout.pp}. Train with tp and ep.")

    @contextmanager
    def _first_ranks_randomness(self) -> Iterator[None]:
        """Ranks that share a batch use the first one's state. Afterwards, one that had another goes on where it was."""
        generators = devices.random_generators(self._device)
        own = [generator.get_rng_state() for generator in generators]
        joined = torch.cat(own).to(self._device)
        for group in self._same_batch:
            dist.broadcast(joined, group=group, group_src=0)
        first = [state.clone() for state in joined.cpu().split(list(map(len, own)))]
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
    return next((vars(module)["_lockstep"] for module in modules if "_lockstep" in vars(module)), None)
