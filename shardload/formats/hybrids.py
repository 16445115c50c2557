"""Block FP8 beside GPTQ's or AWQ's integers. Such a release is put together from two, and has the integers' config."""

import msgspec

from shardload.boxes import ceil_div
from shardload.formats.encoding import FP8_CODES, Encoding, Grids, Parts, grid_label, scale_field
from shardload.formats.method import ConfigSection, Positive, read_settings

HYBRID = "hybrid/"
"""How the label of such a weight begins."""
BLOCK_SETTING = "weight_block_size"
_SCALE = "weight_scale_inv"
_USUAL_BLOCK = (128, 128)
_OTHER_SIDES = (16, 32, 64, 256)


class _BlockSettings(msgspec.Struct):
    weight_block_size: tuple[Positive, Positive] | None = None


def hybrid_fp8(settings: ConfigSection, parts: Parts) -> Encoding | None:
    """Return the encoding of a weight that is stored as block FP8, or None for any other."""
    if "qweight" in parts or _SCALE not in parts:
        return None
    stated = read_settings(settings, _BlockSettings).weight_block_size
    block = stated or _block_that_fits(parts)
    scale = scale_field(parts, _SCALE, block)
    is_inferred = not stated and block != _USUAL_BLOCK
    return Encoding(f"{HYBRID}fp8-{grid_label(scale.cell)}", (FP8_CODES, scale), fixed_grid=is_inferred)


def regrid_hybrid(settings: ConfigSection, grids: Grids) -> None:
    block = read_settings(settings, _BlockSettings).weight_block_size or _USUAL_BLOCK
    if block in grids:
        settings[BLOCK_SETTING] = list(grids[block])


def _block_that_fits(parts: Parts) -> tuple[int, int]:
    """Return the usual block, unless the scales' shape shows another square one."""
    shape = parts["weight"].shape if "weight" in parts else ()
    for side in (_USUAL_BLOCK[0], *_OTHER_SIDES):
        if tuple(ceil_div(size, side) for size in shape) == parts[_SCALE].shape:
            return side, side
    return _USUAL_BLOCK
