"""The sharding spec: a checkpoint's weights grouped into blocks, and the blocks of each pipeline stage."""

import copy
import math
from bisect import bisect_right
from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import accumulate, chain

from shardload.boxes import Region, share
from shardload.checkpoint.checkpoint import Checkpoint, table_of
from shardload.checkpoint.expert_counts import own_stacking
from shardload.checkpoint.weight import Weight
from shardload.errors import LayoutError
from shardload.families.family import FLAT
from shardload.families.names import Kind, WeightRole
from shardload.formats.encoding import WHOLE, Encoding, Grids
from shardload.formats.slicing import is_indivisible
from shardload.sharding.attention import Attention
from shardload.sharding.blocks import MLP, Block, Unknown, Vocabulary
from shardload.sharding.experts import Experts
from shardload.sharding.flat_experts import FlatExperts
from shardload.sharding.layout import Layout, maps_by_layer
from shardload.sharding.packed import check_sliceable
from shardload.sharding.rules import Declared, apply_rules
from shardload.sharding.unsplit import check_split

_MOST_LAYERS = 1024


class ShardingSpec:
    """Creating one raises a LayoutError unless every rank of the layout can have its share."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self.checkpoint = checkpoint
        self.layout = layout
        weights = table_of(checkpoint)
        cuts, self._stackings = apply_rules(layout.rules, weights.values()) if layout.rules else ({}, {})
        groups: dict[tuple[Kind, str, str | None], list[Weight]] = {}
        for weight in weights.samples.values():
            style = cuts.get(weight.name)
            name = weight.role.block if style is None else weight.name.rpartition(".")[0]
            groups.setdefault((weight.role.kind, name, style), []).append(weight)
        roles = [members[0].role for members in groups.values()]
        stored_layers = (role.layer + 1 for role in roles if role.layer is not None and not role.mtp)
        self._layers = checkpoint.model_config.layers or max(stored_layers, default=0)
        self._stage_ends = list(accumulate(self._layers_per_stage()))
        stores_head = any(role.kind is Kind.HEAD for role in roles)
        self._ties_head = checkpoint.model_config.ties_head is not False and not stores_head
        moe_layers = sorted({self._layer_of(role) for role in roles if role.block in self.checkpoint.expert_counts})
        given = layout.expert_map
        self._expert_maps = {} if given is None else maps_by_layer(given, moe_layers, self._layers)

        self.stages: list[list[Block]] = [[] for _ in range(layout.pp)]
        checked: set[Hashable] = set()
        for (_, name, style), members in groups.items():
            block = self._block(name, members) if style is None else Declared(name, members, style)
            if block.signature not in checked:
                block.check(layout)
                checked.add(block.signature)
            for stage in self.stages_of(members[0].role):
                self.stages[stage].append(block)
        if layout.ep > 1:
            check_split(dict.fromkeys(chain(*self.stages)), checkpoint.model_config)

    def without_blocks(self, layout: Layout) -> "ShardingSpec":
        """Return this spec under other sizes. The caller fills its `stages`, and checks them."""
        spec = copy.copy(self)
        vars(spec).pop("_split_cells", None)
        spec.layout, spec.stages = layout, []
        spec._stage_ends = list(accumulate(spec._layers_per_stage()))
        return spec

    def grids(self, regrid: bool) -> Grids:
        """Return the finer scale grids that packed shards need. If any rank's cut is impossible, all ranks raise."""
        for block, weight, cut in self._split_cells:
            if not regrid or weight.encoding.fixed_grid:
                alignable = isinstance(block, MLP | Experts | Declared) and self.layout.align != "group"
                ways_out = ['align="group" (--align group)' if alignable else "a layout that cuts between them"]
                if not weight.encoding.fixed_grid:
                    ways_out.append("regrid=True (--regrid)")
                if isinstance(block, Attention) and block.is_fused:
                    ways_out.append("cut_all=False (--no-cut-all)")
                raise split_cell(weight, cut, ways_out)
        return finer_grids((weight, cut) for _, weight, cut in self._split_cells)

    @cached_property
    def _split_cells(self) -> list[tuple[Block, Weight, tuple[int, int]]]:
        """Each cut of any rank that falls inside a cell, with its `Block` and its weight."""
        kinds: dict[Hashable, Block] = {}
        for block in chain(*self.stages):
            kinds.setdefault(block.signature, block)
        splits = []
        for block in kinds.values():
            if not any(weight.encoding.quantized for weight in block.weights):
                continue
            for weight, region in block.all_shares(self.layout):
                splits += [(block, weight, cut) for cut in cuts_inside_cells(weight, region)]
        return splits

    def _block(self, name: str, weights: list[Weight]) -> Block:
        role = weights[0].role
        match role.kind:
            case Kind.EMBEDDING | Kind.LAYER_EMBEDDING | Kind.HEAD:
                return Vocabulary(name, weights)
            case Kind.ATTENTION | Kind.MIXER:
                stays_whole = not self.layout.cut_all and any(weight.role.cut.is_fused for weight in weights)
                if not stays_whole:
                    attention = self._attention(name, weights)
                    if attention.is_understood:
                        return attention
            case Kind.MLP | Kind.SHARED_EXPERT:
                mlp = MLP(name, weights)
                if mlp.is_understood:
                    return mlp
            case Kind.EXPERTS if name in self.checkpoint.expert_counts:
                expert_map = self._expert_maps.get(self._layer_of(role))
                block = FlatExperts if own_stacking(weights[0]) == FLAT else Experts
                return block(name, weights, self.checkpoint, self._stackings.get(name), expert_map)
            case Kind.ROUTER | Kind.NORM | Kind.FINAL_NORM:
                return Block(name, weights)
        return Unknown(name, weights)

    def _attention(self, name: str, weights: list[Weight]) -> Attention:
        model = self.checkpoint.model_config
        role = weights[0].role
        own = Attention(name, weights, model.of_layer(role))
        if self.layout.tp == 1 or self._layer_of(role) < self._layers or not model.heads:
            return own
        # No config says which of the model's layers an MTP layer is like, so its shapes decide.
        layers = (WeightRole(role.kind, layer=layer) for layer in range(min(self._layers, _MOST_LAYERS)))
        others = (Attention(name, weights, sizes) for sizes in dict.fromkeys(map(model.of_layer, layers)))
        return next((block for block in chain([own], others) if block.is_understood and block.fits_config), own)

    def _layer_of(self, role: WeightRole) -> int:
        return (role.layer or 0) + (self._layers if role.mtp else 0)

    def stages_of(self, role: WeightRole) -> set[int]:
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


def cuts_inside_cells(weight: Weight, region: Region) -> list[tuple[int, int]]:
    """Return each cut that splits a group or a block, as its axis (-2 or -1) and its index. Raise if no grid helps."""
    encoding = weight.encoding
    check_sliceable(weight, region)
    # Shuffled groups are scattered along their axis, so every rank gets all of them.
    if not encoding.quantized or encoding.shuffled or is_indivisible(encoding, weight.shape):
        return []
    rows, columns = encoding.cell
    cells = {-2: 1 if encoding.chunk_rows else rows, -1: columns}
    cuts = []
    for axis, cell in cells.items():
        ends = [index for run in region[axis] if run for index in (run.start, run.stop)]
        cuts += [(axis, index) for index in ends if cell != WHOLE and index % cell and index != weight.shape[axis]]
    return cuts


def split_cell(weight: Weight, cut: tuple[int, int], ways_out: Iterable[str]) -> LayoutError:
    axis, index = cut
    return LayoutError(
        f"{weight.name} {weight.shape} would be cut at {index} along axis {len(weight.shape) + axis}, inside a "
        f"{'group' if 1 in weight.encoding.cell else 'block'} of {weight.encoding.cell[axis]} that shares a scale "
        f"({weight.format}), so it cannot stay packed. Use {', or '.join(ways_out)}."
    )


def finer_grids(cuts: Iterable[tuple[Weight, tuple[int, int]]]) -> Grids:
    """Return one new grid for all weights that share an old one, so that one config still describes them."""
    grids: dict[tuple[int, int], tuple[int, int]] = {}
    for weight, (axis, index) in cuts:
        cell = weight.encoding.cell
        sizes = list(grids.get(cell, cell))
        sizes[axis] = math.gcd(sizes[axis], index)
        # Kernels for square blocks take one size.
        grids[cell] = (sizes[axis],) * 2 if cell[0] == cell[1] else (sizes[0], sizes[1])
    return grids


def cell_on(grids: Grids, encoding: Encoding) -> tuple[int, int]:
    return encoding.cell if encoding.fixed_grid or encoding.shuffled else grids.get(encoding.cell, encoding.cell)
