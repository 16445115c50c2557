"""The sharding spec: a checkpoint's weights grouped into blocks, and the blocks of each pipeline stage."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate, chain

from shardload.boxes import share
from shardload.catalog.catalog import Catalog
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError
from shardload.families.blocks import MLP, Attention, Block, Unknown, Vocabulary
from shardload.families.experts import Experts
from shardload.families.names import Kind, WeightRole
from shardload.families.rules import Declared, apply_rules
from shardload.formats.encoding import Grids
from shardload.planning.expert_maps import maps_by_layer
from shardload.planning.grids import cuts_inside_cells, finer_grids, split_cell
from shardload.planning.layout import Layout


class ShardingSpec:
    """Creating one raises a LayoutError unless every rank of the layout can have its share."""

    def __init__(self, catalog: Catalog, layout: Layout) -> None:
        self.catalog, self.layout = catalog, layout
        weights = catalog.weights.values()
        cuts, self._stackings = apply_rules(layout.rules, weights) if layout.rules else ({}, {})
        groups: dict[tuple[Kind, str, str | None], list[Weight]] = {}
        for weight in weights:
            style = cuts.get(weight.name)
            name = weight.role.block if style is None else weight.name.rpartition(".")[0]
            groups.setdefault((weight.role.kind, name, style), []).append(weight)
        roles = [members[0].role for members in groups.values()]
        stored_layers = (role.layer + 1 for role in roles if role.layer is not None and not role.mtp)
        self._layers = catalog.model_config.layers or max(stored_layers, default=0)
        self._stage_ends = list(accumulate(self._layers_per_stage()))
        stores_head = any(role.kind is Kind.HEAD for role in roles)
        self._ties_head = catalog.model_config.ties_head is not False and not stores_head
        moe_layers = sorted({self._layer_of(role) for role in roles if role.block in self.catalog.expert_counts})
        given = layout.expert_map
        self._expert_maps = {} if given is None else maps_by_layer(given, moe_layers, self._layers)

        self.stages: list[list[Block]] = [[] for _ in range(layout.pp)]
        for (_, name, style), members in groups.items():
            block = self._block(name, members) if style is None else Declared(name, members, style)
            block.check(layout)
            for stage in self._stages_of(members[0].role):
                self.stages[stage].append(block)

    def grids(self, regrid: bool) -> Grids:
        """Return the finer scale grids that packed shards need. If any rank's cut is impossible, all ranks raise."""
        for block, weight, cut in self._split_cells:
            if not regrid or weight.encoding.fixed_grid:
                alignable = isinstance(block, MLP | Experts | Declared) and self.layout.align != "group"
                ways_out = ['align="group" (--align group)' if alignable else "a layout that cuts between them"]
                ways_out += [] if weight.encoding.fixed_grid else ["regrid=True (--regrid)"]
                raise split_cell(weight, cut, ways_out)
        return finer_grids((weight, cut) for _, weight, cut in self._split_cells)

    @cached_property
    def _split_cells(self) -> list[tuple[Block, Weight, tuple[int, int]]]:
        return [
            (block, weight, cut)
            for block in chain(*self.stages)
            for weight, region in block.all_shares(self.layout)
            for cut in cuts_inside_cells(weight, region)
        ]

    def _block(self, name: str, weights: list[Weight]) -> Block:
        role = weights[0].role
        match role.kind:
            case Kind.EMBEDDING | Kind.HEAD:
                return Vocabulary(name, weights)
            case Kind.ATTENTION | Kind.MIXER if Attention.understands(weights):
                return Attention(name, weights, self.catalog.model_config)
            case Kind.MLP | Kind.SHARED_EXPERT if MLP.understands(weights):
                return MLP(name, weights)
            case Kind.EXPERTS if name in self.catalog.expert_counts:
                expert_map = self._expert_maps.get(self._layer_of(role))
                return Experts(name, weights, self.catalog, self._stackings.get(name), expert_map)
            case Kind.ROUTER | Kind.NORM | Kind.FINAL_NORM:
                return Block(name, weights)
        return Unknown(name, weights)

    def _layer_of(self, role: WeightRole) -> int:
        return (role.layer or 0) + (self._layers if role.mtp else 0)

    def _stages_of(self, role: WeightRole) -> set[int]:
        last = self.layout.pp - 1
        if role.layer is not None or role.mtp:
            # Multi-token prediction layers come after the model's own, so they join the last stage.
            return {min(bisect_right(self._stage_ends, self._layer_of(role)), last)}
        if role.kind is Kind.EMBEDDING:
            return {0, last} if self._ties_head else {0}
        return {last} if role.kind in (Kind.HEAD, Kind.FINAL_NORM) else set(range(last + 1))

    def _layers_per_stage(self) -> list[int]:
        given, pp = self.layout.stage_layers, self.layout.pp
        if given is not None and sum(given) != self._layers:
            raise LayoutError(f"stage_layers {given} add up to {sum(given)}, but the model has {self._layers} layers.")
        if given is None and pp > max(self._layers, 1):
            raise LayoutError(f"pp={pp} is more than the model's {self._layers} layers. Lower pp.")
        return list(given or (len(share(self._layers, pp, stage)) for stage in range(pp)))
