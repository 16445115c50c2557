"""The scheduler's half of an update. It is one step between two batches, so nothing can leave the server paused."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.io_struct import (
    ContinueGenerationReqInput,
    PauseGenerationReqInput,
    PluginWeightUpdateReqOutput,
)
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_exec, get_parallel

from shardload.engines.sglang.hooks import FETCH, NAME, ORIGIN, RELEASE, SCHEDULER_UPDATE, TORN, hook
from shardload.engines.sglang.loader import logger
from shardload.engines.sglang.receiving import ModelReceiver
from shardload.engines.sglang.refusals import check_updatable
from shardload.errors import LayoutError, ShardloadError

_UPDATER = "shardload_updater"


@cache
def adapt_scheduler() -> None:
    hook(SCHEDULER_UPDATE, "AROUND", _update_weights)
    hook(RELEASE, "AFTER", _note_release)
    HookRegistry.apply_hooks()


def _update_weights(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if request.handler != NAME:
        return original(manager, request)
    scheduler = manager.scheduler
    if not hasattr(scheduler, _UPDATER):
        setattr(scheduler, _UPDATER, _Updater(scheduler))
    return getattr(scheduler, _UPDATER).handle(request)


def _note_release(reply: Any, manager: Any, request: Any) -> None:
    updater = getattr(manager.scheduler, _UPDATER, None)
    discards = manager.memory_saver_adapter.enabled and not get_exec().features.enable_weights_cpu_backup
    if updater and updater.receiver and discards and GPU_MEMORY_TYPE_WEIGHTS in manager.offload_tags:
        updater.receiver.reload.was_discarded = True


class _Updater:
    """Every worker of a replica takes the same steps, and they agree on how each has ended."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._runner = scheduler, scheduler.tp_worker.model_runner
        self.receiver: ModelReceiver | None = None
        self._draining: list[Any] = []
        """The requests that wait for the pipeline to empty."""
        self._steps_left = 0
        self._abort_on_queued_limit = scheduler._abort_on_queued_limit
        scheduler._abort_on_queued_limit = self._turns_away

    @property
    def _origin(self) -> Any:
        """A load from disk replaces it."""
        return getattr(self._runner.model, ORIGIN, None)

    def handle(self, request: Any) -> Any:
        """Return the reply, or None if it is sent later."""
        scheduler = self._scheduler
        try:
            check_updatable(self._runner)
            if FETCH in request.payload:  # this waits for no other worker, and the server goes on meanwhile
                is_current = self.receiver and self.receiver.origin is self._origin
                is_ready = not is_current or self._fetch(request.payload[FETCH], waits=False)
                return PluginWeightUpdateReqOutput(success=True, message="" if is_ready else FETCH)
        except ShardloadError as error:
            return PluginWeightUpdateReqOutput(success=False, message=str(error))
        if get_parallel().pp_size == 1:
            return self._update(request)
        # A stage passes the request on only after this call, and its micro-batches need the other stages to end.
        self._draining.append(request)
        self._steps_left = 2 * scheduler.pp_loop_size
        scheduler.pause_state.may_launch = lambda: False
        scheduler._pp_ingest_requests = self._ingest_while_draining
        return None

    def _ingest_while_draining(self) -> Any:
        """Each stage counts the same steps, so all of them stop for the update at the same point of their loops."""
        scheduler = self._scheduler
        self._steps_left -= 1
        if not self._steps_left:
            del scheduler.pause_state.may_launch, scheduler._pp_ingest_requests
            while self._draining:
                request = self._draining.pop(0)
                scheduler.send_control_output(self._update(request), request)
        return type(scheduler)._pp_ingest_requests(scheduler)

    def _update(self, request: Any) -> Any:
        scheduler, origin = self._scheduler, self._origin
        if self.receiver and self.receiver.origin is not origin:
            self.receiver = None
        with self._paused():
            errors = self._on_all_workers(self._prepare)
            if "store" in request.payload:
                errors = errors or self._on_all_workers(partial(self._fetch, request.payload, waits=True))
            errors = errors or self._on_all_workers(partial(self._take, request.payload))
            if self.receiver and not errors:
                origin.is_torn = self.receiver.reload.has_written = False
                scheduler.record_weight_version_change(request.weight_version)
            elif origin and origin.is_torn:
                errors.append(TORN)
                for waiting in list(scheduler.waiting_queue):
                    self._turns_away(waiting)
        return PluginWeightUpdateReqOutput(success=not errors, message=" ".join(errors) or "Success")

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Running requests go back to the queue, and their tokens so far are computed again."""
        scheduler = self._scheduler
        was_paused = scheduler.pause_state.paused
        with _overriding(scheduler, "max_queued_requests", None):
            scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
        scheduler.wait_for_launched_forward()
        yield
        if not was_paused:
            scheduler.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))

    def _prepare(self) -> None:
        scheduler, origin = self._scheduler, self._origin
        if GPU_MEMORY_TYPE_WEIGHTS in scheduler.weight_updater.offload_tags:
            raise LayoutError(
                'SGLang has released its weights. Post {"tags": ["weights"]} to /resume_memory_occupation.'
            )
        if origin is None or origin.is_overwritten:
            raise LayoutError(
                f"SGLang's weights are not those that --load-format {NAME} read from one safetensors checkpoint. If "
                "they were updated in another way, load them from disk again, or restart the server."
            )
        with _overriding(scheduler.grammar_manager, "grammar_queue", []):  # these have computed nothing yet
            is_idle = scheduler.is_fully_idle(ignore_waiting=True)
        if not is_idle:
            raise LayoutError("SGLang cannot drop its cache now, as when some is on its way to the host. Try again.")
        scheduler.flush_cache(empty_cache=False, pp_all_idle=True)
        self.receiver = self.receiver or ModelReceiver(self._runner, origin)
        self.receiver.prepare()

    def _fetch(self, request: dict[str, Any], waits: bool) -> bool:
        assert self.receiver is not None
        return self.receiver.fetch(request, waits)

    def _take(self, request: dict[str, Any]) -> None:
        assert self.receiver is not None
        if "store" in request:
            self.receiver.follow(request)
            return
        parallel, group = get_parallel(), self._scheduler.world_group  # each replica has a world of its own
        replica = parallel.dp_rank if parallel.dp_size > 1 else 0
        worker = replica * group.world_size + group.rank_in_group
        self.receiver.take(request["invitation"], worker, parallel.dp_size * group.world_size)

    def _on_all_workers(self, step: Callable[[], object]) -> list[str]:
        """Return the errors. If there are any, and any worker has written, the model is torn."""
        error = ""
        try:
            step()
        except ShardloadError as failure:
            error = str(failure)
        except Exception as failure:
            logger.exception("shardload: an update has failed.")
            error = f"{type(failure).__name__}: {failure}"
        has_written = self.receiver is not None and self.receiver.reload.has_written
        errors, writers = zip(*self._scheduler.world_group.all_gather_object((error, has_written)), strict=True)
        if any(errors) and any(writers):
            self._origin.is_torn = True
        return [error for error in dict.fromkeys(errors) if error]

    def _turns_away(self, request: Any) -> bool:
        """Every request passes here on its way into the queue."""
        if not (self._origin and self._origin.is_torn):
            return bool(self._abort_on_queued_limit(request))
        self._scheduler._abort_unavailable(request, message=TORN)
        return True


@contextmanager
def _overriding(owner: object, name: str, value: object) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)
