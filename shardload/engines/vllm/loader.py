"""`--load-format shardload`: vLLM's own `load_weights`, on lazy tensors."""

import dataclasses
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from shardload.allow import allowing
from shardload.checkpoint.checkpoint import Checkpoint, version_of
from shardload.engines.forms import STORED, Presentation, ShownTensor, described, present, presentations, with_prefix
from shardload.engines.loading import (
    LOADED_VERSION,
    Options,
    Pairs,
    group_of,
    loading,
    open_checked,
    read_when_used,
)
from shardload.engines.locating import check_stored_version, location_among
from shardload.engines.misreadings import misreading
from shardload.engines.schemes import EngineCuts
from shardload.engines.unfilled import FillCheck, refuse_unfilled
from shardload.engines.vllm.adapting import check_adapted
from shardload.engines.vllm.config import reason_of
from shardload.engines.vllm.experts import experts_repeated
from shardload.engines.vllm.forms import cuts_of, expecting, for_kv_cache, reorders_correctly, tell_what_headers_say
from shardload.engines.vllm.hooks import FORM, NAME
from shardload.engines.vllm.placement import check_experts_unmoved, expert_layers, job_shape
from shardload.engines.vllm.sources import folder_of, usual_loader
from shardload.errors import CheckpointError, LayoutError
from shardload.ranks.communicator import Communicator, together
from shardload.storage.directories import Access

logger = init_logger("vllm.shardload")
_CUTS = "shardload_cuts"
_CODES = ("weight", "weight_packed", "qweight")
_STACKS = tuple(f"{stack}_{codes}" for stack in ("w13", "w2") for codes in _CODES)


class _Shown(NamedTuple):
    """What vLLM is shown while it builds a model."""

    checkpoint: Checkpoint
    presentation: Presentation
    opening_seconds: float


class VllmLoader(BaseModelLoader):  # type: ignore[misc]
    """The ranks of a tensor-parallel group load together. Pipeline stages and data-parallel replicas do so apart."""

    def __init__(self, load_config: Any) -> None:
        check_adapted()
        super().__init__(load_config)
        self._options = Options.parse(load_config.model_loader_extra_config)
        self._shown: _Shown | None = None
        self._comm: Communicator | None = None
        self._pairs: Pairs | None = None
        self._loads_apart = False

    def download_model(self, model_config: Any) -> None:
        self._location(model_config)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
        started, cuts = time.perf_counter(), cuts_of(vllm_config.parallel_config, get_tp_group().world_size)
        self._loads_apart = _loads_apart(vllm_config.parallel_config)
        with self._together() as comm:
            checkpoint = self._open(comm, model_config)
        if checkpoint is None:
            return super().load_model(vllm_config, model_config, prefix)  # type: ignore[no-any-return]
        if self._options.source or version_of(checkpoint):
            tell_what_headers_say(checkpoint, vllm_config.quant_config, model_config)
        config, refusals = model_config.hf_config, {}
        if model_config.quantization == NAME:
            refusals[STORED] = config.quantization_config["refusal"]
        elif reason := misreading(checkpoint, cuts, reorders_correctly):
            refusals[STORED] = reason
        candidates = presentations(checkpoint, model_config.dtype, cuts)
        forms: Iterator[Presentation] = (for_kv_cache(form, checkpoint, model_config) for form in candidates)
        stored = next(forms)
        may_choose = hasattr(config, FORM) and bool(stored.formats or refusals)
        if refusals and not may_choose:
            raise LayoutError(f"vLLM cannot serve {checkpoint.source}: {refusals[STORED]}. Add --config-format {NAME}.")
        seconds = time.perf_counter() - started
        if not may_choose:
            with self._showing(_Shown(checkpoint, stored, seconds)):
                return super().load_model(vllm_config, model_config, prefix)  # type: ignore[no-any-return]
        if not refusals:
            forms = chain([stored], forms)
        for form in forms:
            with self._showing(_Shown(checkpoint, form, seconds)):
                outcome = self._attempt(form, vllm_config, model_config, prefix)
            if not isinstance(outcome, str):
                vars(config).update({FORM: form.form, _CUTS: list(cuts)})
                logger.info("shardload: %s", described(form, stored, refusals))
                return outcome
            refusals[form.form] = outcome
            gc.collect()
        reasons = " ".join(f"As {form}: {reason}" for form, reason in refusals.items())
        raise LayoutError(f"vLLM runs {checkpoint.source} in no form on this device. {reasons}")

    def load_weights(self, model: Any, model_config: Any) -> None:
        fills = FillCheck(model, is_quantized=bool(self._shown and self._shown.presentation.formats))
        with self._together():
            with self._loading(model, model_config, repeats=self._options.repeat_experts) as (pairs, written):
                loaded = model.load_weights(pairs)
            unfilled = fills.unfilled(written) if model_config.runner_type != "draft" else {}
            if loaded is not None:
                # A model names what it leaves unfilled on purpose too, and a stack of which it has any expert.
                unfilled = {name: slots for name, slots in unfilled.items() if slots or name.endswith(_STACKS)}
                unfilled |= {name: [] for name in _unreported(model, model_config, set(loaded))}
            with allowing(self._options.allow):
                refuse_unfilled(unfilled, "vLLM", model, model_config.model, f"--config-format {NAME} may help.")

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **options: Any) -> None:
        check_experts_unmoved(vllm_config.parallel_config, model)
        self._loads_apart = _loads_apart(vllm_config.parallel_config)
        with self._loading(model, model_config, repeats=False) as (pairs, _):  # vLLM counts what is reloaded
            self._pairs = pairs
            try:
                super().reload_model(vllm_config, model_config, model, **options)
            finally:
                self._pairs = None

    def get_all_weights(self, model_config: Any, model: Any) -> Pairs:
        """Outside a load, as when one rank refills some experts, each tensor is read when it is used."""
        if self._pairs is not None:
            return self._pairs
        _, tensors, others = self.gather(Communicator(), model, model_config)
        return chain(read_when_used(tensors), others)

    def _attempt(self, form: Presentation, vllm_config: Any, model_config: Any, prefix: str) -> torch.nn.Module | str:
        """Build and load the model in one form. Return why not, if vLLM refuses that on any rank."""
        try:
            with expecting(form, vllm_config, model_config), self._together():
                return super().load_model(vllm_config, model_config, prefix)  # type: ignore[no-any-return]
        except Exception as error:
            with self._together():  # so that a fault which no other form would fix stops every rank
                if isinstance(error, CheckpointError | torch.OutOfMemoryError | MemoryError):
                    raise
            logger.debug("shardload: vLLM does not run the checkpoint as %s.", form.form, exc_info=True)
            return reason_of(error)

    @contextmanager
    def _showing(self, shown: _Shown) -> Iterator[None]:
        """vLLM calls `load_weights` from within the block."""
        self._shown = shown
        try:
            yield
        finally:
            self._shown = None

    @contextmanager
    def _together(self) -> Iterator[Communicator]:
        if self._comm is not None:
            yield self._comm
            return
        try:
            with together(group_of(get_tp_group()), self._options.timeout) as self._comm:
                yield self._comm
        finally:
            self._comm = None

    @contextmanager
    def _loading(self, model: Any, model_config: Any, repeats: bool) -> Iterator[tuple[Pairs, list[Any]]]:
        """Yield the pairs to load, and the list that gets the addresses which are written."""
        started = time.perf_counter() - (self._shown.opening_seconds if self._shown else 0)
        with self._together() as comm:
            checkpoints, tensors, others = self.gather(comm, model, model_config, is_loading=True)
            layers = expert_layers(model)
            job = job_shape(layers)
            with (
                loading(comm, checkpoints, tensors, model, self._options, job, logger.info, started) as lazy_tensors,
                experts_repeated(lazy_tensors, layers) if repeats else nullcontext(lazy_tensors) as pairs,
            ):
                yield chain(pairs, others), lazy_tensors._written
        setattr(model, LOADED_VERSION, version_of(checkpoints[0]) if checkpoints else None)

    def gather(
        self, comm: Communicator, model: Any, model_config: Any, is_loading: bool = False
    ) -> tuple[list[Checkpoint], list[ShownTensor], Pairs]:
        """Return the model's checkpoints and their tensors, and vLLM's own iterator over any other weights.

        Between loads, a store is opened at the version that was loaded, which may no longer be its newest.
        """
        version = None if is_loading else getattr(model, LOADED_VERSION, None)
        checkpoints, tensors, others = [], [], []
        patterns = getattr(model, "allow_patterns_overrides", None)
        checkpoint = self._shown.checkpoint if self._shown else self._open(comm, model_config, version)
        if checkpoint is None or patterns:
            others.append(dataclasses.replace(_primary(model_config), allow_patterns_overrides=patterns))
        else:
            shown = self._shown.presentation if self._shown else _as_chosen(checkpoint, model_config)
            checkpoints, tensors = [checkpoint], list(shown.tensors)
        for source in getattr(model, "secondary_weights", ()):
            if (folder := folder_of(source, self.load_config)) is None:
                others.append(source)
                continue
            checkpoints.append(open_checked(comm, folder, Access(), self._options, is_whole=False))
            stored = present(checkpoints[-1], STORED, model_config.dtype, EngineCuts())
            tensors += with_prefix(stored.tensors, source.prefix)
        for source in others:
            logger.warning("shardload: %s is no safetensors checkpoint, so vLLM reads it.", source.model_or_path)
        read = (pair for source in others for pair in usual_loader(self.load_config)._get_weights_iterator(source))
        return checkpoints, tensors, read

    def _options_for(self, model_config: Any) -> Options:
        """A draft model of its own is not at `source`, but a multi-token prediction layer is."""
        is_own_draft = model_config.runner_type == "draft" and not model_config.hf_config.model_type.endswith("mtp")
        return self._options.for_another_path() if is_own_draft else self._options

    def _location(self, model_config: Any) -> str | None:
        return self._options_for(model_config).source or folder_of(_primary(model_config), self.load_config)

    def _open(self, comm: Communicator, model_config: Any, version: int | None = None) -> Checkpoint | None:
        if (location := location_among(comm, self._location(model_config))) is None:
            return None
        is_whole = model_config.runner_type != "draft" and not model_config.is_multimodal_model
        access = self._options_for(model_config).access(model_config.model, model_config.revision, version)
        checkpoint = open_checked(comm, location, access, self._options, is_whole)
        check_stored_version(checkpoint, model_config.model, access.revision, self._loads_apart)
        return checkpoint


def _loads_apart(parallel: Any) -> bool:
    return bool(parallel.pipeline_parallel_size > 1 or parallel.data_parallel_size > 1)


def _as_chosen(checkpoint: Checkpoint, model_config: Any) -> Presentation:
    """Return the form that the model was built for."""
    form = getattr(model_config.hf_config, FORM, None) or STORED
    cuts = getattr(model_config.hf_config, _CUTS, None) or ()
    presentation = present(checkpoint, form, model_config.dtype, EngineCuts(*cuts))
    return for_kv_cache(presentation, checkpoint, model_config)


def _unreported(model: Any, model_config: Any, loaded: set[str]) -> list[str]:
    """Apply vLLM's own check. It skips quantized models, where only some parameters are sure to be stored."""
    if model_config.quantization is not None:
        loaded |= {
            name for name, parameter in model.named_parameters() if parameter.ndim < 2 or not name.endswith(_CODES)
        }
    try:
        DefaultModelLoader.track_weights_loading(None, model, loaded, quantized=True)
    except ValueError:
        return [name for name, _ in model.named_parameters() if name not in loaded] or ["a fused projection"]
    return []


def _primary(model_config: Any) -> Any:
    return DefaultModelLoader.Source(model_config.model, model_config.revision)
