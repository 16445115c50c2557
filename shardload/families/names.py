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


class Place(msgspec.Struct, frozen=True, gc=False):
    kind: Kind
    block: str = ""
    """The module whose weights share their cuts: an attention, an MLP, or `<experts>`."""
    role: str = ""
    """Its job in the block, such as "q" or "down". Empty if that is unknown."""
    leaf: str = ""
    """The rest of its name: weight, bias, input_scale and so on."""
    expert: int | None = None
    layer: int | None = None
    draft: bool = False
    """It belongs to a multi-token prediction module, whose layers count on from the model's."""


_ATTENTION_ROLES = {
    **{f"{role}_proj": role for role in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")},
    **{role: role for role in ("q_norm", "k_norm", "sinks", "q_scale", "k_scale", "v_scale")},
    **{f"{role}_zero_point": f"{role}_scale" for role in "qkv"},
    **dict.fromkeys(("q_a_layernorm", "kv_a_layernorm", "rotary_emb"), "whole"),
    "kv_a_proj_with_mqa": "kv_a",
}
_MLP_ROLES = {
    **{f"{role}_proj": role for role in ("gate", "up", "down", "gate_up")},
    **{"w1": "gate", "w3": "up", "w2": "down", "input_linear": "gate_up", "output_linear": "down"},
}
_PROJECTION = "|".join(_MLP_ROLES)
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


def place_of(name: str) -> Place:
    if match := _LAYER.fullmatch(name):
        prefix, draft, layer, rest = match.groups()
        kind, block, role, leaf, expert = _in_layer(rest)
        return Place(kind, prefix + block, role, leaf, expert, int(layer), draft is not None)
    if match := _OUTER.fullmatch(name):
        return Place(_OUTER_KINDS.get(match[2], Kind.UNKNOWN), match[1], leaf=match[3], draft=match[2] == "mtp")
    return Place(Kind.UNKNOWN)


@lru_cache(maxsize=1 << 14)
def _in_layer(rest: str) -> tuple[Kind, str, str, str, int | None]:
    for kind, pattern in _IN_LAYER:
        if match := pattern.fullmatch(rest):
            found = match.groupdict()
            block = f"{found['granite']}.experts" if "granite" in found else found.get("block", "")
            role = (_ATTENTION_ROLES if kind is Kind.ATTENTION else _MLP_ROLES).get(found.get("child", ""), "")
            expert = int(found["expert"]) if "expert" in found else None
            return kind, block, role, found.get("leaf") or "weight", expert
    return Kind.UNKNOWN, "", "", "", None
