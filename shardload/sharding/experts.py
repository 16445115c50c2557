"""Routed experts: which of them a rank holds, and which part of each."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, product
from typing import NamedTuple

from shardload.boxes import Region, narrowed, runs_of, share, whole
from shardload.checkpoint.checkpoint import Checkpoint, table_of
from shardload.checkpoint.expert_counts import is_stacked, own_stacking
from shardload.checkpoint.weight import Weight
from shardload.core.sources import Sources
from shardload.errors import LayoutError, listing
from shardload.families.family import IN_OUT, OUT_IN, OUTPUTS_FIRST
from shardload.families.names import is_activation_scale
from shardload.sharding.blocks import MLP, Block, check_width, is_projection
from shardload.sharding.layout import Layout, Position, Slots
from shardload.sharding.rules import apply_rules

_signature = operator.attrgetter("signature")


class ExpertRun(NamedTuple):
    """Neighbouring experts that are alike, and that a rank holds. A run may also be of weights that are no expert's."""

    samples: list[Weight]
    """The weights of an expert that is like them."""
    regions: list[Region]
    experts: list[int]


class Experts(Block):
    """One layer's `<experts>` module, whether it stores each expert apart or stacks them.

    Its `weights` are the checkpoint's samples, which stand for the experts that are stored like them.
    """

    def __init__(
        self,
        name: str,
        weights: list[Weight],
        checkpoint: Checkpoint,
        stacking: str | None,
        expert_map: Slots | None = None,
    ) -> None:
        super().__init__(name, weights)
        self._table = table_of(checkpoint)
        self.model = checkpoint.model_config
        self.count = checkpoint.expert_counts[name]
        self.declared_stacking = stacking
        self.expert_map = expert_map

    def _settings(self) -> tuple[object, ...]:
        like_samples = [tuple(self._table.experts_like(weight)) for weight in self.weights]
        return self.model, self.count, self.declared_stacking, self.expert_map, *like_samples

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
            unknown = [weight for mlp in self.distinct_mlps for weight in mlp.unknown_weights]
            if unknown:
                raise LayoutError(
                    f"etp={layout.etp} cuts each expert's width, and it is not known what that means for "
                    f"{unknown[0].name} {unknown[0].shape}. Use etp=1, which keeps each expert whole."
                )

    def slots(self, layout: Layout, position: Position) -> tuple[int, ...]:
        """Return the id of the expert in each of a rank's slots."""
        if self.expert_map is not None:
            return self.expert_map[position.ep]
        return tuple(share(self.count, layout.ep, position.ep))

    def cut(self, width: int, layout: Layout, position: Position) -> range:
        """Return a rank's part of each expert's width."""
        return share(width, layout.etp, position.etp, self._unit(layout))

    def shares(self, layout: Layout, position: Position) -> Iterator[tuple[Weight, Region]]:
        for run in self.runs(layout, position):
            for weights in zip(*self.columns(run), strict=True):
                yield from zip(weights, run.regions, strict=True)

    def runs(self, layout: Layout, position: Position) -> Iterator[ExpertRun]:
        """Yield all that a rank holds: first what every rank needs, and then its experts in order."""
        slots = self.slots(layout, position)
        common = self._by_sample.get(None, [])
        for weight, region in zip(common, self._regions_of(None, slots, layout, position), strict=True):
            yield ExpertRun([weight], [region], self._table.experts_like(weight))
        regions: dict[int | None, list[Region]] = {}
        for sample, experts in groupby(sorted(set(slots)), self._sample_of.get):
            if sample is not None:
                first = self._first_alike[sample]
                if first not in regions:
                    regions[first] = self._regions_of(sample, slots, layout, position)
                yield ExpertRun(self._by_sample[sample], regions[first], list(experts))

    def columns(self, run: ExpertRun) -> list[Sequence[Weight]]:
        """Return, for each of a run's samples, that weight of each of its experts."""
        return [self._table.of_experts(sample, run.experts) for sample in run.samples]

    def _regions_of(
        self, expert: int | None, slots: tuple[int, ...], layout: Layout, position: Position
    ) -> list[Region]:
        """Return a rank's region of each weight in `_by_sample[expert]`."""
        mlp = self.mlps.get(expert) if layout.etp > 1 else None
        cut = self.cut(mlp.width, layout, position) if mlp else range(0)
        regions = []
        for weight in self._by_sample.get(expert, []):
            region = mlp.region_for(weight, cut) if mlp else whole(weight.shape)
            if is_stacked(weight):
                region = narrowed(region, 0, runs_of(slots))
            regions.append(region)
        return regions

    def all_shares(self, layout: Layout) -> Iterator[tuple[Weight, Region]]:
        if layout.etp == 1:
            return
        kinds = {}
        for mlp in reversed(self.distinct_mlps):  # so that each kind ends with its first weight, which errors name
            for weight in mlp.weights:
                kinds[weight.encoding, weight.shape, weight.role.module] = mlp, weight
        for rank, (mlp, weight) in product(range(layout.etp), kinds.values()):
            yield weight, mlp.region_for(weight, self.cut(mlp.width, layout, layout.position(rank)))

    def uncovered(self) -> list[Weight]:
        return self._unknown

    @property
    def for_all(self) -> list[Weight]:
        """The weights that every rank gets, since they are neither one expert's nor a known stack."""
        return [weight for weight in self._by_sample.get(None, ()) if not is_stacked(weight)]

    @property
    def are_alike(self) -> bool:
        """Whether all numbered experts are stored in the same way."""
        return len(set(self._first_alike.values()) - {None}) <= 1

    @cached_property
    def mlps(self) -> dict[int | None, MLP]:
        """The experts that can be cut, by id. Like experts share the first one's. None has the stacked weights."""
        mlps: dict[int | None, MLP] = {}
        for sample, first in self._first_alike.items():
            weights = self._by_sample[sample]
            members = list(filter(is_stacked, weights)) if sample is None else weights
            if sample == first and _is_mlp(members):
                mlps[first] = self._stacked(members) if first is None else MLP(f"{self.name}.{first}", members)
            if sample is not None and first in mlps:
                mlps |= dict.fromkeys(self._table.experts_like(weights[0]), mlps[first])
        return mlps

    @cached_property
    def distinct_mlps(self) -> list[MLP]:
        return list(dict.fromkeys(self.mlps.values()))

    @cached_property
    def widths(self) -> set[int]:
        return {mlp.width for mlp in self.distinct_mlps}

    @cached_property
    def projections(self) -> list[Sources[Weight]]:
        """For each matrix and bias of an expert, that weight of every expert, or the one weight that stacks them."""
        if None in self.mlps:
            return [Sources([[weight]]) for weight in self.mlps[None].weights if is_projection(weight)]
        found: defaultdict[tuple[str, str], Sources[Weight]] = defaultdict(Sources)
        numbered = sorted(self._sample_of.keys() & self.mlps.keys())
        for sample, neighbours in groupby(numbered, self._sample_of.get):
            experts = list(neighbours)
            for weight in filter(is_projection, self._by_sample[sample]):
                found[weight.role.module, weight.role.leaf].extend(self._table.of_experts(weight, experts))
        return list(found.values())

    @cached_property
    def projection_names(self) -> set[str]:
        return {weight.name for weights in self.projections for weight in weights}

    @cached_property
    def _by_sample(self) -> dict[int | None, list[Weight]]:
        """The key None has what every rank needs. That includes input scales, because kernels take their maximum."""
        found: defaultdict[int | None, list[Weight]] = defaultdict(list)
        for weight in self.weights:
            for_all = is_activation_scale(weight.name) and math.prod(weight.shape) == 1
            found[None if for_all else weight.role.expert].append(weight)
        return dict(found)

    @cached_property
    def _sample_of(self) -> dict[int, int]:
        """For each expert, the one that stands for it."""
        samples: dict[int, int] = {}
        for sample, weights in self._by_sample.items():
            if sample is not None:
                samples |= dict.fromkeys(self._table.experts_like(weights[0]), sample)
        return samples

    @cached_property
    def _first_alike(self) -> dict[int | None, int | None]:
        """For each sample, the first whose weights are like its own. Their cuts are worked out only once."""
        firsts: dict[tuple[object, ...], int | None] = {}
        return {
            sample: firsts.setdefault((sample is None, *map(_signature, weights)), sample)
            for sample, weights in self._by_sample.items()
        }

    @cached_property
    def _unknown(self) -> list[Weight]:
        # One expert of each kind shows whether all need to be searched.
        firsts = (weight for expert in set(self._first_alike.values()) for weight in self._by_sample[expert])
        if not any(map(_is_unknown, firsts)):
            return []
        unknown = Sources(map(self._table.like, filter(_is_unknown, self.weights)))
        return sorted(unknown, key=operator.attrgetter("name"))

    @cached_property
    def _group(self) -> int:
        return math.lcm(*(mlp.group for mlp in self.distinct_mlps))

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

    def _stacked(self, members: list[Weight]) -> MLP:
        return MLP(self.name, members, self._stacking(members))

    def _stacking(self, members: list[Weight]) -> str:
        """Return how the experts are stacked. What the caller's rule or the family says must fit the shapes."""
        stacks = [weight for weight in members if weight.role.leaf == "weight" and is_projection(weight)]
        fitting = [stacking for stacking in (OUT_IN, IN_OUT) if self._fits(stacks, stacking)]
        candidates = (self.declared_stacking, *map(own_stacking, stacks), self.model.family.stacking)
        stated = next((stacking for stacking in candidates if stacking), None)
        if stated is not None and (OUT_IN if stated in OUTPUTS_FIRST else IN_OUT) in fitting:
            return stated
        # Shapes cannot show interleaving, and gpt-oss, whose experts are (in, out) with biases, is interleaved.
        biased = any(weight.role.module == "gate_up" and weight.role.leaf == "bias" for weight in members)
        if stated is None and len(fitting) == 1 and not (biased and fitting == [IN_OUT]):
            return fitting[0]
        shapes = " and ".join(f"{weight.name} {weight.shape}" for weight in stacks)
        if stated is not None or not fitting:
            problem = f"do not fit {stated or 'either orientation'} with a hidden size of {self.model.hidden}"
        else:
            problem = f"do not show how the {self.model.type!r} family stores its experts"
        raise LayoutError(
            f"The shapes {shapes} {problem}. Declare their axes with Layout(rules={{'*.experts': STYLE}}), where "
            "STYLE is 'out_in' for (experts, out, in), 'in_out' for (experts, in, out), or "
            "either with '_interleaved' after it if gate and up alternate. An export takes the same `rules`."
        )

    def _fits(self, stacks: list[Weight], stacking: str) -> bool:
        hidden = {self.model.hidden} if self.model.known and self.model.hidden else set()
        widths: set[float] = set()
        for weight in stacks:
            outputs, inputs = weight.shape[1:] if stacking == OUT_IN else reversed(weight.shape[1:])
            if weight.role.module == "down":
                hidden.add(outputs)
                widths.add(inputs)
            else:
                hidden.add(inputs)
                widths.add(outputs / 2 if weight.role.module == "gate_up" else outputs)
        return len(hidden) <= 1 and len(widths) <= 1


def experts_of(checkpoint: Checkpoint, rules: Mapping[str, str] | None = None) -> list[Experts]:
    """Return each `<experts>` module that may be given another form, without checking a layout."""
    members: dict[str, list[Weight]] = {name: [] for name in checkpoint.expert_counts}
    weights = table_of(checkpoint)
    for weight in weights.samples.values():
        if weight.role.block in members:
            members[weight.role.block].append(weight)
    _, stackings = apply_rules(rules, weights.values()) if rules else ({}, {})
    portable = ((name, own) for name, own in members.items() if own[0].role.is_portable)
    return [Experts(name, own, checkpoint, stackings.get(name)) for name, own in portable]


def _is_mlp(weights: list[Weight]) -> bool:
    """An unknown matrix may stand in for a projection, so the usual ones must be there beside it."""
    modules = {weight.role.module for weight in weights if is_projection(weight)}
    is_complete = "down" in modules and bool(modules & {"up", "gate_up"})
    return is_complete or (bool(modules) and all(weight.role.module or len(weight.shape) < 2 for weight in weights))


def _is_unknown(weight: Weight) -> bool:
    is_known = is_stacked(weight) or (is_projection(weight) and weight.role.expert is not None)
    return not is_known and not is_activation_scale(weight.name)
