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
_PROBED_WEIGHTS, _PROBE_BYTES = 8, 1 << 16


def choose_packings(
    candidates: list[tuple[AnyWeight, tuple[Encoding, ...]]], by_version: bool | None, comm: Communicator
) -> list[AnyWeight]:
    """Return the weights, each with one of the packings that fit its stored shapes.

    Nearly always only one fits. A weight that fits both gets the packing of the checkpoint's other weights. Failing
    that, its bits decide, and then `by_version`: whether the version that wrote the checkpoint aligned its words.
    """
    settled = {packings[0] for _, packings in candidates if len(packings) == 1}
    by_others = {encoding.codes.word_aligned for encoding in settled if _has_spare_bits(encoding)}
    doubtful = [weight for weight, packings in candidates if len(packings) == 2 and _packings_differ(weight)]
    is_aligned = bool(doubtful) and _is_aligned(doubtful, by_others, by_version, comm)
    chosen = []
    for weight, packings in candidates:
        encoding = packings[-1] if is_aligned else packings[0]
        chosen.append(weight if encoding is weight.encoding else replace(weight, encoding=encoding))
    return chosen


def _has_spare_bits(encoding: Encoding) -> bool:
    return 32 % encoding.codes.bits != 0


def _packings_differ(weight: AnyWeight) -> bool:
    """Return False if the values fit in one word, which both packings fill in the same way."""
    zero = weight.encoding.field(Role.ZERO)
    packed = weight.shape[-2:] if zero is not None and zero.packed_axis is not None else weight.shape[-1:]
    return max(packed) > 32 // weight.encoding.codes.bits


def _is_aligned(doubtful: list[AnyWeight], by_others: set[bool], by_version: bool | None, comm: Communicator) -> bool:
    """`by_others` says, for the weights that fit only one packing, whether that is the word-aligned one."""
    if len(by_others) == 1:
        return True in by_others
    if not by_others:
        if by_version is False:
            return False
        sees_spare_bits = any(_uses_spare_bits(weight) for weight in doubtful[:_PROBED_WEIGHTS])
        if any(comm.gather(sees_spare_bits, bool)):
            return False
        if by_version:
            return True
    weight = doubtful[0]
    cause = "the checkpoint's other weights use both" if by_others else "neither other weights nor the config tell"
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
