"""An update as vLLM's engine core sees it. It has the scheduler and the prefix cache, and calls the workers."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from vllm.config import ParallelConfig
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from shardload.engines.vllm.hooks import (
    CORE_ATTRIBUTES,
    FETCH,
    TORN,
    WORKER_ATTRIBUTES,
    check_attributes,
    info_in,
    is_invitation,
    names_store,
)
from shardload.errors import LayoutError
from shardload.serving.store_receiver import with_version

_RESETS, _USUAL_STEP = "shardload_resets_prefix_cache", "shardload_usual_step"
_RUNS_NO_MODEL = "execute_dummy_batch"


class _WorkerReply(NamedTuple):
    result: Any
    error: Exception | None
    is_whole: bool


def call_workers(rpc: Callable[..., Any], core: Any, method: str, timeout: Any, args: Any, kwargs: Any) -> list[Any]:
    """Make one of the calls that change weights. `rpc` is vLLM's own `collective_rpc`."""
    check_attributes(core, CORE_ATTRIBUTES)
    info = info_in(args, kwargs)

    def call(name: str, *args: Any, **options: Any) -> list[Any]:
        replies = [_WorkerReply(*reply) for reply in rpc(core, _attempt, timeout, (name, *args), options)]
        _note_outcome(core, name, replies)
        if errors := [reply.error for reply in replies if reply.error]:
            raise errors[0]
        return [reply.result for reply in replies]

    if method == "update_weights":
        return _update(core, call, info)
    if is_invitation(info):
        return [None]  # the trainer engine only asks whether this is its backend
    results = call(method, *args, **kwargs or {})
    if method == "init_weight_transfer_engine":
        setattr(core, _RESETS, info.get("reset_prefix_cache", True))
    return results


def _update(core: Any, call: Callable[..., list[Any]], info: Any) -> list[Any]:
    """An update with a `version` starts and finishes itself."""
    if names_store(info):
        info = with_version(info)
        call(FETCH, info, True)  # and wait for it
    is_own = names_store(info) or is_invitation(info)
    version = info.get("version") if is_own else None
    if version is not None:
        call("start_weight_update")
    results = call("update_weights", {"following": info} if names_store(info) else info)
    if version is not None:
        call("finish_weight_update")
        core.set_weight_version(str(version))
    # The trainer may die before it finishes the update, so this cannot wait.
    if is_own or getattr(core, _RESETS, True):
        _drop_what_was_computed(core)
    return results


def _drop_what_was_computed(core: Any) -> None:
    is_reset = core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    core.reset_encoder_cache()
    if not is_reset:
        raise LayoutError(
            "The weights are updated, but vLLM's KV connector could not drop what the old ones computed. Clear its "
            "store before the next request."
        )


def _note_outcome(core: Any, method: str, replies: list[_WorkerReply]) -> None:
    """The model is torn if any worker's part is, or if only some have new weights. Only new weights for all mend it."""
    has_failed = any(reply.error for reply in replies)
    has_succeeded = not all(reply.error for reply in replies)
    is_damaged = not all(reply.is_whole for reply in replies)
    if method == "update_weights" and hasattr(core, "dp_group") and core.is_scheduler_paused():
        on_any_engine = partial(ParallelConfig.has_unfinished_dp, core.dp_group)  # they use each other's experts
        has_failed, has_succeeded, is_damaged = map(on_any_engine, (has_failed, has_succeeded, is_damaged))
    brings_weights = has_succeeded and method in ("update_weights", "reload_weights")
    if is_damaged or brings_weights:
        _set_torn(core, is_damaged or has_failed)


def _set_torn(core: Any, is_torn: bool) -> None:
    """While its weights are torn, the core's steps fail every request, and never run the model."""
    if is_torn and not hasattr(core, _USUAL_STEP):
        vars(core).update({_USUAL_STEP: core.step_fn, _RUNS_NO_MODEL: lambda: None})
        core.step_fn = partial(_refusing_step, core)
    elif not is_torn and hasattr(core, _USUAL_STEP):
        core.step_fn = vars(core).pop(_USUAL_STEP)
        delattr(core, _RUNS_NO_MODEL)


def _refusing_step(core: Any) -> Any:
    requests = core.scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR)
    if not requests:
        return getattr(core, _USUAL_STEP)()
    error = RequestError(code="weights_torn", message=TORN, retryable=True)
    by_client: dict[int, Any] = defaultdict(EngineCoreOutputs)
    for request in requests:
        output = EngineCoreOutput(
            request.request_id, [], finish_reason=FinishReason.ERROR, stop_reason=TORN, error=error
        )
        by_client[request.client_index].outputs.append(output)
    return dict(by_client), False


# The rest runs in the workers.


def _attempt(worker: Any, method: str, *args: Any, **options: Any) -> tuple[Any, Exception | None, bool]:
    """Return any error. After a bare one, vLLM takes the other workers' replies for its next call's."""
    try:
        check_attributes(worker, WORKER_ATTRIBUTES)
    except LayoutError as error:
        return None, error, True
    transfer = worker.weight_transfer_engine
    transfer.guard = partial(_as_update, worker)
    result = None
    try:
        if method == FETCH:
            result = transfer.fetch(*args)
        # A trainer that has died may have started an update already.
        elif method != "start_weight_update" or not worker._weight_update_active:
            getattr(worker, method)(*args, **options)
    except Exception as error:
        if transfer.is_whole and not worker._weight_update_active:
            worker._incomplete_weight_updates.discard(False)  # or the server would report that it is not ready
        return None, error, transfer.is_whole
    if method == "reload_weights":
        transfer.note_reload(*args, **options)
    return result, None, transfer.is_whole


@contextmanager
def _as_update(worker: Any) -> Iterator[None]:
    """The worker lends its KV cache for the block, and is not ready again until its weights are whole."""
    if worker._weight_update_active:
        yield
        return
    worker.start_weight_update()
    try:
        yield
    finally:
        with suppress(LayoutError):  # they are not whole
            worker.finish_weight_update()
