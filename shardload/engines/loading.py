"""What the engines' plugins share: their options, opening and checking, and one load with its log line."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import torch

from shardload.allow import allowing
from shardload.checkpoint.checkpoint import Checkpoint, check_whole
from shardload.checkpoint.open import open_among
from shardload.choices import ExchangeName
from shardload.core.loader import Loader
from shardload.core.sharing import JobShape
from shardload.deferred.block import LazyTensors, lazy_block
from shardload.deferred.queue import CopyQueue
from shardload.deferred.sources import Known
from shardload.deferred.tensor import UnreadTensor, unread
from shardload.engines.forms import ShownTensor
from shardload.engines.locating import version_asked
from shardload.engines.masking import concealed, revealed
from shardload.engines.misreadings import check_group_indexes
from shardload.errors import LayoutError
from shardload.ranks.communicator import Communicator, Group
from shardload.storage.directories import Access

Pairs = Iterator[tuple[str, torch.Tensor]]
"""What an engine's `load_weights` takes: each tensor with its name."""


LOADED_VERSION = "shardload_version"
"""The attribute in which a model keeps the version of a store that it was loaded from."""


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of an engine's `--model-loader-extra-config`."""

    source: str | None = None
    """Where the weights are, if not where the engine finds the config: a URL, a Hub id or a folder."""
    exchange: ExchangeName | bool = "auto"
    storage_options: dict[str, Any] | None = None
    timeout: float | None = None
    repeat_experts: bool = True
    """Load most experts as the engine loaded a few of them, without its Python."""
    allow: str | tuple[str, ...] = ()
    revision: str | int | None = None
    """That of `source`, such as a store's version."""

    def __repr__(self) -> str:
        return f"Options({concealed(msgspec.structs.asdict(self))})"

    def for_another_path(self) -> "Options":
        return msgspec.structs.replace(self, source=None, revision=None)

    def access(self, model_path: str, revision: str | None, loaded: int | None) -> Access:
        """Return how to open the weights for an engine's path and revision, or again at a version that it `loaded`."""
        choices = (loaded, self.revision, version_asked(model_path, revision, bool(self.source)))
        chosen = next((str(choice) for choice in choices if choice is not None), None)
        return Access(chosen, storage_options=self.storage_options)

    @classmethod
    def parse(cls, given: Mapping[str, Any] | str | None) -> "Options":
        try:
            if isinstance(given, str):
                return msgspec.json.decode(given, type=cls)
            return msgspec.convert(revealed(given) if isinstance(given, Mapping) else given or {}, cls)
        except msgspec.DecodeError as error:
            raise LayoutError(
                f"--model-loader-extra-config does not suit --load-format shardload: {error}. It takes "
                f"{', '.join(cls.__struct_fields__)}."
            ) from None


def group_of(coordinator: Any) -> Group:
    """Return the one of an engine's two groups to load with. An exchange uses NCCL only if its group has that."""
    has_nccl = Communicator(coordinator.device_group).has_nccl
    group: Group = coordinator.device_group if has_nccl else coordinator.cpu_group
    return group


def open_checked(comm: Communicator, source: str, access: Access, options: Options, is_whole: bool) -> Checkpoint:
    """Open a checkpoint, and refuse what an engine would start on without noticing.

    Unless `is_whole`, it may hold only a part of its model, as a draft model's does.
    """
    with allowing(options.allow):
        checkpoint = open_among(comm, source, access)
        if is_whole:
            check_whole(checkpoint, needs_head=False)  # a pooling model has none, and the engine knows which it is
        check_group_indexes(checkpoint, Loader(comm, checkpoint.files, options.exchange))
    return checkpoint


@contextmanager
def loading(
    comm: Communicator,
    checkpoints: Sequence[Checkpoint],
    tensors: Sequence[ShownTensor],
    model: torch.nn.Module,
    options: Options,
    job: JobShape,
    log: Callable[[str], None],
    started: float,
) -> Iterator[LazyTensors]:
    """Yield the lazy tensors for a block that loads them into `model`. `started` is when the opening began."""
    files = {
        f"{number} {name}": file
        for number, checkpoint in enumerate(checkpoints)
        for name, file in checkpoint.files.items()
    }
    queue = CopyQueue(Loader(comm, files, options.exchange, job=job))
    with allowing(options.allow), lazy_block(queue, tensors) as lazy_tensors:
        yield lazy_tensors
    read_kept_tensors(model)
    read = lazy_tensors.bytes_read
    stored = sum(file.size for file in files.values())
    log(
        f"shardload: rank {comm.rank} read {read:,} bytes ({read / max(1, stored):.1%} of the checkpoint) in "
        f"{time.perf_counter() - started:.2f} seconds. {lazy_tensors.bytes_read_whole:,} bytes had to be read whole."
    )


def read_when_used(tensors: Iterable[ShownTensor]) -> Pairs:
    """Yield the pairs for an engine that wants them outside a load. Each tensor is read when its values are used."""
    queue = CopyQueue(None)
    for tensor in tensors:
        yield tensor.name, tensor.values if isinstance(tensor, Known) else unread(queue, tensor)


def stamps_of(checkpoint: Checkpoint) -> list[str]:
    """Return texts that change when a checkpoint's files do."""
    return [file.stamp() for file in checkpoint.files.values()]


def read_kept_tensors(model: torch.nn.Module) -> None:
    """Some models keep a tensor that they were given, instead of copying it."""
    for module in model.modules():
        for members in (vars(module), module._parameters, module._buffers):
            if UnreadTensor not in map(type, members.values()):
                continue
            for name in [name for name, member in members.items() if type(member) is UnreadTensor]:
                kept: Any = members[name]
                values = kept.read()
                members[name] = torch.nn.Parameter(values, False) if members is module._parameters else values
