"""One row for each model family, by its `model_type`. A family that is not listed gets the default row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardload.families.cuts import Column, Cut, Norm, Row, Scale, Units, Whole

OUT_IN, IN_OUT, IN_OUT_INTERLEAVED = STACKINGS = ("out_in", "in_out", "in_out_interleaved")
"""How stacked experts are stored: their last two axes, and whether gate and up alternate."""
MERGED, LINEARS, SKIPPED = "merged", "linears", "skipped"
"""What transformers does with a quantized module for each expert: stack them, keep them, or find no use for them."""

Q = Units("num_attention_heads", "head_dim", name="query heads")
KV = Units("num_key_value_heads", "head_dim", repeat=True, name="KV heads")

_SELF_ATTN = {
    "q_proj": Column(Q),
    "k_proj": Column(KV),
    "v_proj": Column(KV),
    "o_proj": Row(Q),
    "sinks": Column(Q),
    "q_norm": Norm(Q, after="q_proj"),
    "k_norm": Norm(KV, after="k_proj"),
    **dict.fromkeys(("q_scale", "q_zero_point"), Scale(Q)),
    **dict.fromkeys(("k_scale", "k_zero_point", "*.k_scale", "v_scale", "v_zero_point", "*.v_scale"), Scale(KV)),
    # Multi-head latent attention has a KV head for each query head.
    "q_b_proj": Column(Q),
    "kv_b_proj": Column(replace(KV, count=Q.count)),
    **dict.fromkeys(("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm", "rotary_emb"), Whole),
}


@dataclass(frozen=True, eq=False)
class Family:
    """The defaults describe a model that names its config keys and modules as most of transformers' do."""

    keys: Mapping[str, str] = field(default_factory=dict)
    """For each usual config key that this family spells differently, its own. "shared_width" names the key for the
    shared expert's width, which is otherwise the routed experts' width times `n_shared_experts`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For each of its own module names, the usual one, such as {"h": "layers", "mlp.c_proj": "mlp.down_proj"}.
    They apply in order, and both sides have the same number of dots. Shards keep the stored names."""
    cuts: Mapping[str, Mapping[str, Cut]] = field(default_factory=lambda: {"self_attn": _SELF_ATTN})
    """For each block of a layer that is cut between heads, the cut of each module. "*.x" is any module's tensor x."""
    gated_queries: bool = False
    """`q_proj` holds a gate beside each query head."""
    stacking: str | None = None
    """How stacked experts are stored. With None, their shapes decide."""

    float32: str = r"\.(e_score_correction_bias|expert_bias|A_log|dt_bias)$"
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


DEFAULT = Family()
_ONE_WIDTH = {"moe_intermediate_size": "intermediate_size"}
_NORMS = {r"self_attn\.|linear_attn\.": "input_layernorm", r"mlp\.": "post_attention_layernorm"}
_ROUTER = r"mlp\.(gate|router)\.weight"
_LLAMA = Family(keys=_ONE_WIDTH, needs=_NORMS)
_QWEN = Family(keys={"shared_width": "shared_expert_intermediate_size"}, needs=_NORMS)
_QWEN2 = replace(_QWEN, needs=_NORMS | {r"mlp\.shared_expert\.": "mlp.shared_expert_gate"})
_QWEN3 = replace(_QWEN, needs={**_QWEN2.needs} | {r"self_attn\.": "self_attn.q_norm"})
_GATED_QWEN = replace(_QWEN3, gated_queries=True)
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
)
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

FAMILIES = {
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
"""Families that need no row, and whose layers are all built as Llama's are. A weight that they lack can be told."""
LOOPED = frozenset(("dory", "hrm_text"))
"""Families that run their layers several times, and whose configs count each run as a layer."""
