"""The forms in which a checkpoint can be shown to an engine: as it is stored, repacked exactly, or decoded."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from shardload.checkpoint.checkpoint import Checkpoint, delivered_dtype
from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, lazy
from shardload.deferred.sources import Decoded, Known, Repacked, TensorSource
from shardload.engines.schemes import EngineCuts, EngineScheme, compressed_tensors_config, exact_schemes
from shardload.families.names import Kind, is_activation_scale, published_name
from shardload.formats.encoding import Role, stored_shapes
from shardload.sharding.match import UNSTACKED, arranged

STORED, REPACKED, WIDENED, DECODED = "stored", "repacked", "widened", "decoded"
ShownTensor = TensorSource | Known
"""One of the tensors that an engine's loader is given."""
_PART_NAMES = {Role.CODES: "weight_packed", Role.SCALE: "weight_scale", Role.ZERO: "weight_zero_point"}


class Presentation(NamedTuple):
    form: str
    tensors: list[ShownTensor]
    """In the order of their names, in which engines' loaders do the least work."""
    settings: dict[str, Any] | None
    """The quantization_config, unless the form is the stored one or has no quantized weight."""
    formats: tuple[str, ...]
    decoded: int = 0
    """How many quantized weights it decodes."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def presentations(checkpoint: Checkpoint, dtype: torch.dtype, cuts: EngineCuts) -> Iterator[Presentation]:
    """Yield the forms that differ, the nearest first. Each is worked out only when the last has been turned down."""
    yield present(checkpoint, STORED, dtype, cuts)
    repacked = present(checkpoint, REPACKED, dtype, cuts)
    widened = present(checkpoint, WIDENED, dtype, cuts)
    exact = [repacked] if repacked.settings == widened.settings else [repacked, widened]
    yield from sorted((form for form in exact if form.settings), key=lambda form: form.nbytes)
    yield present(checkpoint, DECODED, dtype, cuts)


def present(checkpoint: Checkpoint, form: str, dtype: torch.dtype, cuts: EngineCuts) -> Presentation:
    """Return one form. Weights that it decodes get `dtype`."""
    weights, shapes = checkpoint.weights, _Shapes()
    if form == STORED:
        tensors = _stored_tensors(checkpoint, shapes)
        formats = {weight.format for weight in weights.values() if weight.encoding.quantized}
        return Presentation(form, _by_name(tensors), None, tuple(sorted(formats)))
    schemes = {} if form == DECODED else exact_schemes(checkpoint, cuts, widen=form == WIDENED)
    model = checkpoint.model_config
    packed_blocks = {weights[name].role.block for name in schemes}
    # Engines know unquantized experts in the form of the family's own releases.
    stacking = (model.family.published_stacking or UNSTACKED) if model.is_listed else None
    tensors, kept, named = [], [], {}
    for name, values in arranged(checkpoint, lambda block: None if block in packed_blocks else stacking, None).items():
        shown = published_name(name, model.family)
        if name in schemes:
            tensors += _repacked(shown.removesuffix("weight"), weights[name], schemes[name], shapes)
            named[shown] = schemes[name]
        elif not is_activation_scale(name):
            tensors.append(_unquantized(shown, values, delivered_dtype(checkpoint, values.sources[0], dtype)))
            if len(values.shape) > 1:
                kept.append(shown)
    settings = compressed_tensors_config(named, kept, model) if schemes else None
    decoded = sum(weight.encoding.quantized for weight in weights.values()) - len(schemes)
    formats = {scheme.label for scheme in schemes.values()}
    return Presentation(form, _by_name(tensors), settings, tuple(sorted(formats)), decoded)


def _stored_tensors(checkpoint: Checkpoint, shapes: "_Shapes") -> list[ShownTensor]:
    """Unquantized stacks of experts get the form and the names of the family's own releases, which engines read."""
    weights, model = checkpoint.weights, checkpoint.model_config
    stacks = [weight for weight in weights.values() if weight.role.kind is Kind.EXPERTS and weight.role.expert is None]
    blocks = {weight.role.block for weight in stacks if weight.role.module}
    blocks -= {weight.role.block for weight in stacks if weight.encoding.quantized}
    if not blocks or not model.is_listed or (model.family.published_stacking and not model.family.renames):
        return [tensor for weight in weights.values() for tensor in _as_stored(weight, shapes)]
    tensors: list[ShownTensor] = []
    stacking = model.family.published_stacking or UNSTACKED
    for name, values in arranged(checkpoint, lambda block: stacking if block in blocks else None, None).items():
        if name in weights and weights[name].encoding.quantized:
            tensors += _as_stored(weights[name], shapes)
        else:
            dtype = values.sources[0].encoding.codes.dtype
            tensors.append(_unquantized(published_name(name, model.family), values, dtype))
    return tensors


class _Shapes(dict[tuple[int, ...], torch.Tensor]):
    """The values of `weight_shape`s. Weights of one shape share a tensor."""

    def __missing__(self, shape: tuple[int, ...]) -> torch.Tensor:
        return self.setdefault(shape, torch.tensor(shape, device="cpu"))

    def known(self, prefix: str, weight: Weight) -> Known:
        return Known(f"{prefix}weight_shape", torch.int64, (len(weight.shape),), self[weight.shape])


def _as_stored(weight: Weight, shapes: _Shapes) -> list[ShownTensor]:
    """A packed weight gets its true shape, even if its `weight_shape` is empty or absent."""
    if not weight.encoding.padded or not weight.codes.name.endswith("weight_packed"):
        return list(weight.parts.values())
    tensors: list[ShownTensor] = [tensor for part, tensor in weight.parts.items() if part != "weight_shape"]
    return [*tensors, shapes.known(weight.codes.name.removesuffix(weight.encoding.codes.part), weight)]


def _repacked(prefix: str, weight: Weight, scheme: EngineScheme, shapes: _Shapes) -> Iterator[ShownTensor]:
    encoding = scheme.encoding_for(weight.encoding)
    stored = stored_shapes(encoding, weight.shape)
    for field in encoding.fields:
        if field.role is Role.CODES and scheme.type == "float":
            yield replace(weight.codes, name=f"{prefix}weight")
        else:
            shape = encoding.oriented(stored[field.part])
            yield Repacked(prefix + _PART_NAMES[field.role], field.dtype, shape, weight, encoding, field)
    if scheme.type == "int":
        yield shapes.known(prefix, weight)


def _unquantized(name: str, values: LazyTensor, dtype: torch.dtype) -> TensorSource:
    weight = values.sources[0]
    if values.pieces != lazy(weight).pieces:
        return Decoded(name, dtype, values.shape, values)
    if weight.encoding.quantized:
        return Decoded(name, dtype, values.shape, weight)
    return replace(weight.codes, name=name)  # type: ignore[no-any-return]


def _by_name(tensors: list[ShownTensor]) -> list[ShownTensor]:
    """A scale that several weights share is listed once."""
    named = {tensor.name: tensor for tensor in tensors}
    return [named[name] for name in sorted(named)]


def with_prefix(tensors: list[ShownTensor], prefix: str) -> list[ShownTensor]:
    return [replace(tensor, name=prefix + tensor.name) for tensor in tensors] if prefix else tensors


def described(presentation: Presentation, stored: Presentation, refusals: Mapping[str, str]) -> str:
    """Return the log line for a choice of form."""
    sizes = [f"{form.nbytes / 2**20:,.1f} MiB" for form in (presentation, stored)]
    if presentation.form == STORED:
        return f"serving {', '.join(stored.formats)} as it is stored, in {sizes[0]}."
    reasons = " ".join(f"Not as {form}: {reason.rstrip('.')}." for form, reason in refusals.items())
    change = f"{presentation.form} to {', '.join(presentation.formats) or '16 bits'}"
    if presentation.formats and presentation.decoded:
        change += f", with {presentation.decoded} weights decoded"
    unused = "activations" if "kv_cache_scheme" in (presentation.settings or {}) else "activations or the KV cache"
    return (
        f"serving {', '.join(stored.formats)} {change}. The whole model takes {sizes[0]} in place of {sizes[1]}. "
        f"No calibrated scale for {unused} is used. {reasons}"
    )
