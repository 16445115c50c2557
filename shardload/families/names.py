"""What a weight's name says about its role in the model."""

import enum
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

import msgspec

from shardload.families.cuts import Cut, Row, Stack, Whole
from shardload.families.family import DEFAULT, Family
from shardload.families.mixers import BESIDE_MLP, SELF_ATTN

_USUAL_MODULES = {"gate", "up", "gate_up", "down", *(module for module, cut in SELF_ATTN.items() if cut.is_named)}


class Kind(enum.IntEnum):
    EMBEDDING = enum.auto()
    HEAD = enum.auto()
    FINAL_NORM = enum.auto()
    ATTENTION = enum.auto()
    MIXER = enum.auto()
    """A block other than `self_attn` that the family's row has cuts for, such as linear attention or Mamba."""
    MLP = enum.auto()
    SHARED_EXPERT = enum.auto()
    EXPERTS = enum.auto()
    ROUTER = enum.auto()
    NORM = enum.auto()
    UNKNOWN = enum.auto()
    LAYER_EMBEDDING = enum.auto()
    """A table with a row for each token, which every layer reads."""


class WeightRole(msgspec.Struct, frozen=True, gc=False):
    kind: Kind
    block: str = ""
    """The stored name of the module whose weights are cut together: an attention, an MLP, or `<experts>`."""
    module: str = ""
    """Which module of the block: "gate", "up", "gate_up", "down", or a name in the row's cuts. Empty if unknown."""
    leaf: str = ""
    """The rest of the name: weight, bias, input_scale and so on."""
    expert: int | None = None
    cut: Cut = Whole
    """How the family's row cuts the module, unless that is a projection of an MLP."""
    mtp: bool = False
    """It belongs to a multi-token prediction (MTP) module, whose layers come after the model's own."""
    layer: int | None = None

    @property
    def is_usual(self) -> bool:
        """Whether it is a module of the usual attention or of an MLP, and not one that only its family's row names."""
        return self.module in _USUAL_MODULES and self.kind is not Kind.MIXER

    @property
    def is_output(self) -> bool:
        """Whether it is the matrix that ends its block, so that ranks divide its columns."""
        return self.module == "down" or isinstance(self.cut, Row)

    @property
    def is_portable(self) -> bool:
        """False for stacked experts that their family's readers know only in the stored form."""
        return not isinstance(self.cut, Stack) or self.cut.portable


EMBEDDING_NAMES = ("embed_tokens", "wte", "word_embeddings", "embeddings")
TOWER_WORDS = "vision|visual|image|audio|speech|projector|connector|merger"
"""What the names of a multimodal model's other parts contain."""
_MLP_MODULES = {
    **{f"{module}_proj": module for module in ("gate", "up", "down", "gate_up")},
    **{"w1": "gate", "w3": "up", "w2": "down", "input_linear": "gate_up", "output_linear": "down"},
}
_MOE = r"(?:mlp|feed_forward|block_sparse_moe|moe|ffn|mixer)"
_MODULE = r"(?P<module>\w+)\.?(?P<leaf>.*)"
_TEXT_PREFIX = r"(?:(?:model|language_model|text_model|thinker|llm)\.)*"

_NUMBERED = re.compile(r"(((?:[^.]*\.)+?)(\d{1,9})\.)(.+)")
_LAYERS = re.compile(rf"{_TEXT_PREFIX}(layers|mtp|mtp\.layers)\.")
_OTHER_LAYERS = re.compile(rf"{_TEXT_PREFIX}((transformer|backbone|language)\.)*(model\.)?(layers|h|blocks?|mtp_\w+)\.")
"""Lists of layers in which only routed experts and their routers are recognised, unless a row has aliases for them."""
_OUTER = re.compile(rf"({_TEXT_PREFIX}(embed_tokens|layer_embedding|lm_head|norm|mtp))\.(.+)")
_OUTER_KINDS = {
    "embed_tokens": Kind.EMBEDDING,
    "layer_embedding": Kind.LAYER_EMBEDDING,
    "lm_head": Kind.HEAD,
    "norm": Kind.FINAL_NORM,
}
_EXPERTS = r"(?P<block>(\w+\.)*(local_|mlp_|routed_)?experts)"
# These are tried in order on what follows `layers.N.`.
_IN_LAYER = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        (Kind.EXPERTS, rf"{_EXPERTS}\.(?P<expert>\d{{1,9}})\.{_MODULE}"),
        (Kind.EXPERTS, rf"{_EXPERTS}\.(?P<module>{'|'.join(_MLP_MODULES)})([._](?P<leaf>.+))?"),
        (Kind.ROUTER, rf"(?P<block>{_MOE})\.(gate|router|router\.layer)\.(?P<leaf>\w+)"),
        (Kind.ROUTER, r"gate\.(?P<leaf>\w+)"),
        (Kind.NORM, rf"{_MOE}\.(shared_expert_gate\.\w+|e_score_correction_bias)|\w*norm\w*\.\w+"),
        (Kind.SHARED_EXPERT, rf"(?P<block>({_MOE}\.)?shared_(experts?|mlp))\.{_MODULE}"),
        (Kind.MLP, rf"(?P<block>mlp|feed_forward)\.{_MODULE}"),
    )
]
_ACTIVATION_SCALE = re.compile(
    r"(^|[._])((in|out)put(_global)?|[qkv]|kv|prob|activation)_(scale|zero_point)$|\.qscale_act$"
)
_SPELLINGS = {
    r"^((model|language_model|text_model)\.)+": "",
    r"\.(block_sparse_moe|feed_forward)\.": ".mlp.",
    r"\.router\.layer\.": ".router.",
    r"\.input_linear\.weight$": ".experts.gate_up_proj",
    r"\.output_linear\.weight$": ".experts.down_proj",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


def role_of(name: str, family: Family = DEFAULT) -> WeightRole:
    return roles_of([name], family)[0]


def roles_of(names: Iterable[str], family: Family) -> list[WeightRole]:
    """Return the role of each name. It is quickest if the names of one layer follow each other."""
    roles, prefix, layers, layer = [], "", "", 0
    blocks: dict[str, str] = {}
    for name in names:
        if not (prefix and name.startswith(prefix) and name != prefix):
            match = _NUMBERED.fullmatch(name)
            blocks = {}
            prefix, layers, layer = (match[1], match[2], int(match[3])) if match else ("", "", 0)
        if prefix and (role := _in_layer(family, layers, name[len(prefix) :])):
            block = blocks.get(role.block) or blocks.setdefault(role.block, prefix + role.block)
            roles.append(WeightRole(role.kind, block, role.module, role.leaf, role.expert, role.cut, role.mtp, layer))
        else:
            roles.append(_outside_layers(name, family))
    return roles


def _outside_layers(name: str, family: Family) -> WeightRole:
    if match := _OUTER.fullmatch(usual_name(name, family)):
        kind = _OUTER_KINDS.get(match[2], Kind.UNKNOWN)
        return WeightRole(kind, _as_stored(match[1], name), leaf=match[3], mtp=match[2] == "mtp")
    return WeightRole(Kind.UNKNOWN)


def is_activation_scale(name: str) -> bool:
    return name.endswith(("scale", "point", "scale_act")) and _ACTIVATION_SCALE.search(name) is not None


def canonical(name: str) -> str:
    """Return one spelling for the names that a weight has in transformers, in its release and in a quantized copy."""
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def by_unique_spelling(names: Iterable[str], spell: Callable[[str], str] = canonical) -> dict[str, str]:
    """Return the names by their spelling. Those that would share one are left out."""
    spellings = {name: spell(name) for name in names}
    counts = Counter(spellings.values())
    return {spelling: name for name, spelling in spellings.items() if counts[spelling] == 1}


def published_name(name: str, family: Family) -> str:
    """Return a weight's name in the family's own releases, which is what transformers and the engines look for."""
    for pattern, replacement in family.renames.items():
        name = re.sub(pattern, replacement, name)
    return name


@lru_cache(maxsize=1 << 14)
def _in_layer(family: Family, layers: str, rest: str) -> WeightRole | None:
    """Return the role of `<layers>N.<rest>` within its layer, or None if those are not the language model's layers."""
    layers = usual_name(layers, family)
    is_usual = _LAYERS.fullmatch(layers)
    if not is_usual and not _OTHER_LAYERS.fullmatch(layers):
        return None
    role = _within_layer(family, rest)
    if not is_usual and role.kind not in (Kind.EXPERTS, Kind.ROUTER):
        return None
    return msgspec.structs.replace(role, mtp=True) if "mtp" in layers else role


def _within_layer(family: Family, rest: str) -> WeightRole:
    usual = usual_name(rest, family)
    fallback = WeightRole(Kind.UNKNOWN)
    name, leaf = _longest(usual, family.stacks)
    if name:
        stack = family.stacks[name]
        parent = rest.split(".")[: name.count(".")]
        block = ".".join(parent[: parent.index("experts") + 1] if "experts" in parent else [*parent[:1], "experts"])
        return WeightRole(Kind.EXPERTS, block, stack.module, leaf or stack.leaf, cut=stack)
    block, inner = _longest(usual, family.cuts_by_block)
    if block and inner:
        cuts = family.cuts_by_block[block]
        kind = Kind.ATTENTION if block == "self_attn" else Kind.MIXER
        module, leaf = _longest(inner, cuts)
        cut = cuts.get(module, Whole)
        if not module or not cut.is_named:
            module = ""
            leaf = leaf if cut.sections else inner.partition(".")[2]
        fallback = WeightRole(kind, _as_stored(block, rest), module, leaf or "weight", None, cuts.get(f"*.{leaf}", cut))
        # Some families give a mixer's name to their MoE blocks too.
        if module or cut is not Whole or kind is Kind.ATTENTION:
            return fallback
    for kind, pattern in _IN_LAYER:
        if match := pattern.fullmatch(usual):
            found = match.groupdict()
            module = found.get("module", "")
            expert = int(found["expert"]) if "expert" in found else None
            block = _as_stored(found.get("block", ""), rest)
            leaf = found.get("leaf") or "weight"
            if kind is Kind.MLP and fallback.kind is Kind.MIXER and module not in _MLP_MODULES:
                break
            return WeightRole(kind, block, _MLP_MODULES.get(module, ""), leaf, expert, BESIDE_MLP.get(module, Whole))
    return fallback


def _longest(name: str, modules: Mapping[str, object]) -> tuple[str, str]:
    """Return the longest of the modules that a name begins with, and the rest of the name."""
    module = name
    while module and module not in modules:
        module = module.rpartition(".")[0]
    return module, name[len(module) :].removeprefix(".")


def usual_name(name: str, family: Family) -> str:
    for own, usual in family.aliases.items():
        name = f".{name}.".replace(f".{own}.", f".{usual}.")[1:-1]
    return name


def _as_stored(usual_prefix: str, name: str) -> str:
    """Return the start of a stored name that became `usual_prefix` under the family's aliases."""
    return usual_prefix and ".".join(name.split(".")[: usual_prefix.count(".") + 1])
