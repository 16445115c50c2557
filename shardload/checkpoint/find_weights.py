"""Gathering a checkpoint's stored tensors into weights, each with its encoding and its true shape."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from operator import attrgetter
from typing import Any

from shardload.boxes import Shape
from shardload.checkpoint.authority import Owners, is_complete_shape
from shardload.checkpoint.misdescribed import misdescribed_weights, misdescription
from shardload.checkpoint.packing import choose_packings
from shardload.checkpoint.shapes import Extent, Siblings, check_shape, derive_shape, fitting_packings
from shardload.checkpoint.stored_weights import PartsByName, StoredWeights, stored_weights
from shardload.checkpoint.weight import ShapeSource, Weight
from shardload.checkpoint.weight_table import ExpertSeries, WeightTable
from shardload.checkpoint.zero_points import correction_of, expect_middles, symmetric_weights
from shardload.errors import CheckpointError, Problems, listing, warn
from shardload.families.config import FLOAT_DTYPES, ModelConfig
from shardload.families.names import WeightRole, roles_of
from shardload.formats.encoding import COLUMNS, Encoding, header_shape
from shardload.formats.method import QuantizationMethod
from shardload.formats.ngram_tables import TABLE
from shardload.formats.parts import OTHER_LAYOUT, encoding_of, first_misfit, is_doubtful, is_weights_place
from shardload.formats.quant_state import without_offset
from shardload.formats.rare_dtypes import holds_fp4_as, is_rare, undecodable
from shardload.formats.registry import method_of, with_quantization
from shardload.formats.settings import refuse_setting, unknown_settings
from shardload.ranks.communicator import Communicator
from shardload.storage.header import OpaqueTensor, ReadTensor, StoredTensor

_dtype_and_shape = attrgetter("dtype", "shape")


def find_weights(
    tensors: Mapping[str, StoredTensor],
    config: dict[str, Any],
    method: QuantizationMethod,
    owners: Owners,
    comm: Communicator,
    problems: Problems | None = None,
) -> WeightTable:
    """Return the weights, sorted by name. Those with a problem are left out, if `problems` collects them.

    A setting of `config` that the zero points prove wrong is corrected in place.
    """
    is_thorough = problems is not None
    problems = problems or Problems()
    finder = _Finder(method, ModelConfig(config), problems)
    stored = stored_weights(dict(tensors) if is_thorough else tensors, method, finder.model.family, owners, comm)
    samples = _weights_of(finder, stored, comm)
    _report_unknown(method, samples.values(), finder.doubtful, problems)
    symmetric = symmetric_weights(samples.values(), method)
    if symmetric:
        weights = _table_of(samples, stored)
        if correction := problems.attempt(correction_of, symmetric, weights, method, owners, comm, is_thorough):
            warn(correction.reason, stacklevel=2)
            corrected = with_quantization(config, correction.settings)
            config.clear()
            config.update(corrected)
            method = method_of(config, {})
            samples = _weights_of(_Finder(method, finder.model, problems), stored, comm)
            symmetric = symmetric_weights(samples.values(), method)
        expect_middles(symmetric)
    if is_thorough:
        problems.found += _faults_that_open(samples.values(), finder.model, method)
    return _table_of(samples, stored)


def _table_of(samples: dict[str, Weight], stored: StoredWeights) -> WeightTable:
    series = {}
    for name, weight in samples.items():
        if weight.codes.name in stored.repeats:
            authorities = None if weight.authority is None else stored.shapes[name].readers
            series[name] = ExpertSeries.of(weight, stored.repeats, authorities)
    return WeightTable(samples, series)


def _report_unknown(
    method: QuantizationMethod, weights: Iterable[Weight], tensors: list[str], problems: Problems
) -> None:
    """Refuse a setting that may change the values, and warn of any other setting or integer tensor that is unknown."""
    settings = unknown_settings(method)
    if settings and any(weight.encoding.quantized for weight in weights):
        for setting in settings:
            if setting.suspicion:
                problems.attempt(refuse_setting, setting)
    doubts = [f"the setting {setting.path}" for setting in settings]
    doubts += (f"the integer tensor {name}" for name in tensors)
    if doubts:
        warn(
            f"shardload does not know {listing(doubts)}. It ignores such a setting, and changes no such tensor.",
            stacklevel=3,
        )


def _faults_that_open(weights: Collection[Weight], model: ModelConfig, method: QuantizationMethod) -> list[str]:
    """Return the faults that opening lets pass. They stop a read of one weight, or mislead other readers."""
    faults = [f"{weight.name} {weight.encoding.fault}" for weight in weights if weight.encoding.fault]
    if dense := misdescribed_weights(weights, model, method):
        faults.append(f"Engines would misread this checkpoint: {misdescription(dense, weights)}.")
    return faults


def _weights_of(finder: "_Finder", stored: StoredWeights, comm: Communicator) -> dict[str, Weight]:
    """Give each weight its shape: from its `weight_shape`, else from its header, else from the other weights."""
    names = sorted(stored.parts)
    described: list[_Described] = []
    for name, role in zip(names, roles_of(names, finder.model.family), strict=True):
        parts = stored.parts[name]
        if form := finder.stored_form(name, parts):
            described.append((name, parts, role, form))

    weights: dict[str, Weight | None] = {}
    unsettled: list[_Described] = []
    for name, parts, role, form in described:
        if form.states_shape and (stated := stored.shapes.get(name)):
            authority = None if comm.group is None else stated.readers[0]
            weights[name] = finder.weight(name, parts, role, form, stated.shape, "stored", authority)
        elif form.encoding.padded:
            weights[name] = None  # this keeps its place in the order
            unsettled.append((name, parts, role, form))
        else:
            weights[name] = finder.weight(name, parts, role, form, form.shape, "header", None)
    if unsettled:
        weights |= finder.derive(unsettled, _siblings(described, weights))
    return finder.with_packings({name: weight for name, weight in weights.items() if weight}, comm)


class _StoredForm:
    """What weights share whose parts have the same names, dtypes and shapes."""

    def __init__(self, name: str, parts: PartsByName, method: QuantizationMethod) -> None:
        describe = _describe_rare if any(map(is_rare, parts.values())) else _describe
        encoding, shape = describe(name, parts, method)
        self.encoding = encoding
        self.shape = shape
        """Where rows are padded, its width is only an upper bound."""
        self.extents = tuple(Extent(field.part, parts[field.part].shape) for field in encoding.fields)
        copy = parts.get("weight_shape") if encoding.padded else None
        self.states_shape = copy is not None and is_complete_shape(copy.dtype, copy.shape, len(shape))


_Described = tuple[str, PartsByName, WeightRole, _StoredForm]
"""A weight's name, and what is known of it before its shape is."""


def _siblings(described: Iterable[_Described], weights: Mapping[str, Weight | None]) -> Siblings:
    """Collect the sizes that are known. A weight without a shape still has a known number of rows."""
    shapes: list[tuple[WeightRole, tuple[int | None, ...]]] = []
    for name, _, role, form in described:
        weight = weights[name]
        shapes.append((role, weight.shape if weight else (*form.shape[:-1], None)))
    return Siblings(shapes)


def _describe(name: str, parts: PartsByName, method: QuantizationMethod) -> tuple[Encoding, Shape]:
    encoding = encoding_of(name, parts, method)
    shape = parts[encoding.codes.part].shape
    if encoding.quantized:
        shape = _with_true_outputs(encoding, header_shape(encoding, shape), parts)
        reason = None if encoding.padded else first_misfit(encoding, shape, method.as_read(parts))
        if reason:
            raise CheckpointError(f"{name} is {shape}, and {reason}. {OTHER_LAYOUT}")
    return encoding, shape


def _describe_rare(name: str, parts: PartsByName, method: QuantizationMethod) -> tuple[Encoding, Shape]:
    """A weight of a rare dtype that no format explains is refused only when it is read."""
    if any(isinstance(part, OpaqueTensor) for part in parts.values()):
        return undecodable(parts)
    try:
        encoding, shape = _describe(name, parts, method)
    except CheckpointError:
        return undecodable(parts)
    return (encoding, shape) if holds_fp4_as(encoding, parts) else undecodable(parts)


def _with_true_outputs(encoding: Encoding, shape: Shape, parts: Mapping[str, StoredTensor]) -> Shape:
    """Where outputs share words, the last may be partly filled. The scales then have a column for each."""
    codes, scale = encoding.fields[:2]
    if not encoding.transposed or (codes.packed_axis, scale.axes, scale.cell[COLUMNS]) != (COLUMNS, "rc", 1):
        return shape
    scale_shape = parts[scale.part].shape
    outputs = scale_shape[-1] if scale_shape else 0
    return (outputs, shape[1]) if codes.words(outputs) == codes.words(shape[0]) else shape


class _Finder:
    """A model has tens of thousands of weights but only a few kinds, so each kind is described and checked once."""

    def __init__(self, method: QuantizationMethod, model: ModelConfig, problems: Problems) -> None:
        self._method, self.model, self._attempt = method, model, problems.attempt
        self._forms: dict[Hashable, _StoredForm | None] = {}
        self._signatures: dict[Hashable, int] = {}
        self._packings: list[tuple[Encoding, ...]] = []
        """For each signature, the encodings that fit it."""
        self.doubtful: list[str] = []
        """The names of the integer tensors that no format explains."""

    def stored_form(self, name: str, parts: Any) -> _StoredForm | None:
        """Return None if the weight has a problem, and problems are collected."""
        dtypes_and_shapes = list(map(_dtype_and_shape, parts.values()))
        is_plain = len(parts) == 1 and "weight" in parts and parts["weight"].dtype in FLOAT_DTYPES.values()
        key = (is_plain or self._traits(name, parts), *parts, *dtypes_and_shapes)
        form = self._forms.get(key)
        if form is None:
            form = self._forms[key] = self._attempt(_StoredForm, name, parts, self._method)
        return form

    def _traits(self, name: str, parts: Any) -> Hashable:
        """Return all that an encoding depends on, besides the parts' names, dtypes and shapes."""
        table_name = name if TABLE in name else None
        by_name = self._method.scheme_for(name), name.endswith(".weight"), "gate_up" in name, table_name
        if OpaqueTensor in map(type, parts.values()):
            return name
        if len(parts) == 1 and "weight" in parts:
            tensor = parts["weight"]
            is_codes = is_weights_place(name, tensor) and len(tensor.shape) > 1
            if is_doubtful(name, tensor) and not is_codes:
                self.doubtful.append(name)
            return by_name, is_codes
        if self._method.read_parts:
            contents = [without_offset(part.content) for part in parts.values() if isinstance(part, ReadTensor)]
            return by_name, *contents
        return by_name

    def weight(
        self,
        name: str,
        parts: Any,
        role: WeightRole,
        form: _StoredForm,
        shape: Shape,
        source: ShapeSource,
        authority: int | None,
    ) -> Weight | None:
        key = (form, shape, source, role.kind, role.module, role.leaf, id(role.cut))
        signature = self._signatures.get(key)
        if signature is None:
            packings = self._attempt(self._fitting, name, role, form, shape, source)
            if not packings:
                return None
            signature = self._signatures[key] = len(self._packings)
            self._packings.append(packings)
        return Weight(name, shape, self._packings[signature][0], parts, role, source, authority, signature)

    def derive(self, unsettled: Iterable[_Described], siblings: Siblings) -> dict[str, Weight | None]:
        """Return the weights that have no usable `weight_shape`, with shapes from the others and the config."""
        derived = {}
        for name, parts, role, form in unsettled:
            shape = self._attempt(derive_shape, name, role, form.encoding, form.extents, self.model, siblings)
            derived[name] = self.weight(name, parts, role, form, shape, "derived", None) if shape else None
        return derived

    def with_packings(self, weights: dict[str, Weight], comm: Communicator) -> dict[str, Weight]:
        """Settle the packing of weights that fit both the dense and the word-aligned one."""
        if all(len(packings) == 1 for packings in self._packings):
            return weights
        candidates = [
            (weight, self._packings[weight.signature]) for weight in weights.values() if weight.encoding.padded
        ]
        chosen = self._attempt(choose_packings, candidates, self._method.writes_aligned_words, comm)
        if chosen:
            return weights | {weight.name: weight for weight in chosen}
        return {name: weight for name, weight in weights.items() if not weight.encoding.padded}

    def _fitting(
        self, name: str, role: WeightRole, form: _StoredForm, shape: Shape, source: ShapeSource
    ) -> tuple[Encoding, ...]:
        if source == "stored":
            check_shape(name, role, shape, form.encoding, form.extents, self.model)
        return (form.encoding,) if source == "header" else fitting_packings(form.encoding, shape, form.extents)
