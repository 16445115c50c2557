"""What a row of the family table can say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardload.families.cuts import Cut, Stack
from shardload.families.mixers import SELF_ATTN

OUT_IN = "out_in"
IN_OUT = "in_out"
IN_OUT_INTERLEAVED = "in_out_interleaved"
OUT_IN_INTERLEAVED = "out_in_interleaved"
STACKINGS = (OUT_IN, IN_OUT, IN_OUT_INTERLEAVED, OUT_IN_INTERLEAVED)
"""How stacked experts are stored: their last two axes, and whether gate and up alternate."""
OUTPUTS_FIRST = (OUT_IN, OUT_IN_INTERLEAVED)
INTERLEAVED = (IN_OUT_INTERLEAVED, OUT_IN_INTERLEAVED)
FLAT = "flat"
"""Each projection is one matrix of (experts x width, hidden)."""
MERGED, LINEARS, SKIPPED = "merged", "linears", "skipped"
"""What transformers does with a quantized module for each expert: stack them, keep them, or find no use for them."""

_STACKS = {
    "block_sparse_moe.input_linear": Stack("gate_up", None, portable=True),
    "block_sparse_moe.output_linear": Stack("down", None, portable=True),
    **{f"moe.{module}_proj": Stack(module, OUT_IN, portable=True) for module in ("gate", "up", "down")},
    **{f"mlp.mlp1_{leaf}": Stack("gate_up", OUT_IN_INTERLEAVED, leaf) for leaf in ("weight", "bias")},
    **{f"mlp.mlp2_{leaf}": Stack("down", OUT_IN_INTERLEAVED, leaf) for leaf in ("weight", "bias")},
}
_FUSED = (
    "([qkv]|index_[qk])_proj",
    "(gate|up)_proj|w[13]",
    "q_a_proj|kv_a_proj_with_mqa",
    "in_proj_(qkv|z)",
    "in_proj_[ab]",
    r"indexer\.(wk|weights_proj)",
    r"indexer\.key_(gate|value)_projection",
    "query|key|value",
    "w[qkv]",
    "fc[13]",
)
_CutsByBlock = Mapping[str, Mapping[str, Cut]]


@dataclass(frozen=True, eq=False)
class Family:
    """The defaults describe a model that names its config keys and modules as most of transformers' do."""

    complete: bool = True
    """The row also says how large each module is, and which ones a layer needs. Otherwise it only says how to cut."""
    llama_like: bool = False
    """The row is not complete, but all layers are built as Llama's are, so a weight that they lack can be told."""
    uniform_layers: bool = True
    """In a complete row: every layer has attention or a mixer, an MLP or experts, and norms."""
    looped: bool = False
    """It runs its layers several times, and its config counts each run as a layer."""
    original_names: str | None = None
    """A pattern of the names in a release whose layers are built in another way than a complete row describes."""
    keys: Mapping[str, str | tuple[str, ...] | Callable[[Mapping[str, Any]], Any]] = field(default_factory=dict)
    """For each usual config key that this family spells differently: its own, several to try, or a function of the
    config. "shared_width" is the shared expert's width, by default the routed experts' times `n_shared_experts`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For each of its own module names, the usual one, such as {"h": "layers", "mlp.c_proj": "mlp.down_proj"}.
    They apply in order, and both sides have the same number of dots. Shards keep the stored names."""
    cuts: _CutsByBlock = field(default_factory=dict)
    """For each block of a layer that is cut between heads, the cut of each module. "*.x" is any module's tensor x.
    The usual modules of "self_attn" need no entry."""
    doubles_sliding_kv: bool = False
    """Its sliding layers have twice as many KV heads, unless the config states their number."""
    gated_queries: bool = False
    """`q_proj` holds a gate beside each query head."""
    stacking: str | None = None
    """How stacked experts are stored. With None, their shapes decide."""
    stacks: Mapping[str, Stack] = field(default_factory=lambda: _STACKS)
    """The stacked experts that have other names within a layer than `experts.<module>_proj`."""

    float32: tuple[str, ...] = ()
    """Patterns of the weights that its own code keeps in float32, under their stored names and under transformers'.
    Routers' biases, `A_log` and `dt_bias` need none."""
    float32_router: bool = False
    """The router's matrix stays float32 too."""
    computed: tuple[str, ...] = ("rotary_emb.inv_freq", ".position_ids")
    """The endings of stored buffers that a model computes itself, so that loading into one may skip them."""
    needs: Mapping[str, str] = field(default_factory=dict)
    """Patterns of the names within a layer, and for each a name that a layer with such a weight must have too."""

    unquantized: str = r"indexer|router|\.gate\.|eh_proj|embed|vis(ion|ual)|audio"
    """A pattern of the weights that an export quantizes only if asked to."""
    fused: tuple[str, ...] = _FUSED
    """For each set of modules that engines fuse into one matrix, a pattern of how their usual names end.
    A module belongs to the first set that it matches."""
    reordered: str | None = None
    """A pattern of the weights whose rows vLLM and SGLang reorder as they load them, but not all of whose parts."""
    published_stacking: str | None = None
    """How its unquantized releases store the experts. None means a module for each expert."""
    transformers_experts: str = MERGED
    engines_need_stacks: bool = False
    """vLLM and SGLang skip its experts unless they are stacked as in its releases."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Patterns and their replacements, which give an export the names of the family's releases."""

    pipelined: bool = False
    """transformers' pipeline runs it correctly, and a test shows that. It cannot run linear attention."""
    passes_indices: bool = False
    """Its layers return the sparse attention's indices along with the hidden states."""
    experts_class: str | None = None
    """transformers' class for its routed experts, if that lacks the usual `_apply_gate`."""
    in_place_moe_class: str | None = None
    """transformers' class for its MoE block, if that adds to the shared expert's output in place."""

    def __post_init__(self) -> None:
        if uneven := [own for own, usual in self.aliases.items() if own.count(".") != usual.count(".")]:
            raise ValueError(f"The aliases of {uneven} must have as many dots as the names that they replace.")

    @cached_property
    def cuts_by_block(self) -> _CutsByBlock:
        """The row's `cuts`, with those of the usual attention."""
        return {**self.cuts, "self_attn": {**SELF_ATTN, **self.cuts.get("self_attn", {})}}


DEFAULT = Family()
