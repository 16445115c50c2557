"""What sets each model family apart. A family that is not here is read by its names and shapes alone."""

from dataclasses import dataclass

OUT_IN, IN_OUT, IN_OUT_INTERLEAVED = "out_in", "in_out", "in_out_interleaved"
"""How stacked experts are stored: their last two axes, and whether gate and up alternate."""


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


_MIXTRAL = Family(expert_width_key="intermediate_size")
_QWEN = Family(shared_width_key="shared_expert_intermediate_size")
_GATED_QWEN = Family(shared_width_key="shared_expert_intermediate_size", gated_queries=True)
_DEEPSEEK = Family(float32_router=True)
_GRANITE = Family("intermediate_size", shared_width_key="shared_intermediate_size", stacking=OUT_IN)

FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), _MIXTRAL),
    **dict.fromkeys(("qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe"), _QWEN),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _GATED_QWEN),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"), _DEEPSEEK),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa"), _DEEPSEEK),
    **dict.fromkeys(("granitemoe", "granitemoeshared"), _GRANITE),
    "llama4": Family("intermediate_size", "intermediate_size_mlp", "intermediate_size", IN_OUT),
    "gpt_oss": Family("intermediate_size", stacking=IN_OUT_INTERLEAVED),
}
