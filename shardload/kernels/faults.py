"""What decoding can find wrong, worded once for all kernels."""

import torch

from shardload.catalog.weights import Weight
from shardload.errors import CheckpointError
from shardload.storage.header import dtype_name


def overflow(weight: Weight, dtype: torch.dtype) -> CheckpointError:
    advice = "Load it as bfloat16 or float32" if dtype == torch.float16 else "Its values or scales are corrupt"
    return CheckpointError(
        f"{weight.name} has a finite value that overflows {dtype_name(dtype)}, whose largest is "
        f"{torch.finfo(dtype).max:g}. {advice}."
    )


def bad_group_index(weight: Weight) -> CheckpointError:
    scales = weight.parts[weight.encoding.fields[1].part]
    return CheckpointError(
        f"The g_idx of {weight.name} names a group that its scales, of shape {scales.shape}, do not have. "
        "The checkpoint is damaged; export or download it again."
    )
