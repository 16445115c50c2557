"""The sizes of each kind of parallelism, and each rank's index along them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, cast

from shardload.errors import LayoutError, as_count, as_flag, listing
from shardload.families.family import STACKINGS

Slots = tuple[tuple[int, ...], ...]
"""For each EP rank, the expert id in each of its slots."""
ExpertMap = Slots | tuple[Slots, ...] | dict[int, Slots]
"""One map for all layers, or one for each."""

COLWISE, ROWWISE = "colwise", "rowwise"
CUTS = (COLWISE, ROWWISE, "replicate")
STYLES = (*CUTS, *STACKINGS)
"""What a rule may say of a module."""
_LARGEST_VOCAB_MULTIPLE = 1 << 20


class Position(NamedTuple):
    """A rank's index along each kind of parallelism."""

    pp: int = 0
    tp: int = 0
    ep: int = 0
    etp: int = 0


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """How a model is divided among ranks. docs/layouts.md has the full rules.

    Args:
        tp: Ways to cut attention, dense MLPs, shared experts and the vocabulary.
        ep: Sets to divide the routed experts into.
        pp: Pipeline stages.
        etp: Ways to cut each routed expert. By default `tp // ep` where `ep` divides `tp`, else 1.
        expert_map: Each EP rank's expert ids; or a list or dict of such maps, by layer. Ids may repeat.
        align: MLP widths are cut on multiples of this number, or with "group" on whole groups and blocks.
        vocab_multiple: Pad the vocabulary with zero rows to a multiple of this before cutting it.
        stage_layers: The number of layers in each stage.
        rules: Glob patterns of modules, each mapped to "colwise", "rowwise" or "replicate", or, for stacked
            experts, to how they are stored: "out_in", "in_out", "in_out_interleaved" or "out_in_interleaved".
        cut_all: False keeps whole the blocks that have a fused weight, such as a fused QKV or a Mamba mixer's.
    """

    tp: int
    ep: int
    pp: int
    etp: int
    expert_map: ExpertMap | None
    align: int | Literal["group"]
    vocab_multiple: int | None
    stage_layers: tuple[int, ...] | None
    rules: dict[str, str] | None
    cut_all: bool = True

    def __init__(
        self,
        *,
        tp: int = 1,
        ep: int = 1,
        pp: int = 1,
        etp: int | None = None,
        expert_map: Sequence[Any] | Mapping[Any, Any] | None = None,
        align: int | Literal["group"] = 1,
        vocab_multiple: int | None = None,
        stage_layers: Sequence[int] | None = None,
        rules: Mapping[str, str] | None = None,
        cut_all: bool = True,
    ) -> None:
        tp, ep, pp = as_count("tp", tp), as_count("ep", ep), as_count("pp", pp)
        by_group = isinstance(align, str) and align == "group"
        vars(self).update(
            tp=tp,
            ep=ep,
            pp=pp,
            etp=_default_etp(tp, ep) if etp is None else as_count("etp", etp),
            expert_map=None if expert_map is None else _expert_map(expert_map, ep),
            align="group" if by_group else as_count('align, unless it is "group",', align),
            vocab_multiple=None if vocab_multiple is None else _vocab_multiple(vocab_multiple),
            stage_layers=None if stage_layers is None else _stage_layers(stage_layers, pp),
            rules=None if rules is None else _rules(rules),
            cut_all=as_flag("cut_all", cut_all),
        )

    @property
    def world_size(self) -> int:
        """The number of ranks that hold one copy of the model. Further ranks are replicas."""
        return self.pp * math.lcm(self.tp, self.ep * self.etp)

    def position(self, rank: int | Position) -> Position:
        if isinstance(rank, Position):
            for axis, index in rank._asdict().items():
                if as_count(f"A position's {axis}", index, least=0) >= getattr(self, axis):
                    raise LayoutError(f"{rank} is outside {self}, where {axis} is {getattr(self, axis)}.")
            return rank
        rank = as_count("rank", rank, least=0) % self.world_size
        stage = rank // (self.world_size // self.pp)
        return Position(stage, rank % self.tp, rank // self.etp % self.ep, rank % self.etp)

    def __hash__(self) -> int:
        return hash((self.tp, self.ep, self.pp, self.etp, self.align))

    def __repr__(self) -> str:
        usual = {"tp": 1, "ep": 1, "pp": 1, "etp": _default_etp(self.tp, self.ep), "align": 1, "cut_all": True}
        settings = ((field.name, getattr(self, field.name)) for field in fields(self))
        return f"Layout({', '.join(f'{key}={value!r}' for key, value in settings if value != usual.get(key))})"


def _vocab_multiple(given: int) -> int:
    multiple = as_count("vocab_multiple", given)
    if multiple > _LARGEST_VOCAB_MULTIPLE:
        raise LayoutError(f"vocab_multiple must be at most {_LARGEST_VOCAB_MULTIPLE}, such as 128, not {multiple}.")
    return multiple


def _default_etp(tp: int, ep: int) -> int:
    return 1 if tp % ep else tp // ep


def _listed(what: str, value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | range):
        raise LayoutError(f"{what} must be a list, not {value!r}.")
    return [entry.tolist() if hasattr(entry, "tolist") else entry for entry in value]


def _expert_map(given: Any, ep: int) -> ExpertMap:
    if isinstance(given, Mapping):
        maps = {}
        for key, layer_map in given.items():
            slots = _slots(layer_map, ep)
            # JSON turns a layer's number into a string.
            layer = int(key) if isinstance(key, str) and key.isdecimal() else key
            maps[as_count("A layer in expert_map", layer, 0)] = slots
        return maps
    entries = [_listed("Each entry of expert_map", entry) for entry in _listed("expert_map", given)]
    is_by_layer = any(isinstance(member, list | tuple | range) for entry in entries for member in entry)
    if is_by_layer:
        return tuple(_slots(layer_map, ep) for layer_map in entries)
    return _slots(entries, ep)


def _slots(given: Any, ep: int) -> Slots:
    ranks = [_listed("Each EP rank's entry in expert_map", ids) for ids in _listed("expert_map", given)]
    if len(ranks) != ep:
        raise LayoutError(f"expert_map lists {len(ranks)} EP ranks, but ep is {ep}. Give one list for each.")
    return tuple(tuple(as_count("An id in expert_map", expert, 0) for expert in ids) for ids in ranks)


def _stage_layers(given: Any, pp: int) -> tuple[int, ...]:
    counts = tuple(as_count("A count in stage_layers", count, 0) for count in _listed("stage_layers", given))
    if len(counts) != pp:
        raise LayoutError(f"stage_layers has {len(counts)} counts, but pp is {pp}. Give one for each stage.")
    return counts


def _rules(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) and given[key] in STYLES for key in given):
        raise LayoutError(f"rules must map glob patterns to one of {', '.join(STYLES)}; got {given!r}.")
    return dict(given)


def maps_by_layer(given: ExpertMap, moe_layers: list[int], layer_count: int) -> dict[int, Slots]:
    """Return the map of each layer. Those from `layer_count` on are MTP layers, for which a map is optional."""
    if not moe_layers:
        raise LayoutError("expert_map needs routed experts, and this checkpoint has none. Leave it out.")
    if isinstance(given, tuple) and not any(isinstance(member, tuple) for entry in given for member in entry):
        return dict.fromkeys(moe_layers, cast(Slots, given))
    required = [layer for layer in moe_layers if layer < layer_count]
    every_layer = range(max(layer_count, moe_layers[-1] + 1))
    if isinstance(given, tuple):
        numberings = (range(layer_count), required, every_layer, moe_layers)
        numbering = next((layers for layers in numberings if len(layers) == len(given)), None)
        if numbering is None:
            raise LayoutError(
                f"expert_map has {len(given)} layers, but the model has {layer_count}, of which "
                f"{len(required)} have experts. Give a map for each, or a dict by layer number."
            )
        given = dict(zip(numbering, cast(tuple[Slots, ...], given), strict=True))
    if strays := [layer for layer in given if layer not in every_layer]:
        raise LayoutError(f"expert_map has layer {listing(strays)}, but the layers are 0 to {every_layer[-1]}.")
    if omitted := [layer for layer in required if layer not in given]:
        raise LayoutError(f"expert_map omits layer {listing(omitted)}. Give every MoE layer a map.")
    return given
