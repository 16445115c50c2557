"""The terms in which a family's row says how tensor parallelism cuts a module. sharding/attention.py applies them.

A cut lists the sections of one axis. Each section is made of equal units, such as heads. A rank gets its share of
every section, joined in the stored order, so `Column(Q, KV, KV)` describes a fused QKV projection.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Units:
    """Equal pieces of an axis, which are never cut in the middle."""

    count: str | None
    """The config key that says how many there are. None stands for channels, which are cut as an MLP's width is."""
    size: str | int | None = 1
    """The size of one, or its config key. The tensor gives it if this is None, or if the cut has no other section."""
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
        self.sections = sections
        self.by = by
        self.is_fused = len(sections) > 1
        """Whether the module joins several projections. `Layout(cut_all=False)` keeps its block whole."""


Whole = Cut()


class Column(Cut):
    """Cuts a projection's outputs and bias, a convolution's channels, or a vector. They lie along `axis`."""

    def __init__(self, *sections: Units, by: Units | None = None, axis: int = 0) -> None:
        super().__init__(*sections, by=by)
        self.axis = axis


class FusedColumn(Column):
    """Cuts a fused projection between units that each hold their own queries, keys and values."""

    def __init__(self, units: Units) -> None:
        super().__init__(units)
        self.is_fused = True


class PaddedColumn(Column):
    """Cuts a vector with an entry for each head. Any further entries are padding, which no rank of several gets."""


class BlockDiagonal(Column):
    """Cuts a projection that has rows for each group of heads. Ranks that share a group divide its inputs."""


class Row(Cut):
    """Cuts a projection's inputs. The bias stays whole, because it is added once, after the reduction."""

    def __init__(self, *sections: Units, axis: int = 1) -> None:
        super().__init__(*sections)
        self.axis = axis


class Norm(Cut):
    """Cuts a norm that is as wide as the projection it comes `after`, or has a row for each head.

    A norm that is one head wide serves all heads, and stays whole.
    """

    def __init__(self, heads: Units, after: str) -> None:
        super().__init__(heads)
        self.after = after


class Convolution(Norm):
    """Cuts a convolution that has a channel for each output of the projection that it comes `after`."""


class Scale(Cut):
    """Cuts a scale or zero point that has an entry for each head. One for the whole tensor stays whole."""


class Partner(Cut):
    """Cuts a gate, a sink or a norm that has a row for each head, or for each of the values that the heads put out.

    In an MLP, it has a row for each unit of the width.
    """

    is_named = False


class _ApartCut(Cut):
    is_named = False


Apart = _ApartCut()
"""A module that works apart from its block's heads, such as an indexer. It stays whole, and `replicated` lists it."""


class Stack(Cut):
    """A tensor that holds something of every routed expert, under another name than `experts.<module>_proj`."""

    def __init__(self, module: str, stacking: str | None, leaf: str = "weight", portable: bool = False) -> None:
        """`module` is empty if it is no projection. Only `portable` stacks are rearranged for exports and engines."""
        super().__init__()
        self.module = module
        self.stacking = stacking
        self.leaf = leaf
        self.portable = portable
