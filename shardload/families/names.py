"""Where in a language model a weight belongs, told from its name."""

import enum
import re
from functools import lru_cache

import msgspec


class Kind(enum.IntEnum):
    EMBEDDING = enum.auto()
    HEAD = enum.auto()
    FINAL_NORM = enum.auto()
    ATTENTION = enum.auto()
    MLP = enum.auto()
    SHARED_EXPERT = enum.auto()
    EXPERTS = enum.auto()
    ROUTER = enum.auto()
    NORM = enum.auto()
    UNKNOWN = enum.auto()


class WeightRole(msgspec.Struct, frozen=True, gc=False):
    kind: Kind
    block: str = ""
    """The module whose weights share their cuts: an attention, an MLP, or `<experts>`."""
    module: str = ""
    """Its job in the block, such as "q" or "down". Empty if that is unknown."""
    leaf: str = ""
    """The rest of its name: weight, bias, input_scale and so on."""
    expert: int | None = None
    layer: int | None = None
    mtp: bool = False
    """It belongs to a multi-token prediction module, whose layers count on from the model's."""


_ATTENTION_MODULES = {
    **{f"{module}_proj": module for module in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")},
    **{module: module for module in ("q_norm", "k_norm", "sinks", "q_scale", "k_scale", "v_scale")},
    **{f"{module}_zero_point": f"{module}_scale" for module in "qkv"},
    **dict.fromkeys(("q_a_layernorm", "kv_a_layernorm", "rotary_emb"), "whole"),
    "kv_a_proj_with_mqa": "kv_a",
}
_MLP_MODULES = {
    **{f"{module}_proj": module for module in ("gate", "up", "down", "gate_up")},
    **{"w1": "gate", "w3": "up", "w2": "down", "input_linear": "gate_up", "output_linear": "down"},
}
_PROJECTION = "|".join(_MLP_MODULES)
_MOE = r"(?:mlp|feed_forward|block_sparse_moe|moe|ffn|mixer)"

_TEXT_PREFIX = r"(?:(?:model|language_model|text_model|thinker|llm)\.)*"
_LAYER = re.compile(rf"({_TEXT_PREFIX}(mtp\.)?layers\.(\d{{1,9}})\.)(.+)")
_OUTER = re.compile(rf"({_TEXT_PREFIX}(embed_tokens|lm_head|norm|mtp))\.(.+)")
_OUTER_KINDS = {"embed_tokens": Kind.EMBEDDING, "lm_head": Kind.HEAD, "norm": Kind.FINAL_NORM}

# Tried in order on what follows `layers.N.`.
_IN_LAYER = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        (Kind.ATTENTION, r"(?P<block>self_attn)\.(?P<child>\w+)\.?(?P<leaf>.*)"),
        (Kind.EXPERTS, r"(?P<block>(\w+\.)*experts)\.(?P<expert>\d{1,9})\.(?P<child>\w+)\.?(?P<leaf>.*)"),
        (Kind.EXPERTS, rf"(?P<block>(\w+\.)*experts)\.(?P<child>{_PROJECTION})([._](?P<leaf>.+))?"),
        (Kind.EXPERTS, r"(?P<granite>block_sparse_moe)\.(?P<child>(in|out)put_linear)\.(?P<leaf>.+)"),
        (Kind.ROUTER, rf"(?P<block>{_MOE})\.(gate|router|router\.layer)\.(?P<leaf>\w+)"),
        (Kind.NORM, rf"{_MOE}\.(shared_expert_gate\.\w+|e_score_correction_bias)|\w*norm\w*\.\w+"),
        (Kind.SHARED_EXPERT, rf"(?P<block>({_MOE}\.)?shared_(experts?|mlp))\.(?P<child>\w+)\.?(?P<leaf>.*)"),
        (Kind.MLP, r"(?P<block>mlp|feed_forward)\.(?P<child>\w+)\.?(?P<leaf>.*)"),
    )
]


def role_of(name: str) -> WeightRole:
    if match := _LAYER.fullmatch(name):
        prefix, mtp, layer, rest = match.groups()
        kind, block, module, leaf, expert = _in_layer(rest)
        return WeightRole(kind, prefix + block, module, leaf, expert, int(layer), mtp is not None)
    if match := _OUTER.fullmatch(name):
        return WeightRole(_OUTER_KINDS.get(match[2], Kind.UNKNOWN), match[1], leaf=match[3], mtp=match[2] == "mtp")
    return WeightRole(Kind.UNKNOWN)


@lru_cache(maxsize=1 << 14)
def _in_layer(rest: str) -> tuple[Kind, str, str, str, int | None]:
    for kind, pattern in _IN_LAYER:
        if match := pattern.fullmatch(rest):
            found = match.groupdict()
            block = f"{found['granite']}.experts" if "granite" in found else found.get("block", "")
            module = (_ATTENTION_MODULES if kind is Kind.ATTENTION else _MLP_MODULES).get(found.get("child", ""), "")
            expert = int(found["expert"]) if "expert" in found else None
            return kind, block, module, found.get("leaf") or "weight", expert
    return Kind.UNKNOWN, "", "", "", None
