"""Finding the weights that are stored unquantized, although the config says that they are quantized."""

from __future__ import annotations

import re
from collections.abc import Collection
from fnmatch import translate
from itertools import combinations

from shardload.checkpoint.weight import Weight
from shardload.errors import listing
from shardload.families.config import ModelConfig
from shardload.families.names import TOWER_WORDS, Kind, canonical, usual_name
from shardload.formats.method import QuantizationMethod
from shardload.formats.patterns import Patterns

# Engines quantize these in every family. Whether they do so with any other matrix depends on the model's code.
_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "q_b_proj", "gate", "up", "gate_up", "down"}
_ANY_MATRIX = re.compile(r"\.\d+\..*(weight|_proj)$")
_NEVER_QUANTIZED = re.compile(rf"{TOWER_WORDS}|embed|router|norm|\.gate\.weight$")
# A config may list a module under the name of the one that an engine fuses it into.
_FUSED = {r"\b[qkv]_proj$": "qkv_proj", r"\b(gate|up)_proj$": "gate_up_proj"}


def misdescribed_weights(weights: Collection[Weight], model: ModelConfig, method: QuantizationMethod) -> list[Weight]:
    """Return the matrices of plain floats that a reader of the config would take for quantized ones."""
    quantized_kinds = {weight.role.kind for weight in weights if weight.encoding.quantized}
    dense = [weight for weight in weights if _is_dense_matrix(weight) and not _is_optional(weight, model)]
    if quantized_kinds:
        dense = [weight for weight in dense if _is_projection(weight)]
        if not method.names_dense_modules:  # its quantizers leave out whole kinds of block without a word
            dense = [weight for weight in dense if weight.role.kind in quantized_kinds]
    else:
        projections = [weight for weight in dense if _is_projection(weight)]
        dense = projections or [weight for weight in dense if _may_be_projection(weight)]
    dense = [weight for weight in dense if method.quantizes(weight.name)]
    if not dense:
        return []
    exempt = _DenseModules(method.dense_modules(), model)
    return [weight for weight in dense if not exempt.has(weight.name)]


def misdescription(dense: list[Weight], weights: Collection[Weight]) -> str:
    """Return a clause that says what is wrong, and what to do."""
    is_partial = any(weight.encoding.quantized for weight in weights)
    remedy = "list such modules among those that it leaves out" if is_partial else "remove it"
    names = listing((weight.name for weight in dense), 2)
    return f"the quantization config covers {names}, stored as {dense[0].format} with the scales absent, so {remedy}"


def _is_dense_matrix(weight: Weight) -> bool:
    is_lone = len(weight.parts) == 1 and not weight.encoding.fault
    return is_lone and len(weight.shape) > 1 and weight.codes.dtype.is_floating_point


def _is_optional(weight: Weight, model: ModelConfig) -> bool:
    """Releases often leave their prediction layers unquantized, and the model runs without them."""
    return weight.role.mtp or bool(model.layers and (weight.role.layer or 0) >= model.layers)


def _is_projection(weight: Weight) -> bool:
    role = weight.role
    is_named = role.module in _PROJECTIONS and role.leaf == "weight" and role.kind is not Kind.MIXER
    return is_named or (role.kind is Kind.ATTENTION and weight.name.endswith(".qkv_proj.weight"))


def _may_be_projection(weight: Weight) -> bool:
    return bool(_ANY_MATRIX.search(weight.name)) and not _NEVER_QUANTIZED.search(weight.name)


class _DenseModules:
    """A config's list of unquantized modules. Each quantizer has its own way to match, so any of them counts."""

    def __init__(self, modules: list[str], model: ModelConfig) -> None:
        self._family = model.family
        self._names = {
            canonical(f"{module.strip('.')}.").removesuffix(".").removesuffix(".weight") for module in modules
        }
        regexes = [module.removeprefix("re:") for module in modules if module.startswith("re:")]
        globs = [f"(.*\\.)?{translate(canonical(module) + '*')}" for module in modules if "*" in module]
        self._patterns = Patterns([*regexes, *globs])

    def has(self, name: str) -> bool:
        stored = name.removesuffix(".weight")
        usual = usual_name(name, self._family)
        modules = {stored, *(canonical(spelling).removesuffix(".weight") for spelling in (name, usual))}
        modules |= {re.sub(part, fused, module) for module in modules for part, fused in _FUSED.items()}
        return any(self._has_module(module) for module in modules)

    def _has_module(self, module: str) -> bool:
        words = module.split(".")
        spans = (".".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2))
        return not self._names.isdisjoint(spans) or self._patterns.first_match(module) is not None
