"""Checking a symmetric GPTQ checkpoint's label. Its zero points are known, so they show how they were stored."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from msgspec.structs import replace

from shardload.checkpoint.authority import publish
from shardload.core.quantized import QuantizedTensor
from shardload.errors import CheckpointError
from shardload.formats.encoding import Role
from shardload.formats.method import QuantizationMethod
from shardload.ranks.communicator import Communicator

_MOST_WEIGHTS, _SAMPLE_BYTES = 64, 96


def corrected_settings(
    weights: Iterable[QuantizedTensor],
    method: QuantizationMethod,
    owners: Mapping[str, Sequence[int]],
    comm: Communicator,
) -> dict[str, Any] | None:
    """Return the settings with the other label, if the stated one would make every value one step off.

    Every rank must call this. It reads the first zero points of some weights, spread over the model.
    """
    if method.relabelled(True) is None:
        return None
    zeros = [(each, field) for each in weights if (field := each.encoding.field(Role.ZERO))]
    spread = zeros[:: -(-len(zeros) // _MOST_WEIGHTS) or 1]
    sampled = [(each.parts[field.part], field) for each, field in spread if method.limits(each.name).symmetric]
    read = publish((replace(part, nbytes=min(part.nbytes, _SAMPLE_BYTES)) for part, _ in sampled), owners, comm)
    # The key says whether they are stored less one. It is None for zero points that are not symmetric after all.
    found: dict[bool | None, str] = {}
    is_mislabelled = False
    for part, field in (each for each in sampled if each[0].name in read):
        less_one = next((x for x in (True, False) if _middles(field.bits, x).startswith(read[part.name][0])), None)
        found[less_one], is_mislabelled = part.name, is_mislabelled or less_one == (not field.less_one)
    if True in found and False in found:
        raise CheckpointError(
            f"The config says `sym`, but {found[True]} holds GPTQ v1's zero points and {found[False]} holds v2's, so "
            "one would be a step off. Quantize the model again with one quantizer."
        )
    return method.relabelled(True in found) if is_mislabelled and None not in found else None


@cache
def _middles(bits: int, less_one: bool) -> bytes:
    code = (1 << bits - 1) - less_one
    return sum(code << at for at in range(0, 8 * _SAMPLE_BYTES, bits)).to_bytes(_SAMPLE_BYTES, "little")
