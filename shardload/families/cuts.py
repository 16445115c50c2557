"""The terms in which a family's row says how tensor parallelism cuts a module.

A cut lists the sections of one axis. Each section is made of equal units, such as heads. A rank gets its share of
every section, joined in the stored order, so `Column(Q, KV, KV)` describes a fused QKV projection.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardload.checkpoint.weight import Weight
    from shardload.sharding.attention import Attention


@dataclass(frozen=True)
class Units:
    """Equal pieces of an axis, which are never cut in the middle."""

    count: str | None
    """The config key that says how many there are. None stands for channels, which are cut as an MLP's width is."""
    size: str | int | None = 1
    """The size of each, or its config key. The tensor gives it if this is None, or if the cut has no other section."""
    repeat: bool = False
    """If there are fewer units than ranks, adjacent ranks hold the same one. Otherwise such a layout is refused."""
    uneven: bool = False
    """If the block has one KV head, `tp` need not divide them."""
    name: str = ""
    """What errors call them. The default is `count`."""

    def __str__(self) -> str:
        return self.name or self.count or "channels"


Q = Units("num_attention_heads", "head_dim", name="query heads")
KV = Units("num_key_value_heads", "head_dim", repeat=True, name="KV heads")
CHANNELS = Units(None)


class Cut:
    is_named = True
    """Whether roles name the module. Exports, engines and the checks for absent weights look only at those."""

    def __init__(self, *sections: Units, by: Units | None = None) -> None:
        """With `by`, the axis has a chunk for each of those units, and each chunk has its part of every section."""
        self.sections, self.by = sections, by

    def axis(self, weight: Weight, block: Attention) -> int | None:
        """Return the axis of one of the module's weights that holds the sections, or None to keep it whole."""
        return None

    def covers(self, weight: Weight, block: Attention) -> bool:
        """Return whether this cut is known to be right for one of the module's weights."""
        return True


Whole = Cut()


class Column(Cut):
    """Cuts a projection's outputs and bias, a convolution's channels, or a vector. They lie along `axis`."""

    def __init__(self, *sections: Units, by: Units | None = None, axis: int = 0) -> None:
        super().__init__(*sections, by=by)
        self._axis = axis

    def axis(self, weight: Weight, block: Attention) -> int | None:
        # The axes of a projection that is not a matrix are unknown.
        known = len(weight.shape) == 2 or not weight.role.module.endswith("_proj")
        is_cut = weight.role.leaf == "bias" or (weight.role.leaf == "weight" and known)
        return self._axis % len(weight.shape) if is_cut else None

    def covers(self, weight: Weight, block: Attention) -> bool:
        return self.axis(weight, block) is not None


class PaddedColumn(Column):
    """Cuts a vector with an entry for each head. Any further entries are padding, which no rank of several gets."""


class BlockDiagonal(Column):
    """Cuts a projection that has rows for each group of heads. Ranks that share a group divide its inputs."""


class Row(Cut):
    """Cuts a projection's inputs. The bias stays whole, because it is added once, after the reduction."""

    def __init__(self, *sections: Units, axis: int = 1) -> None:
        super().__init__(*sections)
        self._axis = axis

    def axis(self, weight: Weight, block: Attention) -> int | None:
        return self._axis if weight.role.leaf == "weight" and len(weight.shape) == max(2, self._axis + 1) else None

    def covers(self, weight: Weight, block: Attention) -> bool:
        return weight.role.leaf == "bias" or self.axis(weight, block) is not None


class Norm(Cut):
    """Cuts a norm that is as wide as the projection it comes `after`, or has a row for each head.

    A norm that is one head wide serves all heads, and stays whole.
    """

    def __init__(self, heads: Units, after: str) -> None:
        super().__init__(heads)
        self._after = after

    def axis(self, weight: Weight, block: Attention) -> int | None:
        length, projection, heads = weight.shape[0], block.matrices.get(self._after), self.sections[0]
        full_width = length == (projection.shape[0] if projection else block.fused_width(heads))
        per_head = len(weight.shape) == 2 and length == block.stated_count(heads)
        return 0 if full_width or per_head else None


class Convolution(Norm):
    """Cuts a convolution that has a channel for each output of the projection that it comes `after`."""

    def covers(self, weight: Weight, block: Attention) -> bool:
        return self.axis(weight, block) is not None


class Scale(Cut):
    """Cuts a scale or zero point that has an entry for each head. One for the whole tensor stays whole."""

    def axis(self, weight: Weight, block: Attention) -> int | None:
        return 0 if 1 < weight.shape[0] == block.stated_count(self.sections[0]) else None


class Partner(Cut):
    """Cuts a gate, a sink or a norm that has a row for each head, or for each of the values that the heads put out.

    In an MLP, it has a row for each unit of the width.
    """

    is_named = False

    def axis(self, weight: Weight, block: Attention) -> int | None:
        outputs = (each.shape[1] for each in block.matrices.values() if isinstance(each.role.cut, Row))
        fits = weight.shape[0] in (block.stated_count(self.sections[0]), *outputs)
        return 0 if fits and weight.role.leaf in ("weight", "bias") else None

    def covers(self, weight: Weight, block: Attention) -> bool:
        return self.axis(weight, block) is not None


class _ApartCut(Cut):
    is_named = False


Apart = _ApartCut()
"""A module that works apart from its block's heads, such as an indexer. It stays whole, and `replicated` lists it."""


class Stack(Cut):
    """A tensor that holds something of every routed expert, under another name than `experts.<module>_proj`."""

    def __init__(self, module: str, stacking: str | None, leaf: str = "weight", portable: bool = False) -> None:
        """`module` is empty if it is no projection. Only `portable` stacks are rearranged for exports and engines."""
        super().__init__()
        self.module, self.stacking, self.leaf, self.portable = module, stacking, leaf, portable
