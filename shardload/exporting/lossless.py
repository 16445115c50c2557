"""Choosing the weights of a preset's export whose codes and scales are copied, and not rounded again."""

from functools import cache

import torch
from msgspec.structs import replace

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.families.fusing import fused_name
from shardload.formats.encoding import SCALE_DTYPES, Encoding, Role
from shardload.formats.method import QuantizationMethod
from shardload.formats.registry import method_of
from shardload.quantize.carrying import can_carry
from shardload.quantize.output import Output


def carried_where_possible(outputs: list[Output], checkpoint: Checkpoint, any_scale_dtype: bool) -> list[Output]:
    """Return the outputs, with those marked whose encodings hold their sources' codes and scales.

    With `any_scale_dtype`, the format lets scales keep the source's dtype where the model's would round them.
    """
    method = method_of(checkpoint.config, checkpoint.modelopt_config)
    family = checkpoint.model_config.family
    marked = [_carried(output, method, any_scale_dtype) for output in outputs]
    # Modules that engines fuse share a global scale, so all of them keep their own or none does.
    with_global_scale = [output for output in marked if output.encoding.field(Role.GLOBAL_SCALE)]
    rounded = {fused_name(output.name, family) for output in with_global_scale if not output.is_carried}
    held_back = {output.name for output in with_global_scale if fused_name(output.name, family) in rounded}
    return [output._replace(is_carried=False) if output.name in held_back else output for output in marked]


def _carried(output: Output, method: QuantizationMethod, any_scale_dtype: bool) -> Output:
    if not output.encoding.quantized or not (weight := output.source.sources[0]).encoding.quantized:
        return output
    encodings, scale_dtype = [output.encoding], weight.encoding.fields[1].dtype
    if any_scale_dtype and scale_dtype in SCALE_DTYPES:
        encodings.append(_with_scale_dtype(output.encoding, scale_dtype))
    limits = method.limits(weight.name)
    for encoding in encodings:
        if can_carry(output.source, encoding, limits):
            return output._replace(encoding=encoding, is_carried=True)
    return output


@cache
def _with_scale_dtype(encoding: Encoding, dtype: torch.dtype) -> Encoding:
    codes, scale, *others = encoding.fields
    return replace(encoding, fields=(codes, replace(scale, dtypes=(dtype,)), *others))
