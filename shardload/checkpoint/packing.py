"""Telling compressed-tensors' dense packing from its older, word-aligned one. The config does not say which."""

from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError
from shardload.formats.encoding import Encoding, Role
from shardload.ranks.communicator import Communicator
from shardload.storage.fetching import read_ranges

AnyWeight = TypeVar("AnyWeight", bound=QuantizedTensor)
_PROBE_BYTES = 1 << 16


def choose_packings(
    candidates: list[tuple[AnyWeight, tuple[Encoding, ...]]], by_version: bool | None, comm: Communicator
) -> list[AnyWeight]:
    """Return the weights, each with one of the packings that fit its stored shapes.

    Nearly always only one fits. A weight that fits both gets the packing of the checkpoint's other weights. Failing
    that, its bits decide, and then `by_version`: whether the version that wrote the checkpoint aligned its words.
    """
    settled = {fits[0] for _, fits in candidates if len(fits) == 1}
    shown = {each.codes.word_aligned for each in settled if _has_spare_bits(each)}
    doubtful = [weight for weight, fits in candidates if len(fits) == 2 and _packings_differ(weight)]
    aligned = bool(doubtful) and _is_aligned(doubtful, shown, by_version, comm)
    chosen = ((weight, fits[-1] if aligned else fits[0]) for weight, fits in candidates)
    return [each if encoding is each.encoding else replace(each, encoding=encoding) for each, encoding in chosen]


def _has_spare_bits(encoding: Encoding) -> bool:
    return 32 % encoding.codes.bits != 0


def _packings_differ(weight: AnyWeight) -> bool:
    """Return False if the values fit in one word, which both packings fill in the same way."""
    zero = weight.encoding.field(Role.ZERO)
    packed = weight.shape[-2:] if zero is not None and zero.packed_axis is not None else weight.shape[-1:]
    return max(packed) > 32 // weight.encoding.codes.bits


def _is_aligned(doubtful: list[AnyWeight], shown: set[bool], by_version: bool | None, comm: Communicator) -> bool:
    if len(shown) == 1:
        return next(iter(shown))
    if not shown and (by_version is False or any(comm.gather(any(map(_uses_spare_bits, doubtful[:8])), bool))):
        return False
    if not shown and by_version:
        return True
    weight = doubtful[0]
    cause = "the checkpoint's other weights use both" if shown else "neither other weights nor the config tell"
    raise CheckpointError(
        f"{weight.name} is {weight.shape} at {weight.encoding.codes.bits} bits, which takes "
        f"{weight.codes.shape[-1]} words a row in both the dense and the word-aligned packing, and {cause}. "
        "Set quantization_config.version to the compressed-tensors release that wrote it (aligned up to "
        "0.17.1, dense from 0.18.0), or export it again."
    )


def _uses_spare_bits(weight: AnyWeight) -> bool:
    """Return whether a sample has a set bit at the top of a word. Word-aligned packing leaves those bits zero."""
    codes, bits = weight.codes, weight.encoding.codes.bits
    if not codes.file.visible:
        return False
    (sample,) = read_ranges([(codes.file, codes.offset, min(codes.nbytes, _PROBE_BYTES))])
    words = np.frombuffer(sample, dtype="<u4")
    return bool((words >> (32 // bits * bits)).any())
