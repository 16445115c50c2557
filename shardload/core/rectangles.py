"""Copying rectangles of bytes within one buffer. This is how columns are cut out of rows, and put back among others."""

import numpy as np
import torch

from shardload.formats.encoding import WHOLE, unquantized
from shardload.kernels.dispatch import Kernels
from shardload.kernels.jobs import JOB, Op, Operation

RECTANGLE = np.dtype(
    [(name, np.int64) for name in ("source", "source_pitch", "target", "target_pitch", "height", "width")]
)
"""All but the height count bytes. A pitch is the distance from one row to the next."""
_BYTES = unquantized(torch.uint8)


def rectangles(**columns: np.ndarray) -> np.ndarray:
    table = np.zeros(len(columns["width"]), RECTANGLE)
    for name, column in columns.items():
        table[name] = column
    return table


def copy_rectangles(table: np.ndarray, buffer: torch.Tensor) -> None:
    """Make the copies, as jobs of the kernel for the buffer's device. It must end with `STAGING_SLACK` spare bytes."""
    if not len(table):
        return
    pitches, pitch_of = np.unique(table["source_pitch"], return_inverse=True)
    operations = [Operation(Op.COPY, torch.uint8, buffer.device, _BYTES, (WHOLE, pitch)) for pitch in pitches.tolist()]
    jobs = np.zeros(len(table), JOB)
    jobs["operation"] = pitch_of
    jobs["bases"][:, 0] = table["source"]
    jobs["offset"] = table["target"]
    jobs["step"] = jobs["strides"] = 1
    jobs["strides"][:, 0] = table["target_pitch"]
    jobs["count"] = np.stack([table["height"], table["width"]], 1)
    (launches,) = Kernels(operations, [buffer]).prepare([jobs])
    for _, launch in launches:
        launch(buffer)
