"""From a folder to its weights: configs, headers and shapes, and nothing else."""

from typing import Any

from msgspec.structs import replace

from shardload.catalog.authority import is_complete_copy, publish_headers, publish_shapes
from shardload.catalog.packing import choose_packings
from shardload.catalog.shapes import Extent, Extents, Siblings, check_shape, derive_shape, fitting_packings
from shardload.catalog.weights import Weight
from shardload.errors import CheckpointError
from shardload.families.model import Model
from shardload.families.names import place_of
from shardload.formats.compressed_tensors import CompressedTensors
from shardload.formats.encoding import Producer, header_shape
from shardload.formats.parts import encoding_of, first_misfit, gather_parts
from shardload.formats.producers import producer_of
from shardload.ranks.peers import Peers
from shardload.storage.folder import Folder
from shardload.storage.header import StoredTensor


def read_catalog(folder: Folder, peers: Peers) -> tuple[str, dict[str, Any], dict[str, Weight]]:
    """The folder's path, its config and its weights. Every rank of `peers` gets the same."""
    producer = producer_of(folder.config, folder.modelopt_config)
    facts = {
        "the config": [folder.config, folder.modelopt_config],
        "the index": folder.index,
        "the names or sizes of the files": {name: file.size for name, file in folder.files.items()},
    }
    peers.agree(facts, CheckpointError)
    tensors = folder.tensors(publish_headers(folder.files, peers))
    weights = {name: _from_header(name, parts, producer) for name, parts in sorted(gather_parts(tensors).items())}
    settled = _settle_shapes(weights, Model(folder.config), peers)
    if isinstance(producer, CompressedTensors):
        candidates = [(each, fitting_packings(each.encoding, each.shape, _extents(each))) for each in settled]
        weights.update((each.name, each) for each in choose_packings(candidates, producer.writes_aligned_words))
    return str(folder.path), folder.config, weights


def _from_header(name: str, parts: dict[str, StoredTensor], producer: Producer) -> Weight:
    encoding = encoding_of(name, parts, producer)
    shape = parts[encoding.codes.part].shape
    if encoding.quantized:
        shape = header_shape(encoding, shape)
        if not encoding.padded and (reason := first_misfit(encoding, shape, parts)):
            raise CheckpointError(
                f"{name} is {shape}, and {reason}. The checkpoint is damaged, or its config is another's."
            )
    return Weight(name, shape, encoding, parts, place_of(name))


def _settle_shapes(weights: dict[str, Weight], model: Model, peers: Peers) -> list[Weight]:
    """The weights whose headers leave the width open, with their true shapes."""
    padded = [weight for weight in weights.values() if weight.encoding.padded]
    copies = {
        weight.name: copy
        for weight in padded
        if (copy := weight.parts.get("weight_shape")) and is_complete_copy(copy.dtype, copy.shape, len(weight.shape))
    }
    published = publish_shapes(copies.values(), peers)
    settled = {}
    for name, copy in copies.items():
        weight, (shape, rank) = weights[name], published[copy.name]
        check_shape(name, weight.place, shape, weight.encoding, _extents(weight), model)
        authority = None if peers.group is None else rank
        settled[name] = replace(weight, shape=shape, shape_source="stored", authority=authority)
    if unsettled := [weight for weight in padded if weight.name not in settled]:
        siblings = Siblings(
            (
                each.place,
                (*each.shape[:-1], None) if each.encoding.padded and name not in settled else each.shape,
            )
            for name, each in (weights | settled).items()
        )
        for weight in unsettled:
            shape = derive_shape(weight.name, weight.place, weight.encoding, _extents(weight), model, siblings)
            settled[weight.name] = replace(weight, shape=shape, shape_source="derived")
    return list(settled.values())


def _extents(weight: Weight) -> Extents:
    return tuple([Extent(field.part, weight.parts[field.part].shape) for field in weight.encoding.fields])
