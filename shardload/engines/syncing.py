"""An engine's model as the destination of a sync. Its own loader says which box of each tensor goes where."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from typing import Any, Protocol

import torch

from shardload.boxes import as_region, region_shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.weight import Weight
from shardload.core.compile import Copy
from shardload.core.lazy import LazyTensor, lazy
from shardload.core.loader import Loader
from shardload.core.quantized import QuantizedTensor
from shardload.deferred.block import lazy_block
from shardload.deferred.delivered import Recording, Replay, Use
from shardload.deferred.queue import CopyQueue
from shardload.deferred.sources import Decoded, Repacked, TensorSource, copy_of, elements_of, locate
from shardload.deferred.views import StridedView, cut_of
from shardload.engines.forms import ShownTensor
from shardload.engines.loading import Pairs, read_kept_tensors, stamps_of
from shardload.engines.storages import address_of
from shardload.errors import LayoutError, listing
from shardload.formats.encoding import COLUMNS, ROWS, WHOLE, Field, densely_packed
from shardload.quantize.calibration import CALIBRATED_ROLES
from shardload.ranks.communicator import Communicator
from shardload.storage.header import StoredTensor
from shardload.sync.destinations import HeldWeight, LoadedDestination
from shardload.sync.requester import Requester
from shardload.sync.scale_feeders import Feeder, feeders_in_checkpoint

_BLOCK_BYTES = 16  # a part's axis `b` counts blocks of this many bytes, and `x` the bytes in one


class Reload(Protocol):
    """An engine's way to take new weights. Between `start` and `finish`, its parameters are laid out as stored."""

    def start(self) -> None: ...
    def finish(self) -> None: ...
    def check_can_keep(self, names: Collection[str]) -> None: ...
    def freeze_repacked(self, kept: Collection[int], written: Collection[int]) -> set[int]: ...


class EngineModel(LoadedDestination):
    """It serves one sync after another. Making it loads the model from its checkpoint once more, to record its loader.

    A weight that a sync leaves out is loaded from the checkpoint, or kept if it has been replaced since.
    """

    is_repacked = True

    def __init__(
        self,
        model: Any,
        shown: Callable[[], tuple[Checkpoint, Sequence[ShownTensor]]],
        reload: Reload,
        load: Callable[[Pairs], object] | None = None,
    ) -> None:
        """`shown` gives the checkpoint and the tensors that the engine takes for it. `load` replaces `load_weights`."""
        self._load_weights = load or (lambda pairs: model.load_weights(pairs))  # an engine may wrap it later
        self._module, self._reload = model, reload
        self._checkpoint, self._tensors = shown()
        super().__init__(self._checkpoint.config, self._checkpoint.modelopt_config, self._checkpoint, None)
        self._parts: dict[object, tuple[Weight, Field]] = {}
        for weight in self._checkpoint.weights.values():
            for field in weight.encoding.fields:
                self._parts[_location_of(weight.parts[field.part])] = weight, field
        self._deliverable = {tensor.name for tensor in self._tensors if self._weights_of(tensor)}
        self._copies: dict[str, list[Copy]] = {}
        self._delivered: set[str] = set()
        self._synced: set[str] = set()
        """The tensors that no longer have the checkpoint's values."""
        self._unkeepable: set[str] = set()
        """Those of them whose values are neither in place in the engine, nor in their buffers."""
        self._recorded = self._record()
        self.can_replay = True
        """It is False once the loader has failed, since the loader may no longer do what was recorded."""

    @property
    def left_out(self) -> set[str]:
        """The tensors that the present sync could bring, and does not."""
        return self._deliverable - self._delivered

    @property
    def kept(self) -> set[str]:
        """Those of them that no longer have the checkpoint's values."""
        return self._synced - self._delivered

    def note_reload(self, is_from_checkpoint: bool) -> None:
        """The engine has replaced its weights itself, so the buffers have what it no longer holds."""
        self._synced = set() if is_from_checkpoint else set(self._deliverable)
        self._unkeepable = {use.name for use in self._recorded if use.values is not None} & self._synced

    def file_stamps(self) -> list[str]:
        return stamps_of(self._checkpoint)

    def held_weights(self) -> Iterator[HeldWeight]:
        for name, weight in self._checkpoint.weights.items():
            if not self._model_config.reason_to_skip(name, weight.role) or self._source_names.find(name) is not None:
                yield HeldWeight(name, weight.shape)

    def has_own_head(self) -> bool:
        """An engine ties a stored head that equals the embedding. A tied parameter goes by the embedding's name."""
        return super().has_own_head() and self._names_a_head(name for name, _ in self._module.named_parameters())

    def add_requests(self, requests: Requester) -> None:
        self._delivered = {tensor.name for tensor in self._tensors if self._is_delivered(tensor, requests)}
        self._uses = self._keeping(self._recorded, self.kept)
        delivered = [copies for name, copies in self._copies.items() if name in self._delivered]
        self.request_copies(requests, chain.from_iterable(delivered))

    def feeders(self) -> list[Feeder]:
        """A form other than the stored one leaves some static scales out."""
        stored = (_location_of(tensor) for tensor in self._tensors if isinstance(tensor, StoredTensor))
        shown = {self._parts[address][0].name for address in stored if address in self._parts}
        return feeders_in_checkpoint(self._checkpoint, self._source_names, None, shown)

    def open_for_writing(self) -> None:
        self._reload.start()
        self._synced |= self._delivered
        self._unkeepable -= self._delivered

    def load_delivered(self) -> None:
        """Let the engine's loader do the rest, after a run."""
        try:
            self._load(Replay(self._loader(), self._synced, self._uses))
        except Exception:
            self.can_replay = False
            raise
        self._reload.finish()

    def _record(self) -> list[Use]:
        """Record all that any sync could bring, so that connecting need not write."""
        self._reload.freeze_repacked((), ())
        self._reload.start()
        own = [*self._module.parameters(), *self._module.buffers()]
        recording = Recording(self._loader(), self._deliverable, own, self._deliver)
        self._load(recording)
        self._reload.finish()
        return recording.uses

    def _keeping(self, recorded: list[Use], kept: set[str]) -> list[Use]:
        """Return the uses for a replay, in which the `kept` tensors get the values that they have now."""

        def kept_in_place(use: Use) -> torch.Tensor | None:
            """Return the engine's own memory, if that alone has a kept tensor's values."""
            return use.dst if use.name in kept and use.values is None else None

        if lost := kept & self._unkeepable:
            raise LayoutError(
                f"The engine has since been given other weights, and it computes on {listing(sorted(lost), 3)} as it "
                "loads, so that cannot be kept. Send it too."
            )
        if kept:
            self._reload.check_can_keep(kept)
        in_place = {address_of(dst) for dst in map(kept_in_place, recorded) if dst is not None}
        written = _storages_for(self._delivered, recorded) if kept else set()
        frozen = self._reload.freeze_repacked(in_place, written)
        uses = []
        for use in recorded:
            dst = kept_in_place(use)
            if dst is not None and address_of(dst) not in frozen:
                uses.append(use._replace(values=dst.to("cpu", copy=True)))  # a reload or a sleep may clear it
            elif use.name in kept or use.name in self._delivered:
                uses.append(use)
        return uses

    def _loader(self) -> Loader:
        return Loader(Communicator(), self._checkpoint.files)

    def _load(self, queue: CopyQueue) -> None:
        with torch.no_grad(), lazy_block(queue, self._tensors) as pairs:
            self._load_weights(pairs)
        read_kept_tensors(self._module)

    def _weights_of(self, source: ShownTensor) -> Sequence[Any]:
        """Return the weights whose values a tensor depends on."""
        if isinstance(source, Decoded):
            return source.values.sources if isinstance(source.values, LazyTensor) else [source.values]
        if isinstance(source, Repacked):
            return [source.weight] if source.weight.encoding.field(source.field.role) else []
        if isinstance(source, StoredTensor) and source.nbytes and _location_of(source) in self._parts:
            weight, field = self._parts[_location_of(source)]
            return [] if field.role in CALIBRATED_ROLES else [weight]
        return []

    def _is_delivered(self, source: ShownTensor, requests: Requester) -> bool:
        """Return whether this sync brings the values of one of the engine's tensors."""
        selected: set[bool] = set()
        for weight in self._weights_of(source):
            values = self.source_values(weight.name)
            if values is None:
                selected.add(False)
            else:
                selected.update(source_weight.name in requests.selected for source_weight in values.sources)
        if len(selected) > 1:
            raise LayoutError(f"The engine loads {source.name} as one, so the sync must bring all of it or none.")
        return selected == {True}

    def _deliver(self, source: TensorSource, view: StridedView, dst: torch.Tensor) -> bool:
        copies = self._copies.setdefault(source.name, [])
        if isinstance(source, StoredTensor):
            copy = _from_part(*self._parts[_location_of(source)], view, dst)
            if copy is not None:
                copies.append(copy)
            return copy is not None
        found = locate(source, view)
        if found is None or dst.dtype != view.dtype:
            return False
        _, box, weight = found
        copies += copy_of(source, box, [weight], [dst])
        return True


def _storages_for(names: Collection[str], uses: list[Use]) -> set[int]:
    """Return the storages that these tensors may reach. One that the loader computes on may reach its siblings'."""
    by_module: dict[str, set[int]] = defaultdict(set)
    for use in uses:
        module = use.name.rpartition(".")[0]
        if use.dst is not None:
            by_module[module].add(address_of(use.dst))
            by_module[_siblings_of(module)].add(address_of(use.dst))
    modules = {use.name.rpartition(".")[0] for use in uses if use.name in names}
    storages: set[int] = set()
    for module in modules:
        storages |= by_module[module] or by_module[_siblings_of(module)]
    return storages


def _siblings_of(module: str) -> str:
    return module.rpartition(".")[0] + ".*"


def _from_part(weight: Weight, field: Field, view: StridedView, dst: torch.Tensor) -> Copy | None:
    """Return the copy that puts a view of a stored part into `dst`, or None unless that is a box of the weight."""
    stored, encoding = weight.parts[field.part], weight.encoding
    if view.dtype.itemsize != stored.dtype.itemsize or (cut := cut_of(view, stored.shape)) is None:
        return None
    casts = not encoding.quantized and view.dtype == stored.dtype and stored.dtype.is_floating_point
    if dst.dtype != view.dtype and not (casts and dst.dtype.is_floating_point and dst.dtype.itemsize > 1):
        return None
    dst = cut.arranged(dst.view(stored.dtype) if dst.dtype == view.dtype else dst)
    if not encoding.quantized:
        return Copy(dst, lazy(weight, as_region(cut.box)))
    is_whole = cut.box == tuple(map(range, stored.shape))
    along = dict(zip(field.axes.replace("b", "bx"), cut.box, strict=True))
    has_steps = any(indices.step > 1 for indices in cut.box)
    splits_blocks = "x" in along and len(along["x"]) < _BLOCK_BYTES
    if has_steps or splits_blocks or (encoding.shuffled and not is_whole):
        return None
    if "b" in along:
        along["c"] = range(along["b"].start * _BLOCK_BYTES, along["b"].stop * _BLOCK_BYTES)
    sizes, box = encoding.oriented(weight.shape), [along.get("e", range(1))]
    for axis, letter in ((ROWS, "r"), (COLUMNS, "c")):
        # A scale for a whole axis needs no more than one element of it.
        spans_axis = field.cell[axis] == WHOLE or letter not in along
        box.append(range(1) if spans_axis else elements_of(field, axis, along[letter], sizes[axis - 2]))
        if axis == field.packed_axis and not _is_whole_words(field, axis, along[letter], sizes[axis - 2]):
            return None
    region = encoding.oriented(as_region(tuple(box[-len(sizes) :])))
    shape = region_shape(region)
    return Copy(QuantizedTensor(weight.name, shape, densely_packed(encoding), {field.part: dst}), lazy(weight, region))


def _is_whole_words(field: Field, axis: int, words: range, size: int) -> bool:
    period = field.words(field.period(axis))
    return words.start % period == 0 and (words.stop % period == 0 or words.stop == field.extent(axis, size))


def _location_of(stored: StoredTensor) -> object:
    """Return a key for a stored tensor that does not depend on its name."""
    return stored.file, stored.offset, stored.nbytes
