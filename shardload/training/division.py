"""Dividing a transformers model among ranks while it is still on the meta device."""

from dataclasses import dataclass
from typing import Any

import torch

from shardload.families.table import FAMILIES
from shardload.ranks.communicator import Communicator
from shardload.sharding.layout import Layout
from shardload.training import parallel_plans as plans
from shardload.training.expert_cuts import ExpertCuts
from shardload.training.forwards import bind_forwards
from shardload.training.meshes import dense_mesh, expert_mesh, mesh_of
from shardload.training.packed_experts import PackedExperts, Scratch
from shardload.training.pipeline import make_pipeline
from shardload.training.region_dtensor import adopt
from shardload.training.routing import ExpertRanks
from shardload.training.sharded_experts import ShardedExperts


@dataclass(frozen=True)
class Division:
    """How a layout divides a model. It refers to neither the model nor the checkpoint, so it can divide a twin too."""

    layout: Layout
    tp_plan: dict[str, str]
    ep_plan: dict[str, str]
    """It is empty unless transformers shares out the experts."""
    repeated_heads: dict[str, int]
    expert_cuts: dict[str, ExpertCuts]
    """The experts modules that shardload's own replace."""
    packed: frozenset[str]
    """Those of them that stay packed."""

    @property
    def sends_tokens(self) -> bool:
        """Whether ranks that may have different batches share out the experts."""
        return bool(self.expert_cuts) and self.layout.tp % (self.layout.ep * self.layout.etp) != 0

    def apply(self, model: Any, comm: Communicator, device: torch.device) -> None:
        """All ranks must call this."""
        layout = self.layout
        if layout.world_size == 1:
            return self._replace_experts(model, comm, None)
        dense = dense_mesh(comm, device, layout)
        sparse = expert_mesh(comm, device, layout)
        plans.attach_meshes(model, dense, sparse, layout, bool(self.ep_plan))
        for heads in sorted(set(self.repeated_heads.values())):
            plans.attach_head_mesh(model, comm, device, heads, layout.tp)
        for name, heads in self.repeated_heads.items():
            model.get_submodule(name).num_key_value_groups //= layout.tp // heads
        axes = {axis: size for axis, size in (("ep", layout.ep), ("etp", layout.etp)) if size > 1}
        ranks = None
        if self.expert_cuts and axes:
            mesh = mesh_of(comm, device, **axes)[tuple(axes)]
            ranks = ExpertRanks(mesh, sparse.get_group("ep"), dense.get_group("tp"))
        self._replace_experts(model, comm, ranks)
        if layout.pp > 1:
            make_pipeline(model, dense["pp"])
        with bind_forwards(model):
            if self.tp_plan:
                self._apply_tensor_plan(model, dense["tp"])
            if self.ep_plan:
                plans.apply_expert_plan(model, sparse, dense, self.ep_plan)
        plans.keep_applied(model, self.tp_plan)
        for parameter in model.parameters():
            adopt(parameter)

    def _replace_experts(self, model: Any, comm: Communicator, ranks: ExpertRanks | None) -> None:
        scratch = Scratch()
        for name, cuts in self.expert_cuts.items():
            sharing = (model.get_submodule(name), cuts, self.layout.position(comm.rank), ranks)
            ours = PackedExperts(scratch, *sharing) if name in self.packed else ShardedExperts(*sharing)
            model.set_submodule(name, ours.train(model.training))

    def _apply_tensor_plan(self, model: Any, mesh: Any) -> None:
        held = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        held |= {name for name, module in model.named_modules() if not isinstance(module, torch.nn.Identity)}
        _untie_on_meta(model)
        plan = {name: style for name, style in self.tp_plan.items() if name in held}
        plans.apply_tensor_plan(model, mesh, plan, self.repeated_heads)
        in_place = {family.in_place_moe_class for family in FAMILIES.values()}
        for module in model.modules():
            if type(module).__name__ in in_place:
                # It adds to this output in place, which autograd forbids on a DTensor's local view.
                module.shared_expert.register_forward_hook(lambda module, inputs, output: output.clone())


def _untie_on_meta(model: Any) -> None:
    """Untie shared parameters, since transformers cuts each under one name only. Loading ties them again."""
    seen = set()
    for module in model.modules():
        for key, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) in seen:
                module._parameters[key] = torch.nn.Parameter(torch.empty_like(parameter), parameter.requires_grad)
            seen.add(id(parameter))
