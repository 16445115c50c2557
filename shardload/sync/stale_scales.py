"""Refusing weights that have outgrown a reference's static scales for activations or the KV cache.

No data is needed: each output channel of a weight that feeds such a scale is compared with the reference's. Each rank
does so for what it holds, and sizes travel only for a weight in which one finds a channel that may have grown.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardload.allow import is_allowed, with_way_out
from shardload.boxes import Box, Shape, as_slices, shape_of
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.checkpoint.weight import Weight
from shardload.core.tiles import bounded_tiles
from shardload.errors import CheckpointError, ShardloadError
from shardload.quantize.box_math import with_source_axes
from shardload.quantize.output_weight import single_pieces
from shardload.quantize.source_layout import SourceLayout
from shardload.quantize.source_reader import SourceReader
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.ranks.topology import CPU
from shardload.storage.writer import bytes_of
from shardload.sync.scale_feeders import TILE_ELEMENTS, Feeder, mean_squares

_REFUSAL = "stale_scales"
_MOST_GROWTH = 1.5
# A channel near zero may grow many times in any training, so it counts as this share of a typical one. A norm that has
# hardly changed otherwise gets a smaller share: this many times its typical change, down to the least.
_FLOOR, _LEAST_FLOOR, _CHANGES = 0.5, 0.1, 12
_BIAS_FLOOR = 1.0  # a bias adds to activations of about this size
_SUSPECTS_AT_ONCE = 32


class _Channels(NamedTuple):
    """How the channels of a source weight are measured."""

    scale: str
    input_axis: int | None
    offset: float
    is_norm: bool


class _ChannelSizes(NamedTuple):
    """What ranks tell each other of a box of a source weight."""

    name: str
    channels: _Channels
    box: Box
    data: bytes
    """The reference's size for each channel, in bfloat16. For a verdict, the mean squares and those, in float32."""


class _Watched(NamedTuple):
    """A box of a source weight that this rank checks."""

    weight: Weight
    channels: _Channels
    box: Box
    old_sizes: torch.Tensor


class StaleScales:
    """Every rank must create it, with the feeders that it can read, and call `refusal` as often as the others.

    The reference is read here, once. One rank that allows stale scales does so for all.
    """

    def __init__(
        self, comm: Communicator, source: Checkpoint, feeders: Sequence[Feeder], selected: Collection[str]
    ) -> None:
        self._comm, self._source = comm, source
        self._watched: defaultdict[str, list[_Watched]] = defaultdict(list)
        feeders = [feeder for feeder in feeders if all(weight.name in selected for weight in feeder.values.sources)]
        have_feeders, allow = zip(*comm.gather((bool(feeders), is_allowed(_REFUSAL)), tuple[bool, bool]), strict=True)
        self._is_needed = any(have_feeders) and not any(allow)
        if self._is_needed:
            self._reader = SourceReader(source)
            own = [sizes for feeder in self._own_share(feeders) for sizes in _measured(feeder)]
            self._watch(gather_once(comm, own, list[_ChannelSizes]))

    def refusal(self) -> ShardloadError | None:
        """Return the same error on all ranks if the source has outgrown a scale. Its adapters must be gathered."""
        if not self._is_needed:
            return None
        own: dict[str, float] = {}
        for watched, squares in self._current_squares(self._watched):
            growth, name = float(_growth(squares.sqrt(), watched.old_sizes).max()), watched.weight.name
            if growth > own.get(name, _MOST_GROWTH):
                own[name] = growth
        suspects: dict[str, float] = {}
        for of_rank in self._comm.gather(own, dict[str, float]):
            suspects |= of_rank
        worst_first = sorted(suspects, key=lambda name: -suspects[name])
        for start in range(0, len(worst_first), _SUSPECTS_AT_ONCE):
            if error := self._judge(worst_first[start : start + _SUSPECTS_AT_ONCE]):
                return with_way_out(_REFUSAL, error)
        self._is_needed = isinstance(self._source, LiveCheckpoint)  # files stay as they are
        return None

    def _own_share(self, feeders: Sequence[Feeder]) -> Iterator[Feeder]:
        """Divide the reading among the ranks that have the same feeders."""
        keys_by_rank = gather_once(self._comm, [feeder.key for feeder in feeders], list[str])
        ranks_of: defaultdict[str, list[int]] = defaultdict(list)
        for rank, keys in enumerate(keys_by_rank):
            for key in keys:
                ranks_of[key].append(rank)
        turns = {key: turn for turn, key in enumerate(ranks_of)}
        for feeder in feeders:
            ranks = ranks_of[feeder.key]
            if ranks[turns[feeder.key] % len(ranks)] == self._comm.rank:
                yield feeder

    def _watch(self, sizes_by_rank: list[list[_ChannelSizes]]) -> None:
        """Keep the reference's sizes for the boxes that this rank checks. Replicas share the work."""
        layout = SourceLayout(self._comm, self._source.weights.values(), self._reader)
        by_weight: defaultdict[str, list[_ChannelSizes]] = defaultdict(list)
        for of_rank in sizes_by_rank:
            for sizes in of_rank:
                by_weight[sizes.name].append(sizes)
        for turn, (name, pieces) in enumerate(by_weight.items()):
            weight, channels = self._source.weights[name], pieces[0].channels
            shards = layout.shard_map(layout.weight_ids[name])
            held = zip(shards.index.boxes, shards.holders, strict=True)
            boxes = [box for box, ranks in held if ranks[turn % len(ranks)] == self._comm.rank]
            if not boxes:
                continue
            old_sizes = _filled(weight.shape, channels, torch.inf).bfloat16()
            for _, _, box, data in pieces:
                place = old_sizes[_slices(box, channels)]
                place.copy_(place.minimum(_from_bytes(data, torch.bfloat16, place.shape)))
            for box in boxes:
                self._watched[name].append(_Watched(weight, channels, box, old_sizes[_slices(box, channels)].clone()))

    def _current_squares(self, names: Iterable[str]) -> Iterator[tuple[_Watched, torch.Tensor]]:
        """Return this rank's boxes of some weights, each with its mean squares on the host."""
        boxes = [watched for name in names for watched in self._watched.get(name, ())]
        return zip(boxes, _on_host([self._squares(watched) for watched in boxes]), strict=True)

    @torch.no_grad()
    def _squares(self, watched: _Watched) -> torch.Tensor:
        """Return the mean squares of a box's current values, on their device."""
        weight, channels, box, _ = watched
        axis, offset = channels.input_axis, channels.offset
        view = self._reader.view(weight, box)
        if view is not None and view.dtype.itemsize > 1:
            return mean_squares(view, axis, offset)
        held = self._reader.tensors.get(weight.name)
        device = self._reader.device if held is None else held[0].device
        squares = _filled(shape_of(box), channels, 0, device)
        for local in bounded_tiles(shape_of(box), TILE_ELEMENTS):
            tile = torch.empty(shape_of(local), dtype=torch.float32, device=device)
            tile_box = tuple(indices[own.start : own.stop] for indices, own in zip(box, local, strict=True))
            self._reader.read_action(tile, weight, tile_box)()
            share = _share(local, shape_of(box), channels)
            squares[_slices(local, channels)] += mean_squares(tile, axis, offset) * share
        return squares

    def _judge(self, names: list[str]) -> CheckpointError | None:
        """Put the whole weights' sizes together, so that the verdict depends on no layout."""
        own = []
        for watched, squares in self._current_squares(names):
            both = torch.stack([squares, watched.old_sizes.float()])
            own.append(_ChannelSizes(watched.weight.name, watched.channels, watched.box, bytes(bytes_of(both))))
        gathered = [sizes for of_rank in gather_once(self._comm, own, list[_ChannelSizes]) for sizes in of_rank]
        for name in names:
            pieces = [sizes for sizes in gathered if sizes.name == name]
            shape, channels = self._source.weights[name].shape, pieces[0].channels
            squares, old_sizes = _filled(shape, channels, 0), _filled(shape, channels, 0)
            for _, _, box, data in pieces:
                place = _slices(box, channels)
                own_squares, old_sizes[place] = _from_bytes(data, torch.float32, (2, *squares[place].shape))
                squares[place] += own_squares * _share(box, shape, channels)
            sizes = squares.sqrt()
            if channels.is_norm:
                change = (sizes - old_sizes).abs().median()
                old_sizes = old_sizes.clamp(min=min(_CHANGES * float(change), _FLOOR * _typical(old_sizes)))
            growth = _growth(sizes, old_sizes).flatten()
            if growth.max() > _MOST_GROWTH:
                return _stale(name, channels.scale, growth)
        return None


def _measured(feeder: Feeder) -> Iterator[_ChannelSizes]:
    """Yield the reference's sizes, under the names and on the axes of the source."""
    sizes = feeder.old_squares().sqrt()
    is_norm = feeder.input_axis is None and not feeder.is_bias
    share_of_typical = _LEAST_FLOOR if is_norm else _FLOOR
    floor = _BIAS_FLOOR if feeder.is_bias else _typical(sizes) * share_of_typical
    if not floor > 0:
        return
    sizes = sizes.clamp(min=floor).bfloat16()
    for piece in single_pieces(feeder.values):
        axis = None if feeder.input_axis is None else piece.axes[feeder.input_axis]
        channels = _Channels(feeder.scale, axis, feeder.offset, is_norm)
        place = sizes[as_slices(piece.place[: feeder.input_axis])]
        in_source = with_source_axes(place, _without_inputs(piece.box, channels), piece.axes)
        yield _ChannelSizes(piece.sources[0].name, channels, piece.box, bytes(bytes_of(in_source.contiguous())))


def _on_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors on the CPU, with one wait for each device."""
    fetched = list(tensors)
    for device in {tensor.device for tensor in tensors} - {CPU}:
        positions = [position for position, tensor in enumerate(tensors) if tensor.device == device]
        joined = torch.cat([tensors[position].flatten() for position in positions]).cpu()
        for position, flat in zip(positions, joined.split([tensors[own].numel() for own in positions]), strict=True):
            fetched[position] = flat.view(tensors[position].shape)
    return fetched


def _typical(sizes: torch.Tensor) -> float:
    """The median alone is too small for a first layer's norm, most of which is near zero."""
    return max(float(sizes.median()), float(sizes.mean()) / 2)


def _growth(sizes: torch.Tensor, old_sizes: torch.Tensor) -> torch.Tensor:
    """A NaN or an infinity is refused elsewhere, under its own name."""
    return (sizes / old_sizes).nan_to_num(0, 0)


def _without_inputs(box: Box, channels: _Channels) -> Box:
    return tuple(range(1) if axis == channels.input_axis else indices for axis, indices in enumerate(box))


def _slices(box: Box, channels: _Channels) -> tuple[slice, ...]:
    return as_slices(_without_inputs(box, channels))


def _filled(shape: Shape, channels: _Channels, value: float, device: torch.device = CPU) -> torch.Tensor:
    """Return a tensor with an element for each channel."""
    own_shape = shape_of(_without_inputs(tuple(map(range, shape)), channels))
    return torch.full(own_shape, value, dtype=torch.float32, device=device)


def _share(box: Box, shape: Shape, channels: _Channels) -> float:
    """Return the share of each channel's weights that a box has."""
    return 1 if channels.input_axis is None else len(box[channels.input_axis]) / shape[channels.input_axis]


def _from_bytes(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).view(*shape)


def _stale(name: str, scale: str, growth: torch.Tensor) -> CheckpointError:
    return CheckpointError(
        f"{name} has outgrown the static scale {scale} that it feeds: {int((growth > _MOST_GROWTH).sum())} of its "
        f"{len(growth)} channels are over {_MOST_GROWTH} times their size at calibration, and up to "
        f"{float(growth.max()):.3g} times. Activations would be clipped. Use a format whose activation scales are "
        "dynamic, such as fp8_dynamic, or calibrate the new weights."
    )
