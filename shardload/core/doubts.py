"""The errors for stored values that a kernel finds to be wrong. A GPU's are known only once it has been waited for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardload.core.quantized import QuantizedTensor, bad_group_index
from shardload.errors import CheckpointError, LayoutError, ShardloadError
from shardload.kernels.dispatch import Findings
from shardload.kernels.jobs import JobFailed, Operation, Status
from shardload.storage.header import dtype_name


class Doubts(NamedTuple):
    """What one program's kernels may have found."""

    findings: list[Findings]
    sources: Sequence[QuantizedTensor]
    operations: list[Operation]

    def flags(self) -> list[torch.Tensor]:
        """Return scalars on the GPU, without waiting for it. One is true if `check` would raise."""
        return [flag for found in self.findings for flag in found.flags()]

    def check(self) -> None:
        try:
            for found in self.findings:
                found.check()
        except JobFailed as failure:
            raise explained(failure, self.sources, self.operations) from None


def explained(failure: JobFailed, sources: Sequence[QuantizedTensor], operations: list[Operation]) -> ShardloadError:
    source = sources[failure.job["source"]]
    dtype = operations[failure.job["operation"]].dtype
    if failure.status is Status.OVERFLOW:
        advice = "Load it as bfloat16 or float32" if dtype == torch.float16 else "Its values or scales are corrupt"
        return CheckpointError(
            f"{source.name} has a finite value that overflows {dtype_name(dtype)}, whose largest is "
            f"{torch.finfo(dtype).max:g}. {advice}."
        )
    if failure.status is Status.BAD_GROUP_INDEX:
        return bad_group_index(source)
    return LayoutError(
        f"The g_idx of {source.name} shuffles its groups, but the config does not say so, and its packed cuts were "
        "planned for ordinary groups. Set desc_act or actorder, or leave out packed."
    )
