"""Attention is cut between heads."""

from dataclasses import dataclass
from functools import cached_property

from shardload.boxes import Region, narrowed, share, whole
from shardload.catalog.weights import Weight
from shardload.errors import LayoutError, listing
from shardload.families.config import ModelConfig
from shardload.planning.blocks import Block
from shardload.planning.layout import Layout, Position

QUERY, KV = "query", "KV"
# For each projection, the axis that runs over heads, and which heads those are.
_PROJECTIONS = {
    "q": (0, QUERY),
    "q_b": (0, QUERY),
    "kv_b": (0, QUERY),
    "o": (1, QUERY),
    "k": (0, KV),
    "v": (0, KV),
}
_MOST_SUGGESTED = 1024
_LINEAR_ATTENTION = ("conv1d", "A_log")


def is_known_attention(weights: list[Weight]) -> bool:
    """Cutting only the familiar half of an unfamiliar attention would give ranks parts that do not meet."""
    modules = {weight.role.module for weight in weights}
    strangers = [weight for weight in weights if not weight.role.module]
    if any(mark in weight.name for weight in strangers for mark in _LINEAR_ATTENTION):
        return False
    complete = bool(modules & {"q", "q_b"}) and "o" in modules and bool(modules & {"k", "kv_b"})
    return complete or not any(len(weight.shape) > 1 for weight in strangers)


def check_heads(tp: int, heads: int, kv_heads: int) -> None:
    sizes = [
        size
        for size in range(1, min(heads, max(tp, _MOST_SUGGESTED)) + 1)
        if heads % size == 0 and 0 in (kv_heads % size, size % kv_heads)
    ]
    if tp not in sizes:
        raise LayoutError(
            f"tp={tp} does not suit {heads} query heads and {kv_heads} KV heads: it must divide "
            f"the first, and divide or be a multiple of the second. tp can be {listing(sizes, 16)}."
        )


@dataclass
class Attention(Block):
    model: ModelConfig

    def check(self, layout: Layout) -> None:
        if layout.tp == 1 or not self._cuts:
            return
        heads, kv_heads = self._heads(QUERY), self._heads(KV)
        if KV not in (which for _, which in self._cuts.values()):
            kv_heads = heads
        check_heads(layout.tp, heads, kv_heads)
        self._check_head_widths()

    def region(self, weight: Weight, layout: Layout, position: Position) -> Region:
        if layout.tp == 1 or weight.name not in self._cuts:
            return whole(weight.shape)
        axis, which = self._cuts[weight.name]
        heads = self._heads(which)
        parts = min(heads, layout.tp)  # with fewer heads than ranks, adjacent ranks hold the same one
        size = weight.shape[axis]
        own = share(size, parts, position.tp * parts // layout.tp, unit=size // heads)
        return narrowed(whole(weight.shape), axis, (own,))

    def uncovered(self) -> list[Weight]:
        return [weight for weight in self.weights if not weight.role.module]

    @cached_property
    def _projections(self) -> dict[str, Weight]:
        return {
            weight.role.module: weight
            for weight in self.weights
            if weight.role.module in _PROJECTIONS and weight.role.leaf == "weight" and len(weight.shape) == 2
        }

    @cached_property
    def _cuts(self) -> dict[str, tuple[int, str]]:
        cuts = ((weight.name, self._cut_of(weight)) for weight in self.weights if weight.shape)
        return {name: cut for name, cut in cuts if cut is not None}

    def _cut_of(self, weight: Weight) -> tuple[int, str] | None:
        module, leaf, length = weight.role.module, weight.role.leaf, weight.shape[0]
        if self._projections.get(module) is weight or (leaf == "bias" and module in _PROJECTIONS and module != "o"):
            return _PROJECTIONS[module]
        if module == "sinks":
            return 0, QUERY
        which = QUERY if module.startswith("q") else KV
        heads = self.model.heads if which == QUERY else self.model.kv_heads
        if module in ("q_norm", "k_norm"):
            # Most norms span one head and serve them all. Some span all heads, or have a row for each.
            projection = self._projections.get(module[0])
            full_width = projection is not None and length == projection.shape[0]
            return (0, which) if full_width or (len(weight.shape) == 2 and length == heads) else None
        if module in ("q_scale", "k_scale", "v_scale") or leaf in ("k_scale", "v_scale"):
            return (0, which) if length == heads and length > 1 else None
        return None

    def _heads(self, which: str) -> int:
        heads = self.model.heads if which == QUERY else self.model.kv_heads
        if heads is None:
            raise LayoutError(f"To cut {self.name} between heads, config.json needs num_attention_heads.")
        return heads

    def _check_head_widths(self) -> None:
        """A wrong head count in the config would otherwise move cuts into the middle of heads."""
        widths = {}
        for weight in self.weights:
            if weight.name in self._cuts:
                axis, which = self._cuts[weight.name]
                widths[weight.name] = weight.shape[axis] / self._heads(which)
        width = {module: widths[weight.name] for module, weight in self._projections.items()}
        gated = "q" in width and "k" in width and width["q"] == 2 * width["k"] == 2 * width.get("o", width["k"])
        pairs = [("v", "o")] if gated else [("v", "o"), ("q", "k")]
        unequal = any(width[one] != width[other] for one, other in pairs if one in width and other in width)
        if unequal or not all(each.is_integer() and each for each in widths.values()):
            shapes = ", ".join(f"{module} {weight.shape}" for module, weight in self._projections.items())
            raise LayoutError(
                f"{self.name} ({shapes}) is not made of {self._heads(QUERY)} query heads and {self._heads(KV)} "
                f"KV heads, as the config says. Mend the config, or keep it whole with "
                f"rules={{{self.name!r}: 'replicate'}}."
            )
