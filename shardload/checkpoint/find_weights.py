"""Gathering a checkpoint's stored tensors into weights, each with its encoding and its true shape."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from shardload.boxes import Shape
from shardload.checkpoint.authority import is_complete_copy, publish, shape_in
from shardload.checkpoint.misdescribed import misdescribed_weights, misdescription
from shardload.checkpoint.packing import choose_packings
from shardload.checkpoint.shapes import Extent, Siblings, check_shape, derive_shape, fitting_packings
from shardload.checkpoint.weight import ShapeSource, Weight
from shardload.checkpoint.zero_points import correction_of, expect_middles, symmetric_weights
from shardload.errors import CheckpointError, Problems, listing, warn
from shardload.families.config import FLOAT_DTYPES, ModelConfig
from shardload.families.names import WeightRole, roles_of
from shardload.formats.encoding import COLUMNS, Encoding, header_shape
from shardload.formats.method import QuantizationMethod
from shardload.formats.ngram_tables import TABLE
from shardload.formats.parts import OTHER_LAYOUT, encoding_of, first_misfit, gather_parts, is_doubtful, is_weights_place
from shardload.formats.quant_state import without_offset
from shardload.formats.rare_dtypes import holds_fp4_as, is_rare, undecodable
from shardload.formats.registry import method_of, with_quantization
from shardload.formats.settings import refuse_setting, unknown_settings
from shardload.ranks.communicator import Communicator
from shardload.storage.header import MOST_READ_BYTES, OpaqueTensor, ReadTensor, StoredTensor

_dtype_and_shape = attrgetter("dtype", "shape")


def find_weights(
    tensors: Mapping[str, StoredTensor],
    config: dict[str, Any],
    method: QuantizationMethod,
    owners: Mapping[str, Sequence[int]],
    comm: Communicator,
    problems: Problems | None = None,
) -> dict[str, Weight]:
    """Return the weights, sorted by name. Those with a problem are left out, if `problems` collects them.

    A setting of `config` that the zero points prove wrong is corrected in place.
    """
    is_thorough = problems is not None
    problems, parts = problems or Problems(), gather_parts(tensors)
    if method.read_parts:
        _read_small_parts(parts.values(), method.read_parts, owners, comm)
    finder = _Finder(method, ModelConfig(config), problems)
    weights = _weights_of(finder, parts, owners, comm)
    _report_unknown(method, weights.values(), finder.doubtful, problems)
    symmetric = symmetric_weights(weights.values(), method)
    if correction := problems.attempt(correction_of, symmetric, method, owners, comm, is_thorough):
        warn(correction.reason, stacklevel=2)
        corrected = with_quantization(config, correction.settings)
        config.clear()
        config.update(corrected)
        method = method_of(config, {})
        weights = _weights_of(_Finder(method, finder.model, problems), parts, owners, comm)
        symmetric = symmetric_weights(weights.values(), method)
    expect_middles(symmetric)
    if is_thorough:
        problems.found += _faults_that_open(weights.values(), finder.model, method)
    return weights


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
    """Return what stops no opening, but a read of one weight, or a reader that believes the config."""
    faults = [f"{weight.name} {weight.encoding.fault}" for weight in weights if weight.encoding.fault]
    if dense := misdescribed_weights(weights, model, method):
        faults.append(f"Engines would misread this checkpoint: {misdescription(dense, weights)}.")
    return faults


def _read_small_parts(
    weights: Iterable[dict[str, StoredTensor]],
    names: Sequence[str],
    owners: Mapping[str, Sequence[int]],
    comm: Communicator,
) -> None:
    wanted = [(parts, name) for parts in weights for name in names if name in parts]
    for stored in (parts[name] for parts, name in wanted if parts[name].nbytes > MOST_READ_BYTES):
        raise CheckpointError(f"{stored.name} has {stored.nbytes:,} bytes, though it only describes a weight.")
    read = publish((parts[name] for parts, name in wanted), owners, comm)
    for parts, name in wanted:
        if found := read.get(parts[name].name):
            parts[name] = ReadTensor.of(parts[name], found[0])


def _weights_of(
    finder: "_Finder",
    parts: Mapping[str, dict[str, StoredTensor]],
    owners: Mapping[str, Sequence[int]],
    comm: Communicator,
) -> dict[str, Weight]:
    names = sorted(parts)
    found = zip(names, map(parts.__getitem__, names), roles_of(names, finder.model.family), strict=True)
    stored = [(name, own, role, storage) for name, own, role in found if (storage := finder.storage(name, own))]
    copies = [own["weight_shape"] for _, own, _, storage in stored if storage.states_shape]
    published, has_group = publish(copies, owners, comm), comm.group is not None

    weights: dict[str, Weight | None] = {}
    for name, own, role, storage in stored:
        if storage.states_shape and (stated := published.get(own["weight_shape"].name)):
            shape = shape_in(stated[0], own["weight_shape"].dtype)
            weights[name] = finder.weight(name, own, role, storage, shape, "stored", stated[1] if has_group else None)
        elif storage.encoding.padded:
            weights[name], finder.unsettled[name] = None, (own, role, storage)
        else:
            weights[name] = finder.weight(name, own, role, storage, storage.shape, "header", None)
    if finder.unsettled:
        weights |= finder.derive_unsettled(stored, weights)
    return finder.with_packings({name: each for name, each in weights.items() if each}, comm)


class _StoredForm:
    """What weights share whose parts have the same names, dtypes and shapes."""

    def __init__(self, name: str, parts: dict[str, StoredTensor], method: QuantizationMethod) -> None:
        describe = _describe_rare if any(map(is_rare, parts.values())) else _describe
        encoding, self.shape = describe(name, parts, method)
        """Where rows are padded, its width is only an upper bound."""
        self.encoding = encoding
        self.extents = tuple(Extent(each.part, parts[each.part].shape) for each in encoding.fields)
        copy = parts.get("weight_shape") if encoding.padded else None
        self.states_shape = copy is not None and is_complete_copy(copy.dtype, copy.shape, len(self.shape))


def _describe(name: str, parts: dict[str, StoredTensor], method: QuantizationMethod) -> tuple[Encoding, Shape]:
    encoding = encoding_of(name, parts, method)
    shape = parts[encoding.codes.part].shape
    if encoding.quantized:
        shape = _with_true_outputs(encoding, header_shape(encoding, shape), parts)
        if not encoding.padded and (reason := first_misfit(encoding, shape, method.as_read(parts))):
            raise CheckpointError(f"{name} is {shape}, and {reason}. {OTHER_LAYOUT}")
    return encoding, shape


def _describe_rare(name: str, parts: dict[str, StoredTensor], method: QuantizationMethod) -> tuple[Encoding, Shape]:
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
    (outputs,) = parts[scale.part].shape[-1:] or (0,)
    return (outputs, shape[1]) if codes.words(outputs) == codes.words(shape[0]) else shape


class _Finder:
    """A model has tens of thousands of weights but only a few kinds, so each kind is described and checked once."""

    def __init__(self, method: QuantizationMethod, model: ModelConfig, problems: Problems) -> None:
        self._method, self.model, self._attempt = method, model, problems.attempt
        self._storages: dict[Hashable, _StoredForm | None] = {}
        self._signatures: dict[Hashable, int] = {}
        self._packings: list[tuple[Encoding, ...]] = []
        """For each signature, the encodings that fit it."""
        self.doubtful: list[str] = []
        self.unsettled: dict[str, tuple[dict[str, StoredTensor], WeightRole, _StoredForm]] = {}

    def storage(self, name: str, parts: Any) -> _StoredForm | None:
        stored = list(map(_dtype_and_shape, parts.values()))
        is_plain = len(stored) == 1 and "weight" in parts and stored[0][0] in FLOAT_DTYPES.values()
        key = (is_plain or self._traits(name, parts), *parts, *stored)
        if (storage := self._storages.get(key)) is None:
            storage = self._storages[key] = self._attempt(_StoredForm, name, parts, self._method)
        return storage

    def _traits(self, name: str, parts: Any) -> Hashable:
        """Return all that an encoding depends on, besides the parts' names, dtypes and shapes."""
        scheme = self._method.scheme_for(name), name.endswith(".weight"), "gate_up" in name, TABLE in name and name
        if OpaqueTensor in map(type, parts.values()):
            return name
        if len(parts) == 1 and (lone := parts.get("weight")):
            is_codes = is_weights_place(name, lone) and len(lone.shape) > 1
            self.doubtful += [name] if is_doubtful(name, lone) and not is_codes else []
            return scheme, is_codes
        if self._method.read_parts:
            return scheme, *(without_offset(each.content) for each in parts.values() if isinstance(each, ReadTensor))
        return scheme

    def weight(
        self,
        name: str,
        parts: Any,
        role: WeightRole,
        storage: _StoredForm,
        shape: Shape,
        source: ShapeSource,
        authority: int | None,
    ) -> Weight | None:
        key = (storage, shape, source, role.kind, role.module, role.leaf, id(role.cut))
        if (signature := self._signatures.get(key)) is None:
            if not (packings := self._attempt(self._fitting, name, role, storage, shape, source)):
                return None
            signature = self._signatures[key] = len(self._packings)
            self._packings.append(packings)
        return Weight(name, shape, self._packings[signature][0], parts, role, source, authority, signature)

    def derive_unsettled(self, stored: Sequence[Any], weights: Mapping[str, Weight | None]) -> dict[str, Weight | None]:
        """Return the weights that have no usable `weight_shape`, with shapes from the others and the config."""
        siblings = Siblings(
            (role, known.shape if (known := weights[name]) else (*storage.shape[:-1], None))
            for name, _, role, storage in stored
        )
        derived = {}
        for name, (parts, role, storage) in self.unsettled.items():
            shape = self._attempt(derive_shape, name, role, storage.encoding, storage.extents, self.model, siblings)
            derived[name] = self.weight(name, parts, role, storage, shape, "derived", None) if shape else None
        return derived

    def with_packings(self, weights: dict[str, Weight], comm: Communicator) -> dict[str, Weight]:
        """Settle the packing of weights that fit both the dense and the word-aligned one."""
        if all(len(each) == 1 for each in self._packings):
            return weights
        candidates = [(each, self._packings[each.signature]) for each in weights.values() if each.encoding.padded]
        if chosen := self._attempt(choose_packings, candidates, self._method.writes_aligned_words, comm):
            return weights | {each.name: each for each in chosen}
        return {name: each for name, each in weights.items() if not each.encoding.padded}

    def _fitting(
        self, name: str, role: WeightRole, storage: _StoredForm, shape: Shape, source: ShapeSource
    ) -> tuple[Encoding, ...]:
        if source == "stored":
            check_shape(name, role, shape, storage.encoding, storage.extents, self.model)
        return (storage.encoding,) if source == "header" else fitting_packings(storage.encoding, shape, storage.extents)
