"""From a folder to its weights: configs, headers and shapes, and nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from shardload.boxes import Shape
from shardload.catalog.authority import is_complete_copy, publish_shapes
from shardload.catalog.catalog import Contents
from shardload.catalog.packing import choose_packings
from shardload.catalog.problems import Problems
from shardload.catalog.shapes import Extent, Extents, Siblings, check_shape, derive_shape, fitting_packings
from shardload.catalog.survey import Survey
from shardload.catalog.weights import Weight
from shardload.collector import collector_paused
from shardload.errors import CheckpointError
from shardload.families.model import Model
from shardload.families.names import place_of
from shardload.formats.compressed_tensors import CompressedTensors
from shardload.formats.encoding import Producer, header_shape
from shardload.formats.parts import encoding_of, first_misfit, gather_parts
from shardload.formats.producers import producer_of
from shardload.ranks.peers import Peers
from shardload.storage.folder import Folder
from shardload.storage.header import StoredTensor, check_tensor_count, parse_header, read_headers


def read_contents(folder: Folder, survey: Survey) -> Contents:
    """Every rank of the survey gets the same."""
    peers, producer = survey.peers, producer_of(folder.config, folder.modelopt_config)
    files = survey.require(folder.names)
    headers = survey.publish(files, lambda own: read_headers(own, peers.check), lambda name: f"the header of {name}")
    check_tensor_count(folder.source, headers.values())
    with collector_paused():
        tensors = folder.tensors({name: parse_header(file, headers.pop(name)) for name, file in files.items()})
        weights = find_weights(tensors, folder.config, producer, survey.seers, peers)
    return Contents(folder.source, folder.directory, folder.config, folder.modelopt_config, files, weights)


def find_weights(
    tensors: Mapping[str, StoredTensor],
    config: dict[str, Any],
    producer: Producer,
    seers: Mapping[str, Sequence[int]],
    peers: Peers,
    problems: Problems | None = None,
) -> dict[str, Weight]:
    """Those with a problem are left out, if `problems` collects them."""
    problems, parts = problems or Problems(), gather_parts(tensors)
    found = (problems.attempt(_from_header, name, parts[name], producer) for name in sorted(parts))
    weights = {each.name: each for each in found if each}
    settled = _settle_shapes(weights, Model(config), seers, peers, problems)
    if isinstance(producer, CompressedTensors):
        candidates = [(each, fitting_packings(each.encoding, each.shape, _extents(each))) for each in settled]
        settled = problems.attempt(choose_packings, candidates, producer.writes_aligned_words, peers) or []
    by_name = {each.name: each for each in settled}
    return {
        name: by_name.get(name, each) for name, each in weights.items() if name in by_name or not each.encoding.padded
    }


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


def _settle_shapes(
    weights: dict[str, Weight], model: Model, seers: Mapping[str, Sequence[int]], peers: Peers, problems: Problems
) -> list[Weight]:
    """The weights whose headers leave the width open, with their true shapes."""

    def vouched(weight: Weight, shape: Shape, rank: int) -> Weight:
        check_shape(weight.name, weight.place, shape, weight.encoding, _extents(weight), model)
        return replace(weight, shape=shape, shape_source="stored", authority=None if peers.group is None else rank)

    def derived(weight: Weight) -> Weight:
        shape = derive_shape(weight.name, weight.place, weight.encoding, _extents(weight), model, siblings)
        return replace(weight, shape=shape, shape_source="derived")

    padded = [weight for weight in weights.values() if weight.encoding.padded]
    copies = {
        copy.name: (copy, weight)
        for weight in padded
        if (copy := weight.parts.get("weight_shape")) and is_complete_copy(copy.dtype, copy.shape, len(weight.shape))
    }
    published = publish_shapes([copy for copy, _ in copies.values()], seers, peers)
    settled = {
        copies[name][1].name: problems.attempt(vouched, copies[name][1], *each) for name, each in published.items()
    }
    if unsettled := [weight for weight in padded if weight.name not in settled]:
        known = ((settled.get(name), each) for name, each in weights.items())
        siblings = Siblings(
            (each.place, (*each.shape[:-1], None) if each.encoding.padded and not sure else (sure or each).shape)
            for sure, each in known
        )
        settled |= {weight.name: problems.attempt(derived, weight) for weight in unsettled}
    return list(filter(None, settled.values()))


def _extents(weight: Weight) -> Extents:
    return tuple([Extent(field.part, weight.parts[field.part].shape) for field in weight.encoding.fields])
