"""Checking a config that calls its weights symmetric. Their zero points are then known, and show if it is true.

Opening reads a sample, and corrects the config by it. All others are checked when they are read.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from shardload.boxes import ceil_div
from shardload.checkpoint.authority import Owners, read_for_all_ranks
from shardload.checkpoint.weight import Weight
from shardload.checkpoint.weight_table import WeightTable
from shardload.core.expectations import Middles, SymmetricZeros
from shardload.core.sources import Sources
from shardload.errors import CheckpointError
from shardload.formats.encoding import Field, Role
from shardload.formats.method import STATED_LAYOUT, ConfigSection, QuantizationMethod
from shardload.ranks.communicator import Communicator
from shardload.storage.header import StoredTensor

_MOST_WEIGHTS, _SAMPLE_BYTES = 64, 96
_MISLABELLED = (
    "The config says `sym`, and its label (checkpoint_format or packing_format) would put every zero point one step "
    "off the middle. shardload follows `sym`."
)

Symmetric = dict[int, tuple[Field, list[Weight]]]
"""By signature, the zero points' field and the weights."""


class Correction(NamedTuple):
    settings: ConfigSection
    reason: str


def symmetric_weights(weights: Iterable[Weight], method: QuantizationMethod) -> Symmetric:
    """Return the weights that store zero points, although the config calls them symmetric."""
    if method.asymmetric() is None:
        return {}
    alike: dict[int, list[Weight]] = {}
    for weight in weights:
        alike.setdefault(weight.signature, []).append(weight)
    found = {}
    for signature, members in alike.items():
        field = members[0].encoding.field(Role.ZERO)
        if field and method.limits(members[0].name).symmetric:
            found[signature] = field, members
    return found


def correction_of(
    symmetric: Symmetric,
    weights: WeightTable,
    method: QuantizationMethod,
    owners: Owners,
    comm: Communicator,
    reads_all: bool,
) -> Correction | None:
    """Return the true settings, if the zero points contradict the stated ones.

    Every rank must call this. It reads the first zero points of each kind of weight, spread over the model.
    """
    samples = _samples(symmetric, weights, reads_all)
    read = read_for_all_ranks((part for part, _ in samples if part.nbytes), owners, comm)
    # The key says whether they are stored less one. It is None for zero points that are not symmetric after all.
    found: dict[bool | None, str] = {}
    mislabelled = None
    for part, field in samples:
        if part.name in read:
            less_one = _label_of(read[part.name], field.bits)
            found[less_one] = part.name
            if less_one is not None and less_one != field.less_one:
                mislabelled = part.name
    if mislabelled and True in found and False in found:
        raise CheckpointError(
            f"The config says `sym`, but {found[True]} holds GPTQ v1's zero points and {found[False]} holds v2's, so "
            "one would be a step off. Quantize the model again with one quantizer."
        )
    if mislabelled:
        settings = None if None in found else method.relabelled(True in found)
        if settings is None:
            raise CheckpointError(
                f"The config says `sym`, but the zero points in {mislabelled} are one step off the middle, and no "
                "other label explains all weights. If they are right as they are, set `sym` to false in config.json."
            )
        return Correction(settings, _MISLABELLED)
    if None in found:
        reason = f"The config says `sym`, but the zero points in {found[None]} are not symmetric. shardload uses them."
        return Correction({STATED_LAYOUT: "sym"} | (method.asymmetric() or {}), reason)
    return None


def _samples(symmetric: Symmetric, weights: WeightTable, reads_all: bool) -> list[tuple[StoredTensor, Field]]:
    """Return the zero points to read, each cut down to its first bytes."""
    kinds = [(field, Sources(map(weights.like, members))) for field, members in symmetric.values()]
    step = ceil_div(sum(len(members) for _, members in kinds), _MOST_WEIGHTS)
    samples = []
    for field, members in kinds:
        outputs = members[0].shape[0]
        # A last word that is partly filled has no known value, so no later read checks such a weight.
        is_ragged = outputs % field.period(1) != 0
        known_bytes = outputs * field.bits // 8 if is_ragged else members[0].parts[field.part].nbytes
        sampled = members if reads_all or is_ragged else members.take(range(0, len(members), step))
        for part in sampled.stored(field.part):
            samples.append((replace(part, nbytes=min(known_bytes, _SAMPLE_BYTES)), field))
    return samples


def expect_middles(symmetric: Symmetric) -> None:
    """Mark the weights' zero points, so that whatever reads them checks them."""
    for field, members in symmetric.values():
        if members[0].shape[0] % field.period(1):
            continue
        name = field.part
        count = members[0].parts[name].nbytes
        middles = Middles(_middles(field.bits, field.less_one, count), _middles(field.bits, not field.less_one, count))
        for weight in members:
            part = weight.parts[name]
            weight.parts[name] = SymmetricZeros(
                part.name, part.dtype, part.shape, part.file, part.offset, count, middles
            )


def _label_of(sample: bytes, bits: int) -> bool | None:
    """Return whether symmetric zero points are stored less one, or None if these are not symmetric."""
    for less_one in (True, False):
        if _middles(bits, less_one, _SAMPLE_BYTES).startswith(sample):
            return less_one
    return None


@lru_cache(maxsize=64)
def _middles(bits: int, less_one: bool, nbytes: int) -> bytes:
    """Return at least `nbytes` of packed zero points that are all in the middle of their range."""
    code = 2 ** (bits - 1) - less_one
    eight_codes = sum(code << (position * bits) for position in range(8)).to_bytes(bits, "little")
    return eight_codes * (nbytes // bits + 1)
