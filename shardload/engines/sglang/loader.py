"""`--load-format shardload`: SGLang's own `load_weights`, on lazy tensors."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from sglang.srt.model_loader.loader import TRIE_OUTPUT_HEAD_FILENAME, DefaultModelLoader
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from shardload.allow import allowing
from shardload.checkpoint.checkpoint import Checkpoint, version_of
from shardload.core.sharing import JobShape
from shardload.engines.forms import STORED, ShownTensor, present
from shardload.engines.loading import (
    LOADED_VERSION,
    Options,
    Pairs,
    group_of,
    loading,
    open_checked,
    read_when_used,
    stamps_of,
)
from shardload.engines.locating import check_stored_version, location_among
from shardload.engines.schemes import EngineCuts
from shardload.engines.sglang.adapting import on_this_thread, usual_config
from shardload.engines.sglang.experts import experts_repeated
from shardload.engines.sglang.hooks import NAME, ORIGIN
from shardload.engines.sglang.layers import BlankLayer, blank_layers
from shardload.engines.sglang.refusals import check_readable, check_settings
from shardload.engines.sglang.sources import folder_of, is_whole_folder, unindexed_draft_file
from shardload.engines.unfilled import FillCheck, refuse_unfilled
from shardload.errors import LayoutError
from shardload.ranks.communicator import Communicator, together

logger = logging.getLogger("sglang.shardload")
_START, _LAYERS = "shardload_start", "shardload_layers"


class _Start(NamedTuple):
    """How the server was started. The model's config keeps it, since SGLang gives an update's loader no options."""

    options: Options
    model_path: str | None
    """The path for which `options.source` stands."""


class _Opened(NamedTuple):
    source: Any
    checkpoints: list[Checkpoint]
    """It is empty if SGLang reads this source."""
    tensors: list[ShownTensor]


@dataclass(eq=False)
class CompleteLoad:
    """What a model's updates need to know of its last load, if that was of one whole checkpoint."""

    layers: list[BlankLayer]
    stamps: list[str]
    """They change when the checkpoint's files do."""
    reopen: Callable[[], tuple[Checkpoint, list[ShownTensor]]]
    """It gives the checkpoint, and the tensors that the model took from it."""
    is_overwritten: bool = False
    """One of SGLang's own updates has begun since."""
    is_torn: bool = False
    """An update has failed after a write on some worker, and none has completed since."""


class _DeferredWeights(Pairs):
    """SGLang asks for an iterator before the block that loads from it begins. That block replaces `pairs`."""

    def __init__(self, sources: list[Any], pairs: Pairs) -> None:
        self.sources, self.pairs = sources, pairs

    def __next__(self) -> tuple[str, torch.Tensor]:
        return next(self.pairs)


class SglangLoader(DefaultModelLoader):  # type: ignore[misc]
    """The ranks of a tensor-parallel group load together. Pipeline stages and data-parallel replicas do so apart."""

    format_name = NAME

    def __init__(self, load_config: Any) -> None:
        super().__init__(usual_config(load_config))
        self._start = _Start(Options.parse(load_config.model_loader_extra_config), None)
        self._weights: _DeferredWeights | None = None

    def download_model(self, model_config: Any) -> None:
        if not self._start.options.source:
            super().download_model(model_config)

    def model_quant_config(self, model_config: Any) -> Any:
        check_settings(model_config, self.load_config, self._start.options)
        return super().model_quant_config(model_config)

    def construct_model(self, *, model_config: Any, device_config: Any) -> Any:
        # A draft model of its own has another path, and a multi-token prediction layer has this one.
        setattr(model_config, _START, self._start._replace(model_path=get_model().model_path))
        model = super().construct_model(model_config=model_config, device_config=device_config)
        setattr(model, _LAYERS, blank_layers(model))
        return model

    def load_weights_and_postprocess(self, model: Any, weights: Iterable[Any], target_device: torch.device) -> None:
        asked, self._weights, started = self._weights, None, time.perf_counter()
        if asked is None:  # the caller has its own tensors
            super().load_weights_and_postprocess(model, weights, target_device)
            return
        # SGLang filters the iterator to refill some experts, and then only the ranks that lack them are here.
        is_complete = weights is asked
        with self._together(is_complete) as comm:
            opened = [self._open(comm, source, model, is_loading=is_complete) for source in asked.sources]
            checkpoints = [checkpoint for source in opened for checkpoint in source.checkpoints]
            tensors = [tensor for source in opened for tensor in source.tensors]
            is_quantized = any(
                weight.encoding.quantized for checkpoint in checkpoints for weight in checkpoint.weights.values()
            )
            options, fills = self._start.options, FillCheck(model, is_quantized)
            with (
                loading(comm, checkpoints, tensors, model, options, _job_shape(), logger.info, started) as lazy,
                experts_repeated(lazy, model) if options.repeat_experts else nullcontext(),
                on_this_thread(),
            ):
                asked.pairs = self._named(opened, lazy)
                self.load_weights_only(model, weights, target_device, validate_complete=is_complete)
            if is_complete:
                with allowing(options.allow):
                    _check_filled(fills.unfilled(lazy._written), model, asked.sources[0])
            self.postprocess_weights(model, target_device)
        if is_complete:
            self._note_origin(model, opened)

    def _note_origin(self, model: Any, opened: list[_Opened]) -> None:
        """Only a model that one checkpoint has filled can be updated."""
        source, checkpoints, _ = opened[0]
        if not checkpoints:
            return
        setattr(model, LOADED_VERSION, version_of(checkpoints[0]))
        if len(opened) == 1 and hasattr(model, _LAYERS):
            reopen = partial(self._reopen, source, model)
            setattr(model, ORIGIN, CompleteLoad(getattr(model, _LAYERS), stamps_of(checkpoints[0]), reopen))

    def _reopen(self, source: Any, model: Any) -> tuple[Checkpoint, list[ShownTensor]]:
        """A draft layer's file is left out, since only the target model is updated."""
        _, checkpoints, tensors = self._open(Communicator(), source, model, with_draft_file=False)
        if not checkpoints:
            raise LayoutError(f"{source.model_or_path} no longer holds the checkpoint, which an update needs.")
        return checkpoints[0], tensors

    def _get_all_weights(self, model_config: Any, model: Any) -> Pairs:
        return self._ask([self.Source.init_new(model_config, model), *getattr(model, "secondary_weights", ())])

    def _get_weights_iterator(self, source: Any) -> Pairs:
        return self._ask([source])

    def _ask(self, sources: list[Any]) -> Pairs:
        self._start = getattr(sources[0].model_config, _START, self._start)
        self._weights = _DeferredWeights(sources, self._outside_a_load(sources))
        return self._weights

    def _outside_a_load(self, sources: list[Any]) -> Pairs:
        """With no block, as when SGLang backs experts up, each tensor is read when it is used."""
        opened = [self._open(Communicator(), source, None) for source in sources]
        tensors = (tensor for source in opened for tensor in source.tensors)
        yield from self._named(opened, read_when_used(tensors))

    def _named(self, opened: list[_Opened], pairs: Pairs) -> Pairs:
        """Yield each source's tensors under the names that SGLang's own loader gives them."""
        for source, checkpoints, tensors in opened:
            own = islice(pairs, len(tensors))
            if not checkpoints:
                logger.warning(
                    "shardload: SGLang reads %s, which is no whole safetensors checkpoint.", source.model_or_path
                )
                yield from super()._get_weights_iterator(source)
            elif self.load_config.draft_model_idx is not None:
                yield from self._filter_mtp_weights(own, source.prefix, self.load_config.draft_model_idx)
            else:
                yield from ((source.prefix + name, tensor) for name, tensor in own)

    @contextmanager
    def _together(self, has_peers: bool) -> Iterator[Communicator]:
        # Under elastic expert parallelism, a rank may start while the others are serving.
        is_alone = not has_peers or self.load_config.load_group is None or get_exec().moe.elastic_ep_backend
        with together(None if is_alone else group_of(get_parallel().tp_group), self._start.options.timeout) as comm:
            yield comm

    def _open(
        self, comm: Communicator, source: Any, model: Any, with_draft_file: bool = True, is_loading: bool = False
    ) -> _Opened:
        """Between loads, a store is opened at the version that was loaded, which may no longer be its newest."""
        options, model_path = self._start
        if source.model_or_path != model_path:
            options = options.for_another_path()
        if (location := location_among(comm, self._location(source, options))) is None:
            return _Opened(source, [], [])
        config, parallel = source.model_config, get_parallel()
        version = None if is_loading or source.prefix else getattr(model, LOADED_VERSION, None)
        access = options.access(source.model_or_path, source.revision, version)
        is_whole = config is not None and not config.is_draft_model and not config.is_multimodal
        checkpoints = [open_checked(comm, location, access, options, is_whole)]
        loads_apart = parallel.pp_size * parallel.dp_size > 1
        check_stored_version(checkpoints[0], source.model_or_path, access.revision, loads_apart)
        if with_draft_file and (file := location_among(comm, unindexed_draft_file(checkpoints[0], location, source))):
            checkpoints.append(open_checked(comm, file, access._replace(revision=None), options, is_whole=False))
        tensors = []
        for checkpoint in checkpoints:
            check_readable(checkpoint, model, config)
            head = checkpoint.files.get(TRIE_OUTPUT_HEAD_FILENAME)  # beam search reads this file itself
            stored = present(checkpoint, STORED, torch.get_default_dtype(), EngineCuts()).tensors
            tensors += [tensor for tensor in stored if head is None or getattr(tensor, "file", None) is not head]
        return _Opened(source, checkpoints, tensors)

    def _location(self, source: Any, options: Options) -> str | None:
        if not is_whole_folder(source):
            return None
        if options.source:
            return options.source
        return str(source.model_or_path) if "://" in source.model_or_path else folder_of(source, self)


def _job_shape() -> JobShape:
    parallel = get_parallel()
    ep = 1 if get_exec().moe.ep_num_redundant_experts else parallel.moe_ep_size
    return JobShape(parallel.tp_size, parallel.pp_size, ep, parallel.dp_size)


def _check_filled(unfilled: dict[str, list[int]], model: Any, source: Any) -> None:
    """A draft model borrows from its target, which also verifies its tokens. An embedding model never uses its head."""
    config = source.model_config
    if config is None or config.is_draft_model:
        return
    needed = {name: slots for name, slots in unfilled.items() if config.is_generation or "lm_head." not in name}
    refuse_unfilled(needed, "SGLang", model, source.model_or_path, "Converting it with `shardload export` may help.")
