"""Collectives on the user's group, which every rank issues exactly once or not at all.

A collective that only some ranks issue would pair up with the user's next one, and corrupt it.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from shardload import devices
from shardload.errors import RankError
from shardload.ranks.channel import Channel
from shardload.ranks.groups import backends_of
from shardload.ranks.process import default_device
from shardload.ranks.wire import GRACE_SECONDS


class Collectives:
    """Each collective allocates before the ranks meet, so that a rank can still back out."""

    def __init__(self, group: dist.ProcessGroup, channel: Channel) -> None:
        self._group, self._channel = group, channel
        self._work: Any = None

    def all_reduce(self, tensor: torch.Tensor, adds_up: bool = True) -> torch.Tensor:
        tensor, options = tensor.to(self._device()), reduce_options(adds_up)
        self._complete(
            "an all-reduce",
            tensor.device,
            lambda: dist.all_reduce(tensor, options.reduceOp, group=self._group, async_op=True),
            lambda backend: backend.allreduce([tensor], options),
        )
        return tensor.cpu()

    def all_to_all(
        self, outgoing: torch.Tensor, sent: Sequence[int], received: Sequence[int], spare: int
    ) -> torch.Tensor:
        home, outgoing = outgoing.device, outgoing.to(self._device()) if outgoing.is_cpu else outgoing
        incoming = outgoing.new_empty(sum(received) + spare)
        arguments = (incoming[: sum(received)], outgoing, list(received), list(sent))
        self._complete(
            "an exchange",
            outgoing.device,
            lambda: dist.all_to_all_single(*arguments, group=self._group, async_op=True),
            lambda backend: backend.alltoall_base(*arguments),
        )
        return incoming.to(home)

    def drain(self) -> None:
        """After a failure, give the last collective a moment. It ends by itself unless a rank is lost or stopped."""
        deadline = time.monotonic() + GRACE_SECONDS
        with suppress(RuntimeError):
            while self._work is not None and not self._work.is_completed() and time.monotonic() < deadline:
                time.sleep(1e-3)
        self._work = None

    def _complete(
        self, step: str, device: torch.device, issue: Callable[[], Any], reissue: Callable[[Any], Any]
    ) -> None:
        """Issue a collective and wait for it. If `issue` raises too early to count, `reissue` calls the backend."""
        backend: Any = self._group._get_backend(device)

        @torch.inference_mode()
        def issue_once() -> None:
            issued = _count_issued(backend)
            try:
                self._work = issue()
            except BaseException:
                if issued is not None and _count_issued(backend) == issued:
                    self._work = reissue(backend)
                raise

        self._channel.issue(step, devices.on_this_stream(device, issue_once))
        try:
            self._channel.wait_until(self._work.is_completed)
            self._work.wait()
        except RuntimeError as error:
            self._channel.check(patience=GRACE_SECONDS)  # the backend does not say whose fault it was
            raise RankError(f"A rank was lost during a collective: {error}") from error
        self._work = None

    def _device(self) -> torch.device:
        """Return the device for the tensors of a collective. An NCCL-only group takes none on the CPU."""
        return torch.device("cpu") if "cpu" in backends_of(self._group) else default_device()


def reduce_options(adds_up: bool) -> Any:
    """Return the options of an all-reduce that takes sums, or else the largest values."""
    options: Any = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.SUM if adds_up else dist.ReduceOp.MAX
    return options


def _count_issued(backend: Any) -> int | None:
    """Return the number of collectives that a backend has been given. Gloo and NCCL keep count."""
    try:
        return int(backend._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None
