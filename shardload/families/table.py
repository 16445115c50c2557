"""One row for each model family, by its `model_type`. A family that has none gets the default row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shardload.families import mixers, spellings
from shardload.families.cuts import KV, Column, Cut, Q, Row, Stack
from shardload.families.mixers import FUSED, SELF_ATTN

OUT_IN, IN_OUT, IN_OUT_INTERLEAVED, OUT_IN_INTERLEAVED = STACKINGS = (
    *("out_in", "in_out"),
    *("in_out_interleaved", "out_in_interleaved"),
)
"""How stacked experts are stored: their last two axes, and whether gate and up alternate."""
OUTPUTS_FIRST, INTERLEAVED = (OUT_IN, OUT_IN_INTERLEAVED), (IN_OUT_INTERLEAVED, OUT_IN_INTERLEAVED)
FLAT = "flat"
"""Each projection is one matrix of (experts x width, hidden)."""
MERGED, LINEARS, SKIPPED = "merged", "linears", "skipped"
"""What transformers does with a quantized module for each expert: stack them, keep them, or find no use for them."""
MISTRAL_NATIVE, GPT_OSS_NATIVE = "mistral (native)", "gpt_oss (native)"
"""The rows of configs that have no `model_type`."""

_STACKS = {
    "block_sparse_moe.input_linear": Stack("gate_up", None, portable=True),
    "block_sparse_moe.output_linear": Stack("down", None, portable=True),
    **{f"moe.{module}_proj": Stack(module, OUT_IN, portable=True) for module in ("gate", "up", "down")},
    **{f"mlp.mlp1_{leaf}": Stack("gate_up", OUT_IN_INTERLEAVED, leaf) for leaf in ("weight", "bias")},
    **{f"mlp.mlp2_{leaf}": Stack("down", OUT_IN_INTERLEAVED, leaf) for leaf in ("weight", "bias")},
}
_CutsByBlock = Mapping[str, Mapping[str, Cut]]


@dataclass(frozen=True, eq=False)
class Family:
    """The defaults describe a model that names its config keys and modules as most of transformers' do."""

    complete: bool = True
    """The row also says how large each module is, and which ones a layer needs. Otherwise it only says how to cut."""
    keys: Mapping[str, str | tuple[str, ...] | Callable[[Mapping[str, Any]], Any]] = field(default_factory=dict)
    """For each usual config key that this family spells differently: its own, several to try, or a function of the
    config. "shared_width" is the shared expert's width, by default the routed experts' times `n_shared_experts`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For each of its own module names, the usual one, such as {"h": "layers", "mlp.c_proj": "mlp.down_proj"}.
    They apply in order, and both sides have the same number of dots. Shards keep the stored names."""
    cuts: _CutsByBlock = field(default_factory=lambda: {"self_attn": SELF_ATTN})
    """For each block of a layer that is cut between heads, the cut of each module. "*.x" is any module's tensor x."""
    cut_all_aliases: Mapping[str, str] = field(default_factory=dict)
    cut_all_cuts: _CutsByBlock = field(default_factory=dict)
    """These two apply only under `Layout(cut_all=True)`, on top of `aliases` and `cuts`."""
    doubles_sliding_kv: bool = False
    """Its sliding layers have twice as many KV heads, unless the config states their number."""
    gated_queries: bool = False
    """`q_proj` holds a gate beside each query head."""
    stacking: str | None = None
    """How stacked experts are stored. With None, their shapes decide."""
    stacks: Mapping[str, Stack] = field(default_factory=lambda: _STACKS)
    """The stacked experts that have other names within a layer than `experts.<module>_proj`."""

    float32: str = r"\.(e_score_correction_bias|expert_bias|router_bias|A_log|dt_bias)$"
    """A pattern of the weights that stay float32 if they are stored so."""
    float32_router: bool = False
    """The router's matrix stays float32 too."""
    computed: tuple[str, ...] = ("rotary_emb.inv_freq", ".position_ids")
    """The endings of stored buffers that a model computes itself, so that loading into one may skip them."""
    needs: Mapping[str, str] = field(default_factory=dict)
    """Patterns of the names within a layer, and for each a name that a layer with such a weight must have too."""

    unquantized: str = r"indexer|router|\.gate\.|eh_proj|embed|vis(ion|ual)|audio"
    """A pattern of the weights that an export quantizes only if asked to."""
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
    """transformers' pipeline runs it rightly, and a test shows that. It cannot run linear attention."""
    passes_indices: bool = False
    """Its layers return the sparse attention's indices along with the hidden states."""
    experts_class: str | None = None
    """transformers' class for its routed experts, if that lacks the usual `_apply_gate`."""
    in_place_moe_class: str | None = None
    """transformers' class for its MoE block, if that adds to the shared expert's output in place."""

    def __post_init__(self) -> None:
        if uneven := [own for own, usual in self.aliases.items() if own.count(".") != usual.count(".")]:
            raise ValueError(f"The aliases of {uneven} must have as many dots as the names that they replace.")

    def extend(self, block: str, /, **cuts: Cut) -> "Family":
        """Return this row with more cuts for one block, which may be a new one."""
        return replace(self, cuts={**self.cuts, block: {**self.cuts.get(block, {}), **cuts}})

    def under_cut_all(self, aliases: Mapping[str, str] | None = None, /, **blocks: Mapping[str, Cut]) -> "Family":
        """Return this row with the aliases, and the cuts of each block, that `cut_all` adds."""
        return replace(self, cut_all_aliases=aliases or {}, cut_all_cuts=blocks)

    @property
    def has_more_cuts(self) -> bool:
        """Whether `cut_all` can change anything."""
        return bool(self.cut_all_aliases or self.cut_all_cuts)

    @cached_property
    def with_all_cuts(self) -> "Family":
        """The row as `cut_all` reads it."""
        cuts = {block: {**self.cuts.get(block, {}), **own} for block, own in self.cut_all_cuts.items()}
        return replace(self, aliases={**self.aliases, **self.cut_all_aliases}, cuts={**self.cuts, **cuts})


DEFAULT = Family()
_ONE_WIDTH = {"moe_intermediate_size": "intermediate_size"}
_NORMS = {r"self_attn\.|linear_attn\.": "input_layernorm", r"mlp\.": "post_attention_layernorm"}
_ROUTER = r"mlp\.(gate|router)\.weight"
_LLAMA = Family(keys=_ONE_WIDTH, needs=_NORMS)
_QWEN = Family(keys={"shared_width": "shared_expert_intermediate_size"}, needs=_NORMS)
_QWEN2 = replace(_QWEN, needs=_NORMS | {r"mlp\.shared_expert\.": "mlp.shared_expert_gate"})
_QWEN3 = replace(_QWEN, needs={**_QWEN2.needs} | {r"self_attn\.": "self_attn.q_norm"})
_GATED_QWEN = replace(_QWEN3, gated_queries=True).under_cut_all(linear_attn=mixers.GATED_DELTA)
_DEEPSEEK2 = Family(float32_router=True, needs=_NORMS)
_DEEPSEEK = replace(_DEEPSEEK2, needs=_NORMS | {_ROUTER: "mlp.gate.e_score_correction_bias"})
_GPT_OSS = Family(
    keys=_ONE_WIDTH,
    stacking=IN_OUT_INTERLEAVED,
    needs=_NORMS
    | {r"self_attn\.": "self_attn.sinks", _ROUTER: "mlp.router.bias"}
    | {rf"mlp\.experts\.{each}$": f"mlp.experts.{each}_bias" for each in ("gate_up_proj", "down_proj")},
    published_stacking=IN_OUT_INTERLEAVED,
    transformers_experts=SKIPPED,
    engines_need_stacks=True,
    pipelined=True,
).under_cut_all(spellings.GPT_OSS, self_attn=mixers.GPT_OSS)
_LLAMA4 = Family(
    keys=_ONE_WIDTH | {"intermediate_size": "intermediate_size_mlp", "shared_width": "intermediate_size"},
    stacking=IN_OUT,
    needs=_NORMS | {_ROUTER: "mlp.shared_expert"},
    reordered=r"layers\.\d+\.self_attn\.[qk]_proj\.weight$",
    # Engines fuse v_proj with those two, and need all three in one format.
    unquantized=rf"{DEFAULT.unquantized}|self_attn\.[qkv]_proj",
    published_stacking=IN_OUT,
    transformers_experts=LINEARS,
    experts_class="Llama4TextExperts",
    in_place_moe_class="Llama4TextMoe",
)
_GRANITE = Family(
    keys=_ONE_WIDTH | {"shared_width": "shared_intermediate_size"},
    stacking=OUT_IN,
    needs=_NORMS,
    published_stacking=OUT_IN,
    transformers_experts=SKIPPED,
    renames={
        r"\.router\.weight$": ".router.layer.weight",
        r"\.experts\.gate_up_proj$": ".input_linear.weight",
        r"\.experts\.down_proj$": ".output_linear.weight",
    },
)
_MIXTRAL_NAMES = {
    r"\.mlp\.": ".block_sparse_moe.",
    r"(?<=\d)\.gate_proj\.": ".w1.",
    r"(?<=\d)\.up_proj\.": ".w3.",
    r"(?<=\d)\.down_proj\.": ".w2.",
}

# The rows below only say how to cut.
_CUT = Family(complete=False)
_GPT = replace(_CUT, keys=spellings.GPT_KEYS)
_FUSED = _CUT.under_cut_all(self_attn={"qkv_proj": FUSED})
_BAILING = _CUT.under_cut_all(spellings.BAILING, self_attn={"query_key_value": FUSED, **mixers.KIMI_DELTA})
_MISTRAL = replace(_CUT, aliases=spellings.MISTRAL)
_STEP = replace(_CUT, keys=spellings.STEP_KEYS).under_cut_all({"share_expert": "shared_expert"})
_DEEPSEEK4 = replace(_CUT, aliases=spellings.DEEPSEEK_V4).extend("self_attn", **mixers.DEEPSEEK_V4)
_MIMO = replace(_CUT, keys=spellings.MIMO_KEYS).under_cut_all(self_attn=mixers.MIMO)
_MAMBA2 = replace(_CUT, keys=spellings.MAMBA2_KEYS, stacking=OUT_IN)
_W13 = {"mlp.experts.w13_weight": "gate_up", "mlp.experts.w2_weight": "down"}
_INKLING = replace(_CUT, stacks={name: Stack(module, OUT_IN_INTERLEAVED) for name, module in _W13.items()})
_INKLING_MLPS = {"mlp": mixers.INKLING_MLP, "mlp.shared_experts": mixers.INKLING_SHARED}
_ERGO_STACKS = {
    **{f"feed_forward.{module}_proj": Stack(module, IN_OUT) for module in ("up", "down")},
    **dict.fromkeys(("feed_forward.expert_output_norm.scale", "mlp.experts.post_expert_norm"), Stack("", None)),
}
_DBRX_STACKS = {f"ffn.experts.mlp.{a}": Stack(b, FLAT) for a, b in (("w1", "gate"), ("v1", "up"), ("w2", "down"))}
_ARIA_STACKS = {"mlp.experts.fc1": Stack("gate_up", IN_OUT), "mlp.experts.fc2": Stack("down", IN_OUT)}
_CUT_ONLY = {
    (MISTRAL_NATIVE,): replace(_MISTRAL, keys=spellings.MISTRAL_KEYS),
    ("mistral_large4",): _MISTRAL,
    (GPT_OSS_NATIVE,): _CUT.under_cut_all(spellings.GPT_OSS, self_attn=mixers.GPT_OSS),
    ("deepseek_v4", "deepseek_v41"): _DEEPSEEK4.under_cut_all(self_attn=mixers.DEEPSEEK_V4_RENAMED),
    ("mimo_v2",): _MIMO,
    ("mimo_v2_flash",): replace(_MIMO, doubles_sliding_kv=True),
    ("step3p5", "step3p7", "step5"): _STEP,
    ("aria",): replace(_CUT, stacks=_ARIA_STACKS),
    ("jetmoe",): replace(_CUT, aliases={"mlp": "block_sparse_moe"}),
    ("hy_v4", "hy_v4_vl"): replace(_CUT, aliases={"linear_gate": "gate_proj"}),
    ("inkling", "inkling_mm_model", "inkling2", "inkling2_loop"): _INKLING.under_cut_all(
        spellings.INKLING, self_attn=mixers.INKLING, **_INKLING_MLPS
    ),
    ("ergo",): replace(_CUT, aliases=spellings.ERGO, stacking=IN_OUT, stacks=_ERGO_STACKS).under_cut_all(
        spellings.MISTRAL, self_attn=mixers.each("wqkv qkv_proj", FUSED), feed_forward=mixers.ERGO_MLP
    ),
    ("dbrx",): replace(_GPT, stacks=_DBRX_STACKS).under_cut_all(
        spellings.GPT, **{"norm_attn_norm.self_attn": mixers.MPT}
    ),
    ("longcat_flash",): _CUT.under_cut_all(
        **dict.fromkeys(("self_attn.0", "self_attn.1"), SELF_ATTN),
        **dict.fromkeys(("mlps.0", "mlps.1"), mixers.PLAIN_MLP),
    ),
    ("axk2", "minicpm5_moe"): _CUT.under_cut_all(self_attn={"q_gate_proj": Column(Q)}),
    ("gemma3n", "gemma4", "gemma4_unified"): _CUT.under_cut_all({"embed_tokens_per_layer": "layer_embedding"}),
    # Fused QKV, and the names of older models.
    ("phi3", "phi3_v", "phi4_multimodal", "phi4mm"): _FUSED,
    ("bailing_hybrid", "bailing_moe", "param2moe", "sarvam_moe"): _BAILING,
    ("internlm2",): _CUT.under_cut_all(spellings.MISTRAL, self_attn={"wqkv": Column(Q, KV, KV, by=KV)}),
    ("gpt2", "gpt-sw3", "openai-gpt"): _GPT.under_cut_all(
        spellings.GPT, self_attn=mixers.CONV1D_ATTN, mlp=mixers.CONV1D_MLP
    ),
    ("bloom", "gpt_neox", "gpt_neox_japanese", "persimmon", "phi", "starcoder2"): _GPT.under_cut_all(
        spellings.GPT | spellings.UP_DOWN, self_attn=mixers.NEOX
    ),
    ("falcon", "gpt_bigcode"): replace(_CUT, keys=spellings.FALCON_KEYS).under_cut_all(
        spellings.GPT | spellings.UP_DOWN, self_attn=mixers.MULTI_QUERY
    ),
    ("gptj", "mpt"): _GPT.under_cut_all(spellings.GPT | spellings.UP_DOWN, self_attn=mixers.GPT_J | mixers.MPT),
    ("exaone", "gpt_neo"): _GPT.under_cut_all(
        spellings.GPT | spellings.UP_DOWN, **{"self_attn.self_attn": SELF_ATTN | mixers.GPT_J}
    ),
    # Linear attention, convolutions and Mamba.
    ("lara_mini", "olmo_hybrid", "qwen4", "qwen4_exp", "qwen4_moe"): _CUT.under_cut_all(linear_attn=mixers.GATED_DELTA),
    ("glm5_next", "kimi_linear"): _CUT.under_cut_all({"block_sparse_moe": "mlp"}, self_attn=mixers.KIMI_DELTA),
    ("minimax", "minimax_m1", "minimax_text_01"): _CUT.under_cut_all(self_attn=mixers.LIGHTNING),
    ("lfm2", "lfm2_moe", "lfm3"): _CUT.under_cut_all(self_attn={"out_proj": Row(Q)}, conv=mixers.SHORT_CONV),
    ("jamba",): _CUT.under_cut_all(mamba=mixers.MAMBA),
    ("falcon_mamba", "mamba"): _CUT.under_cut_all(spellings.BACKBONE, mixer=mixers.MAMBA),
    ("bamba", "falcon_h1", "granitemoehybrid"): _CUT.under_cut_all(mamba=mixers.MAMBA2),
    ("mamba2", "nemotron_h"): _MAMBA2.under_cut_all(
        spellings.BACKBONE, mixer=SELF_ATTN | mixers.PLAIN_MLP | mixers.MAMBA2
    ),
}

FAMILIES = {
    **{name: row for names, row in _CUT_ONLY.items() for name in names},
    "llama": replace(_LLAMA, pipelined=True),
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA, renames=_MIXTRAL_NAMES, pipelined=True),
    "qwen2": _QWEN2,
    "qwen2_moe": replace(_QWEN2, pipelined=True),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(_QWEN3, pipelined=True),
    "qwen3_vl_moe": replace(_QWEN3, published_stacking=OUT_IN, transformers_experts=SKIPPED),
    **dict.fromkeys(("qwen3_next", "qwen3_5"), _GATED_QWEN),
    "qwen3_5_moe": replace(_GATED_QWEN, published_stacking=OUT_IN),
    "deepseek_v2": _DEEPSEEK2,
    **dict.fromkeys(("deepseek_v32", "kimi_k2", "kimi_k25", "glm4_moe_lite", "glm4v_moe"), _DEEPSEEK),
    **dict.fromkeys(("deepseek_v3", "glm4_moe"), replace(_DEEPSEEK, pipelined=True)),
    "glm_moe_dsa": replace(_DEEPSEEK, pipelined=True, passes_indices=True),
    "llama4": _LLAMA4,
    "llama4_text": replace(_LLAMA4, pipelined=True),
    "gpt_oss": _GPT_OSS,
    "granitemoe": replace(_GRANITE, pipelined=True),
    "granitemoeshared": _GRANITE,
}

LLAMA_LIKE = frozenset(
    """cohere2 dots1 ernie4_5 ernie4_5_moe exaone4 flex_olmo gemma gemma2 gemma3 glm glm4 glm4v granite helium
    hunyuan_v1_dense ministral ministral3 minimax_m2 olmo2 olmo3 olmoe phi3 phimoe qwen2_5_vl qwen2_vl qwen3_vl seed_oss
    smollm3 vaultgemma""".split()  # noqa: SIM905
)
"""Families with no complete row, whose layers are all built as Llama's are. A weight that they lack can be told."""
LOOPED = frozenset(("dory", "hrm_text"))
"""Families that run their layers several times, and whose configs count each run as a layer."""
