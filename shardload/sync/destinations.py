"""What a sync needs of a destination, and what all share that were loaded from a checkpoint of their own."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from shardload.boxes import Shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.tied_heads import first_weight, head_tie
from shardload.core.compile import Copy
from shardload.core.destinations import check_sources
from shardload.core.lazy import LazyTensor
from shardload.errors import CheckpointError, LayoutError
from shardload.families.config import ModelConfig
from shardload.families.names import Kind, is_activation_scale, role_of, roles_of
from shardload.models.accounting import Claims
from shardload.models.translation import translate
from shardload.quantize.output_weight import single_pieces
from shardload.sharding.match import Matcher, Translation
from shardload.sync.requester import Requester
from shardload.sync.same_model import check_same_model
from shardload.sync.scale_feeders import Feeder


class SyncDestination:
    """What a sync needs of a destination. This base class has no tensors, and serves a rank that only sends.

    Building a sync calls `match` and then `add_requests`. Each run calls `tensors` and then `open_for_writing`.
    """

    module: nn.Module | None = None
    """The module whose own tensors it has. Detached ones could stay behind when their module moves."""
    is_repacked = False
    """Between updates, a kernel may keep its memory in another form, so that its bytes say nothing."""

    def match(self, source: Checkpoint) -> Claims:
        """Return which of the source's weights it takes. Nothing in the destination changes."""
        return Claims()

    def add_requests(self, requests: Requester) -> None:
        """Request the boxes that it holds. Tensors on the meta device get their memory."""

    def feeders(self) -> list[Feeder]:
        """Return the source's weights that feed the static scales of its checkpoint."""
        return []

    def tensors(self) -> Mapping[str, Any]:
        """Return its tensors as they are now."""
        return {}

    def open_for_writing(self) -> None:
        """Get ready for a run's first write. Every check has passed."""


class HeldWeight(NamedTuple):
    """A weight of which a destination holds some part."""

    name: str
    shape: Shape | None
    """The whole weight's, if it is known."""
    stacking: str | None = None
    """How it stacks experts, if that is not as its checkpoint stores them."""


class LoadedDestination(SyncDestination):
    """A destination that was loaded from a checkpoint of its own, `origin`, whose names and formats it keeps.

    `origin` is None if only a snapshot is left of it.
    """

    def __init__(self, config: dict[str, Any], modelopt_config: dict[str, Any], origin: Checkpoint | None, rules: Any):
        self.config = config
        self._modelopt_config = modelopt_config
        self._model_config = ModelConfig(config)
        self.rules = rules
        self._origin = origin
        self.origin_weights = {} if origin is None else origin.weights
        self._origin_names = None if origin is None else Matcher(origin, rules)
        self._source_values: dict[str, LazyTensor] = {}

    def held_weights(self) -> Iterable[HeldWeight]:
        return ()

    def match(self, source: Checkpoint) -> Claims:
        check_same_model(source.config, self.config)
        self._source = source
        return self.match_by(translate(source, self._origin, self.rules))

    def match_by(self, translation: Translation) -> Claims:
        """Do the work of `match`, or do it again with a translation that another rank has made."""
        source = self._source
        self._source_names = Matcher(source, self.rules, translation)
        self._source_values = {}
        claims = Claims(duplicates=dict(translation.copies), advice=translation.advice)
        for held in self.held_weights():
            values = self._find_in_source(held)
            if values is not None:
                self._source_values[held.name] = values
                claims.read.update([weight.name for weight in values.sources])
            elif not is_activation_scale(held.name) and not held.name.endswith(self._model_config.family.computed):
                claims.missing.append(held.name)
        # A weight has a place if any rank of the destination's layout holds it, even one that is not in the group.
        origin = self._origin_names
        claims.placed = set(source.weights) if origin is None else self._source_names.counterparts_in(origin)
        if self._model_config.ties_head and not self.has_own_head():
            claims.duplicates |= head_tie(source)
        return claims

    def has_own_head(self) -> bool:
        """Return whether the head has memory of its own, on any rank of the layout."""
        if self._origin is not None:
            return first_weight(self._origin, Kind.HEAD) is not None
        return self._names_a_head(self._source_values)

    def _names_a_head(self, names: Iterable[str]) -> bool:
        return any(role.kind is Kind.HEAD for role in roles_of(names, self._model_config.family))

    def source_values(self, name: str) -> LazyTensor | None:
        """Return the source's values for one of the destination's weights, if there are any."""
        return self._source_values.get(name)

    def request_copies(self, requests: Requester, copies: Iterable[Copy]) -> None:
        """Request what `copies` took from the weights of `origin`, but with the source's values."""
        requests.quantize_as(self.config, self._modelopt_config)
        for shared in copies:
            for copy in shared.one_by_one():
                self._request_copy(requests, copy.dst, copy.src)
        check_sources(self._source.files.values(), requests.dense_copies)

    def _request_copy(self, requests: Requester, dst: Any, src: LazyTensor) -> None:
        writes_codes = False
        for piece in single_pieces(src):
            if not all(piece.box):
                continue
            weight = piece.sources[0]
            values = self._source_values.get(weight.name)
            if values is None:
                continue
            if weight.encoding.quantized and not all(part.sources for part in values.pieces):
                raise LayoutError(
                    f"{weight.name} is quantized with rows of padding, which the source lacks, so a sync cannot write "
                    "it. Start the server from an export that leaves it unquantized."
                )
            if weight.encoding.quantized:
                writes_codes = requests.add_quantized(dst, piece, values)
            else:
                requests.add_dense_piece(dst, piece, values, weight.encoding.codes.dtype)
        if writes_codes:
            for piece in src.pieces:
                if not piece.sources:
                    requests.add_padding(dst, piece)

    def _find_in_source(self, held: HeldWeight) -> LazyTensor | None:
        values = self._source_names.find(held.name, held.stacking or self._stored_stacking(held))
        if values is not None and held.shape is not None and values.shape != held.shape:
            raise CheckpointError(
                f"{held.name} is {held.shape} in the destination's checkpoint, but the source makes it {values.shape}, "
                f"from {values.sources[0].name}. Start the server from the model that is trained."
            )
        return values

    def _stored_stacking(self, held: HeldWeight) -> str | None:
        """Return how `origin` stacks a weight's experts, or None if the source's weight needs no restacking."""
        role = role_of(held.name, self._model_config.family)
        if not self._source_names.needs_stacking(held.name, held.shape, role):
            return None
        if self._origin_names is not None:
            return self._origin_names.stacking(role)
        stacking = self._model_config.family.stacking
        if stacking is None:
            raise LayoutError(
                f"A snapshot does not say how {held.name} stacks its experts. Load the checkpoint itself."
            )
        return stacking
