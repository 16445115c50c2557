"""Reading a store's newest version, for a publisher that has not published it itself."""

import json
from collections.abc import Mapping

from shardload.errors import LayoutError, listing
from shardload.exporting.plan import ExportPlan
from shardload.quantize.output import written_tensors
from shardload.storage.header import LENGTH_BYTES, StoredTensor
from shardload.storage.header_parser import parse_header
from shardload.stores.version_files import VersionDirectory


def stored_tensors(directory: VersionDirectory, plan: ExportPlan) -> dict[str, StoredTensor]:
    """Return the version's tensors, if they are those that the plan makes."""
    stored: dict[str, StoredTensor] = {}
    for name in directory.entries():
        if name.endswith(".safetensors"):
            file = directory.file(name)
            stored.update(parse_header(file, file.head[LENGTH_BYTES:]))
    planned = {tensor.name: (tensor.dtype, tensor.shape) for tensor in written_tensors(plan.outputs)}
    held = {name: (tensor.dtype, tensor.shape) for name, tensor in stored.items()}
    if differing := sorted({name for name, _ in planned.items() ^ held.items()}):
        raise LayoutError(
            f"{directory.location} has another model or format: it differs in {listing(differing, 3)}. Pass the `like` "
            "that it was published with, or choose another store."
        )
    return stored


def has_documents(directory: VersionDirectory, documents: Mapping[str, object]) -> bool:
    """Return whether the version has these configs."""
    for name, document in documents.items():
        as_written = json.loads(json.dumps(document, default=str))
        if not directory.has(name) or json.loads(directory.file(name).head) != as_written:
            return False
    return True
