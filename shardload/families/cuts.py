"""The terms in which a family's row says how tensor parallelism cuts a module.

A cut lists the sections of one axis. Each section is made of equal units, such as heads. A rank gets its share of
every section, joined in the stored order, so `Column(Q, KV, KV)` describes a fused QKV projection.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardload.checkpoint.weights import Weight
    from shardload.families.blocks import Attention


@dataclass(frozen=True)
class Units:
    """Equal pieces of an axis, which are never cut in the middle."""

    count: str
    """The config key that says how many there are."""
    size: str | int = 1
    """The size of each, or its config key. If a cut has only one section, the tensor gives the size instead."""
    repeat: bool = False
    """If there are fewer units than ranks, adjacent ranks hold the same one. Otherwise such a layout is refused."""
    name: str = ""
    """What errors call them. The default is `count`."""

    def __str__(self) -> str:
        return self.name or self.count


class Cut:
    def __init__(self, *sections: Units) -> None:
        self.sections = sections

    def axis(self, weight: Weight, block: Attention) -> int | None:
        """Return the axis of one of the module's weights that holds the sections, or None to keep it whole."""
        return None


Whole = Cut()


class Column(Cut):
    """Cuts the first axis: a projection's outputs and bias, a convolution's channels, or a vector."""

    def axis(self, weight: Weight, block: Attention) -> int | None:
        # The axes of a projection that is not a matrix are unknown.
        known = len(weight.shape) == 2 or not weight.role.module.endswith("_proj")
        return 0 if weight.role.leaf == "bias" or (weight.role.leaf == "weight" and known) else None


class Row(Cut):
    """Cuts a projection's inputs. The bias stays whole, because it is added once, after the reduction."""

    def axis(self, weight: Weight, block: Attention) -> int | None:
        return 1 if weight.role.leaf == "weight" and len(weight.shape) == 2 else None


class Norm(Cut):
    """Cuts a norm that is as wide as the projection it comes `after`, or has a row for each head.

    A norm that is one head wide serves all heads, and stays whole.
    """

    def __init__(self, heads: Units, after: str) -> None:
        super().__init__(heads)
        self._after = after

    def axis(self, weight: Weight, block: Attention) -> int | None:
        length, projection = weight.shape[0], block.matrices.get(self._after)
        full_width = projection is not None and length == projection.shape[0]
        per_head = len(weight.shape) == 2 and length == block.model.implied_size(self.sections[0].count)
        return 0 if full_width or per_head else None


class Scale(Cut):
    """Cuts a scale or zero point that has an entry for each head. One for the whole tensor stays whole."""

    def axis(self, weight: Weight, block: Attention) -> int | None:
        return 0 if 1 < weight.shape[0] == block.model.implied_size(self.sections[0].count) else None
