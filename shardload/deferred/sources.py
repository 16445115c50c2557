"""What an engine takes for a checkpoint's tensors, and the copy that reads a view of each."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from shardload.boxes import as_region, region_shape
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, lazy
from shardload.core.quantized import QuantizedTensor, unchanged
from shardload.deferred.views import StridedView, ViewedBox, cut_of, stored_box
from shardload.formats.encoding import Encoding, Field
from shardload.storage.header import StoredTensor, TensorInfo


class Known(TensorInfo, frozen=True):
    """A tensor that is in memory already."""

    values: torch.Tensor


class Decoded(TensorInfo, frozen=True, gc=False):
    """The values of a weight, or of several that are arranged as one."""

    values: QuantizedTensor | LazyTensor


class Repacked(TensorInfo, frozen=True, gc=False):
    """One part of a matrix in another encoding, which holds the same values. The part's axes are (out, in)."""

    weight: QuantizedTensor
    encoding: Encoding
    field: Field


TensorSource = StoredTensor | Decoded | Repacked
Located = tuple[Hashable, ViewedBox, Any]


def locate(source: TensorSource, view: StridedView) -> Located | None:
    """Return a key that is equal for views which are copied alike, the view's box, and what it is a box of.

    Return None if the view is no box that can be copied.
    """
    if isinstance(source, StoredTensor):
        if (box := stored_box(view, source.dtype, source.shape)) is None:
            return None
        reached = StoredTensor(source.name, view.dtype, box.shape, source.file, source.offset + box.start, box.nbytes)
        return (view.dtype, box.shape), box.cut, unchanged(reached)
    if view.dtype != source.dtype or (cut := cut_of(view, source.shape)) is None:
        return None
    if isinstance(source, Decoded):
        values = source.values
        kind = values if isinstance(values, LazyTensor) else (values.encoding, values.shape)
        return kind, cut, values
    if any(indices.step > 1 for indices in cut.box) or _splits_words(source, cut):
        return None
    return (source.weight.encoding, source.weight.shape, source.encoding, source.field), cut, source.weight


def copy_of(
    source: TensorSource, cut: ViewedBox, weights: Sequence[Any], tensors: Sequence[torch.Tensor]
) -> list[Copy]:
    """Return the copies of one cut from like weights, which `locate` gave, into like tensors."""
    region = as_region(cut.box)
    if isinstance(weights[0], LazyTensor):
        return [Copy(cut.arranged(tensor), weights[0].region(region)) for tensor in tensors]
    dst: Any = cut.arranged(tensors[0])
    if isinstance(source, Repacked):
        encoding, field, weight = source.encoding, source.field, source.weight
        stored_axes = enumerate(zip(encoding.oriented(cut.box), encoding.oriented(weight.shape), strict=True))
        elements = tuple(elements_of(field, axis, stored, size) for axis, (stored, size) in stored_axes)
        region = as_region(encoding.oriented(elements))
        shape = region_shape(region)
        dst = QuantizedTensor(weight.name, shape, encoding, {field.part: dst.T if encoding.transposed else dst})
    return [Copy(dst, lazy(weights[0], region), weights[1:], tensors[1:])]


def _splits_words(source: Repacked, cut: ViewedBox) -> bool:
    """Return whether a box of a repacked part begins or ends inside a value, as one of 3-bit codes may."""
    if (axis := source.field.packed_axis) is None:
        return False
    words = source.encoding.oriented(cut.box)[axis]
    last = source.encoding.oriented(source.shape)[axis]
    period = source.field.words(source.field.period(axis))
    return bool(words.start % period or (words.stop % period and words.stop < last))


def elements_of(field: Field, axis: int, stored: range, size: int) -> range:
    """Return the weight's elements along an axis that some stored elements of a field serve."""
    start, stop = stored.start, stored.stop
    if axis == field.packed_axis:
        start, stop = field.capacity(start), field.capacity(stop)
    cell = field.cell[axis]
    return range(min(size, start * cell), min(size, stop * cell))
