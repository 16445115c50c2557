"""Routed experts: which of them a rank holds, and which part of each."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from shardload.boxes import narrowed, runs_of, share, whole
from shardload.catalog.catalog import Catalog
from shardload.catalog.experts import is_stacked
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError, listing
from shardload.families.config import ModelConfig, is_activation_scale
from shardload.families.table import IN_OUT, OUT_IN
from shardload.planning.blocks import Block, Share
from shardload.planning.layout import Layout, Position, Slots
from shardload.planning.mlp import MLP, check_width, is_known_mlp, is_projection
from shardload.planning.rules import apply_rules


@dataclass
class Experts(Block):
    model: ModelConfig
    count: int
    declared_stacking: str | None
    expert_map: Slots | None

    def check(self, layout: Layout) -> None:
        if self.expert_map is not None:
            self._check_map({expert for slots in self.expert_map for expert in slots})
        elif layout.ep > self.count:
            raise LayoutError(
                f"ep={layout.ep} is more than the {self.count} experts of {self.name}. Lower ep, or place "
                "experts on several ranks with expert_map."
            )
        if layout.etp > 1 and self.mlps:
            check_width(self.name, min(self.widths), self._unit(layout), "etp", layout.etp)

    def slots(self, layout: Layout, position: Position) -> tuple[int, ...]:
        if self.expert_map is not None:
            return self.expert_map[position.ep]
        return tuple(share(self.count, layout.ep, position.ep))

    def cut(self, width: int, layout: Layout, position: Position) -> range:
        return share(width, layout.etp, position.etp, self._unit(layout))

    def shares(self, layout: Layout, position: Position) -> Iterator[Share]:
        slots = self.slots(layout, position)
        for expert in (None, *sorted(set(slots))):
            mlp = self.mlps.get(expert) if layout.etp > 1 else None
            cut = self.cut(mlp.width, layout, position) if mlp else range(0)
            for weight in self._by_expert.get(expert, ()):
                region = mlp.region_for(weight, cut) if mlp else whole(weight.shape)
                yield weight, narrowed(region, 0, runs_of(slots)) if is_stacked(weight) else region

    def all_shares(self, layout: Layout) -> Iterator[Share]:
        kinds = {
            (weight.encoding, weight.shape, weight.role.module): (mlp, weight)
            for mlp in (reversed(self.mlps.values()) if layout.etp > 1 else ())
            for weight in mlp.weights
        }
        for index, (mlp, weight) in product(range(layout.etp), kinds.values()):
            yield weight, mlp.region_for(weight, self.cut(mlp.width, layout, Position(etp=index)))

    def uncovered(self) -> list[Weight]:
        return self._strangers

    @cached_property
    def mlps(self) -> dict[int | None, MLP]:
        """Each expert that can be cut. Under None are the weights that stack all experts."""
        mlps = {}
        for expert, weights in self._by_expert.items():
            members = [each for each in weights if each.role.expert is not None or is_stacked(each)]
            if any(map(is_projection, members)) and is_known_mlp(members):
                stacking = self._stacking(members) if expert is None else OUT_IN
                mlps[expert] = MLP(self.name if expert is None else f"{self.name}.{expert}", members, stacking)
        return mlps

    @cached_property
    def widths(self) -> set[int]:
        return {mlp.width for mlp in self.mlps.values()}

    @cached_property
    def projection_names(self) -> set[str]:
        return {each.name for mlp in self.mlps.values() for each in mlp.weights if is_projection(each)}

    @cached_property
    def _by_expert(self) -> dict[int | None, list[Weight]]:
        """Every rank needs what is under None, which includes input scales: kernels take their maximum."""
        found: dict[int | None, list[Weight]] = {}
        for weight in self.weights:
            for_all = is_activation_scale(weight.name) and math.prod(weight.shape) == 1
            found.setdefault(None if for_all else weight.role.expert, []).append(weight)
        return found

    @cached_property
    def _strangers(self) -> list[Weight]:
        return [
            weight
            for weight in self.weights
            if not (is_projection(weight) and (weight.role.expert is not None or is_stacked(weight)))
            and not is_activation_scale(weight.name)
        ]

    @cached_property
    def _group(self) -> int:
        return math.lcm(*(mlp.group for mlp in self.mlps.values()))

    def _unit(self, layout: Layout) -> int:
        return self._group if layout.align == "group" else layout.align

    def _check_map(self, placed: set[int]) -> None:
        if unknown := sorted(expert for expert in placed if expert >= self.count):
            raise LayoutError(
                f"expert_map names expert {listing(unknown)}, but {self.name} has only 0 to {self.count - 1}."
            )
        if omitted := sorted(set(range(self.count)) - placed):
            raise LayoutError(
                f"expert_map omits expert {listing(omitted)} of the {self.count} in {self.name}. "
                "Every expert needs a slot on some rank."
            )

    def _stacking(self, members: list[Weight]) -> str:
        """The axes come from the caller or the family, and must agree with the shapes."""
        stacks = [each for each in members if each.role.leaf == "weight" and is_projection(each)]
        fitting = [each for each in (OUT_IN, IN_OUT) if self._fits(stacks, each)]
        stated = self.declared_stacking or self.model.family.stacking
        if stated is not None and (OUT_IN if stated == OUT_IN else IN_OUT) in fitting:
            return stated
        # Shapes cannot show interleaving, which the known (in, out) experts with biases have.
        biased = any(each.role.module == "gate_up" and each.role.leaf == "bias" for each in members)
        if stated is None and len(fitting) == 1 and not (biased and fitting == [IN_OUT]):
            return fitting[0]
        shapes = " and ".join(f"{each.name} {each.shape}" for each in stacks)
        if stated is not None or not fitting:
            problem = f"do not fit {stated or 'either orientation'} with a hidden size of {self.model.hidden}"
        else:
            problem = f"do not show how the {self.model.type!r} family stores its experts"
        raise LayoutError(
            f"The shapes {shapes} {problem}. Declare their axes with Layout(rules={{'*.experts': STYLE}}), where "
            "STYLE is 'out_in' for (experts, out, in), 'in_out' for (experts, in, out), or "
            "'in_out_interleaved' if gate and up also alternate. An export takes the same `rules`."
        )

    def _fits(self, stacks: list[Weight], stacking: str) -> bool:
        hidden = {self.model.hidden} if self.model.known and self.model.hidden else set()
        widths = set()
        for weight in stacks:
            outputs, inputs = weight.shape[1:] if stacking == OUT_IN else weight.shape[:0:-1]
            module = weight.role.module
            hidden.add(outputs if module == "down" else inputs)
            widths.add(inputs if module == "down" else outputs / 2 if module == "gate_up" else outputs)
        return len(hidden) <= 1 and len(widths) <= 1


def experts_of(catalog: Catalog, rules: Mapping[str, str] | None = None) -> list[Experts]:
    """Each `<experts>` module, under no layout."""
    members: dict[str, list[Weight]] = {name: [] for name in catalog.expert_counts}
    for weight in catalog.weights.values():
        members.get(weight.role.block, []).append(weight)
    _, stackings = apply_rules(rules or {}, catalog.weights.values())
    return [
        Experts(name, weights, catalog.model_config, catalog.expert_counts[name], stackings.get(name), None)
        for name, weights in members.items()
    ]
