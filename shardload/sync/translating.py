"""Matching a destination's names with the source's. A trainer translates for a server whose transformers cannot."""

from typing import Any

from shardload.boxes import Box, Shape
from shardload.checkpoint.checkpoint import Checkpoint
from shardload.checkpoint.tensors import LiveCheckpoint
from shardload.core.lazy import LazyTensor, Piece
from shardload.models.accounting import Claims
from shardload.models.translation import translate, without_values
from shardload.ranks.communicator import Communicator
from shardload.ranks.gather_once import gather_once
from shardload.sharding.match import Translation
from shardload.sync.destinations import LoadedDestination, SyncDestination

_Question = tuple[dict[str, Any], dict[str, Shape], dict[str, str]]
"""A destination's config, the shapes of its checkpoint's weights, and its rules."""
_SentPiece = tuple[list[str], Box, Box, tuple[int | None, ...]]
_Answer = tuple[dict[str, tuple[Shape, list[_SentPiece]]], dict[str, str], dict[str, str], str]
"""A `Translation`, with the names of weights in their place."""


def matched(comm: Communicator, destination: SyncDestination, source: Checkpoint) -> Claims:
    """Return which of the source's weights this rank's destination takes. Every rank must call this."""
    claims = destination.match(source)
    question = None
    if isinstance(destination, LoadedDestination) and claims.advice:
        shapes = {name: weight.shape for name, weight in destination.origin_weights.items()}
        question = destination.config, shapes, dict(destination.rules or {})
    questions = gather_once(comm, question, _Question | None)
    distinct = {id(asked): asked for asked in questions if asked is not None}
    if not distinct:
        return claims
    trains = comm.gather(isinstance(source, LiveCheckpoint) and bool(source.current()), bool)
    translator = trains.index(True) if any(trains) else 0
    for asked in distinct.values():
        answer = _answer(source, *asked) if comm.rank == translator else None
        answer = gather_once(comm, answer, _Answer | None)[translator]
        if isinstance(destination, LoadedDestination) and answer is not None and asked is questions[comm.rank]:
            claims = destination.match_by(_translation(source, answer))
    return claims


def _answer(source: Checkpoint, config: dict[str, Any], shapes: dict[str, Shape], rules: dict[str, str]) -> _Answer:
    like = without_values("the destination's checkpoint", config, shapes) if shapes else None
    translation = translate(source, like, rules)
    values = {}
    for name, tensor in translation.values.items():
        values[name] = tensor.shape, list(map(_sent, tensor.pieces))
    return values, translation.blocks, translation.copies, translation.advice


def _sent(piece: Piece) -> _SentPiece:
    return [weight.name for weight in piece.sources], piece.box, piece.place, piece.axes


def _translation(source: Checkpoint, answer: _Answer) -> Translation:
    sent, blocks, copies, advice = answer
    values, weights = {}, source.weights
    for name, (shape, sent_pieces) in sent.items():
        pieces = [
            Piece(tuple(weights[own] for own in names), box, place, axes) for names, box, place, axes in sent_pieces
        ]
        values[name] = LazyTensor(shape, pieces)
    return Translation(values, blocks, copies, advice)
