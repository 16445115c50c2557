"""Working out how a layout divides a transformers model, and refusing one that it cannot run."""

import dataclasses
import re
from typing import Any

from shardload.boxes import ceil_div, share
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.errors import LayoutError
from shardload.families.cuts import KV, Q
from shardload.families.names import role_of
from shardload.sharding.attention import check_heads
from shardload.sharding.blocks import MLP
from shardload.sharding.experts import Experts
from shardload.sharding.layout import CUTS, Layout
from shardload.sharding.spec import ShardingSpec
from shardload.training import parallel_plans as plans
from shardload.training.division import Division
from shardload.training.expert_cuts import ExpertCuts
from shardload.training.pipeline import check_pipeline
from shardload.training.sharded_experts import check_replaceable, is_experts_module
from shardload.versions import has_version, require


class Parallelism:
    """Creating it refuses a layout that the model cannot run, and involves no other rank."""

    def __init__(self, model: Any, checkpoint: Checkpoint, layout: Layout, rank: int, packed: bool) -> None:
        self._model = model
        self._layout = layout
        self._position = layout.position(rank)
        if layout.world_size > 1:
            require("transformers", "from_pretrained with a layout of several ranks", plans.MESHES, LayoutError)
        _refuse_other_cuts(checkpoint, layout)
        if layout.pp > 1:
            check_pipeline(model, layout)
        self.modules = {name: module for name, module in model.named_modules() if is_experts_module(module)}
        quantized = {weight.role.block for weight in checkpoint.weights.values() if weight.encoding.quantized}
        has_ep_plan = layout.ep > 1 and has_version("transformers", plans.EXPERT_PARALLELISM)
        self._ep_plan = plans.expanded(model, model.ep_plan) if has_ep_plan else {}
        self.packed = quantized & checkpoint.expert_counts.keys() if packed else set()
        self.natively_parallel = (
            not self.packed
            and 1 < layout.ep == layout.tp
            and (layout.pp, layout.etp, layout.expert_map) == (1, 1, None)
            and bool(self.modules)
            and self.modules.keys() <= self._ep_plan.keys()
            and all(module.down_proj.shape[0] % layout.ep == 0 for module in self.modules.values())
        )
        has_experts = bool(self.modules or checkpoint.expert_counts)
        shared_out = layout.expert_map is not None or (has_experts and layout.ep * layout.etp > 1)
        ours = self.packed or (shared_out and not self.natively_parallel)
        self.replaced = self._stored_experts(checkpoint) if ours else {}
        # Even with an expert_map, which is now known to be sound, one rank alone has every expert.
        if layout.world_size == 1 or not shared_out:
            self.replaced = {name: experts for name, experts in self.replaced.items() if experts.name in self.packed}
        self.repeated_heads: dict[str, int] = {}
        self.tp_plan = self._tensor_plan() if layout.tp > 1 else {}

    @property
    def experts(self) -> dict[str, tuple[int, ...]]:
        """The expert ids that this rank holds, for each experts module that it has."""
        held = {}
        for name, module in self._model.named_modules():
            if name in self.replaced:
                held[name] = module.slots
            elif name in self.modules:
                held[name] = tuple(share(len(module.down_proj), self._layout.ep, self._position.ep))
        return held

    def division(self) -> Division:
        cuts = {name: ExpertCuts(self.modules[name], experts, self._layout) for name, experts in self.replaced.items()}
        packed = frozenset(name for name, experts in self.replaced.items() if experts.name in self.packed)
        ep_plan = self._ep_plan if self.natively_parallel else {}
        return Division(self._layout, self.tp_plan, ep_plan, self.repeated_heads, cuts, packed)

    def _stored_experts(self, checkpoint: Checkpoint) -> dict[str, Experts]:
        """Return the checkpoint's experts for each of the model's experts modules, matched by layer."""
        (blocks,) = ShardingSpec(checkpoint, dataclasses.replace(self._layout, tp=1, pp=1, stage_layers=None)).stages
        roles = ((block, block.weights[0].role) for block in blocks if isinstance(block, Experts))
        by_layer = {role.layer: block for block, role in roles if not role.mtp}
        family = checkpoint.model_config.family
        layers = {name: role_of(f"{name}.down_proj", family).layer for name in self.modules}
        if not layers or len(set(layers.values())) < len(layers) or not set(layers.values()) <= by_layer.keys():
            raise LayoutError(
                f"{type(self._model).__name__} has no stacked routed experts that {self._layout} could share out or "
                "keep packed. Use ep=1 with etp=1 and leave out packed, or, if transformers has an expert-parallel "
                f"plan for it, ep equal to tp with transformers {plans.EXPERT_PARALLELISM} or later."
            )
        for name, module in self.modules.items():
            check_replaceable(name, module)
        return {name: by_layer[layer] for name, layer in layers.items()}

    def _tensor_plan(self) -> dict[str, str]:
        """Return transformers' tensor-parallel plan, without the towers and the routed experts."""
        model, tp = self._model, self._layout.tp
        plans.check_tensor_plan(model.config)
        language_model = _language_prefixes(model)
        inside_experts = re.compile(r"(^|\.)experts(\.|$)")
        taken = {*self.modules, *(self._ep_plan if self.natively_parallel else ())}
        plan = {
            name: style
            for name, style in plans.expanded(model, model.tp_plan).items()
            if f"{name}.".startswith(language_model)
            and not inside_experts.search(name)
            and not {name, name.rpartition(".")[0]} & taken
        }
        if not plan and not self.natively_parallel and not self.replaced:
            raise LayoutError(f"transformers has no tensor-parallel plan for {type(model).__name__}. Use tp=1.")
        for name, module in model.named_modules():
            if "colwise" in (plan.get(f"{name}.q_proj"), plan.get(f"{name}.q_b_proj")):
                heads, kv_heads = _head_counts(module, model)
                check_heads(tp, {Q: heads, KV: kv_heads})
                if kv_heads < tp:
                    self._repeat_kv_heads(name, module, kv_heads, plan)
        return plans.without_uneven_gathers(model, plan, tp)

    def _repeat_kv_heads(self, name: str, attention: Any, kv_heads: int, plan: dict[str, str]) -> None:
        """Give adjacent ranks the same KV head, where transformers' plan would cut inside one."""
        projections = [key for key in plan if re.match(rf"{re.escape(name)}\.[kv]_proj(\.|$)", key)]
        # A layer that reuses another's keys and values has no projections for them, but gets the same repeated heads.
        reuses = not projections and hasattr(attention, "q_proj") and not getattr(attention, "k_proj", None)
        if {plan[key] for key in projections} - {"colwise"} or not (projections or reuses):
            return
        widths = {getattr(attention, key).out_features for key in ("k_proj", "v_proj") if getattr(attention, key, None)}
        if not hasattr(attention, "num_key_value_groups") or any(width % kv_heads for width in widths):
            raise LayoutError(f"{name} cannot repeat its {kv_heads} KV heads. Use a tp that divides {kv_heads}.")
        require("transformers", f"A tp above the model's {kv_heads} KV heads", plans.REPEATED_HEADS, LayoutError)
        plan.update(dict.fromkeys(projections, "unit_colwise"))
        self.repeated_heads[name] = kv_heads


def _language_prefixes(model: Any) -> tuple[str, ...]:
    """Return the modules to cut. Towers stay whole, so that their head counts never make a layout impossible."""
    if model.config.get_text_config() is model.config:
        return ("",)
    parts = (model.get_decoder(), model.get_output_embeddings())
    return tuple(f"{name}.".lstrip(".") for name, module in model.named_modules() if module in parts)


def _head_counts(attention: Any, model: Any) -> tuple[int, int]:
    config = getattr(attention, "config", None) or model.config.get_text_config()
    keys, width = getattr(attention, "k_proj", None), getattr(attention, "head_dim", None)
    groups = getattr(attention, "num_key_value_groups", None)
    if keys is None or not width:
        heads = getattr(attention, "num_heads", None) or config.num_attention_heads
        return heads, heads // groups if groups and not hasattr(attention, "kv_b_proj") else heads
    kv_heads = keys.out_features // width
    return kv_heads * groups if groups else attention.q_proj.out_features // width, kv_heads


def _refuse_other_cuts(checkpoint: Checkpoint, layout: Layout) -> None:
    """Refuse options that transformers' plan cannot follow. It decides all cuts outside the routed experts."""
    if layout.vocab_multiple not in (None, 1) or set(CUTS) & set((layout.rules or {}).values()):
        raise LayoutError(
            "from_pretrained follows transformers' tensor-parallel plan, which takes neither vocab_multiple nor "
            "cut rules. Leave them out, or use load_shard."
        )
    if layout.align == 1 or layout.tp == 1:
        return
    (blocks,) = ShardingSpec(checkpoint, Layout(rules=layout.rules)).stages
    mlps = [block for block in blocks if isinstance(block, MLP)]
    for mlp in mlps:
        if ceil_div(mlp.width, layout.tp) % (mlp.group if layout.align == "group" else layout.align):
            raise LayoutError(
                f"transformers cuts the {mlp.width}-wide {mlp.name} into {layout.tp} equal parts, which breaks "
                f"align={layout.align!r}. Leave out align: this model does not need it."
            )
