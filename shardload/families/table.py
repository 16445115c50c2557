"""What sets each model family apart. A family that is not here is read by its names and shapes alone."""

from dataclasses import dataclass, replace

OUT_IN, IN_OUT, IN_OUT_INTERLEAVED = "out_in", "in_out", "in_out_interleaved"
"""How stacked experts are stored: their last two axes, and whether gate and up alternate."""
Renames = tuple[tuple[str, str], ...]
"""Patterns, each with its replacement."""


@dataclass(frozen=True)
class Family:
    expert_width_key: str = "moe_intermediate_size"
    dense_width_key: str = "intermediate_size"
    shared_width_key: str | None = None
    """None: the expert width times `n_shared_experts`."""
    stacking: str | None = None
    """None: the shapes of the two projections decide."""
    gated_queries: bool = False
    float32_router: bool = False
    published_stacking: str | None = None
    """How its unquantized releases store the experts. None: a module for each."""
    renames: Renames = ()
    """From other names for its weights to those of its releases."""
    stack_renames: Renames = ()
    """And further, where the experts are stacked."""


_LLAMA = Family(expert_width_key="intermediate_size")
_MIXTRAL = replace(
    _LLAMA,
    renames=(
        (r"\.mlp\.", ".block_sparse_moe."),
        *((rf"(?<=\d)\.{role}_proj\.", f".{name}.") for role, name in (("gate", "w1"), ("up", "w3"), ("down", "w2"))),
    ),
)
_QWEN = Family(shared_width_key="shared_expert_intermediate_size")
_GATED_QWEN = replace(_QWEN, gated_queries=True)
_DEEPSEEK = Family(float32_router=True)
_GRANITE = replace(
    _LLAMA,
    shared_width_key="shared_intermediate_size",
    stacking=OUT_IN,
    published_stacking=OUT_IN,
    renames=((r"\.router\.weight$", ".router.layer.weight"),),
    stack_renames=(
        (r"\.experts\.gate_up_proj$", ".input_linear.weight"),
        (r"\.experts\.down_proj$", ".output_linear.weight"),
    ),
)

FAMILIES = {
    **dict.fromkeys(("llama", "mistral"), _LLAMA),
    **dict.fromkeys(("qwen2", "qwen3", "qwen2_moe", "qwen3_moe"), _QWEN),
    **dict.fromkeys(("qwen3_next", "qwen3_5"), _GATED_QWEN),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"), _DEEPSEEK),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa"), _DEEPSEEK),
    **dict.fromkeys(("granitemoe", "granitemoeshared"), _GRANITE),
    "mixtral": _MIXTRAL,
    "qwen3_vl_moe": replace(_QWEN, published_stacking=OUT_IN),
    "qwen3_5_moe": replace(_GATED_QWEN, published_stacking=OUT_IN),
    "llama4": Family(
        "intermediate_size", "intermediate_size_mlp", "intermediate_size", IN_OUT, published_stacking=IN_OUT
    ),
    "gpt_oss": replace(_LLAMA, stacking=IN_OUT_INTERLEAVED, published_stacking=IN_OUT_INTERLEAVED),
}
