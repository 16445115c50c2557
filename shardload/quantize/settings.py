"""The settings of one rank's encoder."""

from typing import NamedTuple

import torch

from shardload.choices import Rounding


class EncoderSettings(NamedTuple):
    rank: int
    message_device: torch.device
    threads: int
    tile_elements: int
    rounding: Rounding = "dithered"
    search: bool | None = None
    """With None, only a preset of few bits searches its scales."""
    reports_kept: bool = False
    """Sum up how much of the change from the reference is kept. That takes all of the reference's codes."""
