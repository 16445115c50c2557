"""The entry point: runs a command, and turns a user's error into one message and exit status 2."""

import logging
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from shardload.allow import allowing
from shardload.cli.arguments import parser
from shardload.cli.statuses import INTERRUPTED, USER_ERROR
from shardload.collector import collector_paused
from shardload.errors import RankError, ShardloadError

if TYPE_CHECKING:
    from shardload.ranks.communicator import Group

_MESSAGE_SECONDS, _FIRST_RANK_SECONDS = 10, 3


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv or not any(command in ("load", "export") for command in argv[:1]):
        return _run(argv, None)
    timeout = None
    try:
        timeout = parser().parse_args(argv).timeout
    except ShardloadError:
        # Under a launcher it is reported once there is a group, so that only one rank says it.
        if "RANK" not in os.environ and "torch" not in sys.modules:
            return _run(argv, None)
    from shardload.ranks.launched import join_launched_job
    from shardload.ranks.process import default_group

    if (group := default_group()) is not None:
        return _run(argv, group)
    try:
        group = join_launched_job(timeout)
    except ShardloadError as error:
        _complain("error", error, None)
        return USER_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
    return _run(argv, None) if group is None else _run_as_launched(argv, group)


def _run_as_launched(argv: Sequence[str], group: "Group") -> int:
    """After a failure, exit on the spot. torch would wait for any collective that a lost rank has left pending."""
    import torch.distributed as dist

    try:
        status = _run(argv, group)
    except Exception:
        traceback.print_exc()
        status = USER_ERROR  # Python's own status would say that there is a difference
    except KeyboardInterrupt:
        status = INTERRUPTED
    if status:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    dist.destroy_process_group()
    return status


def _run(argv: Sequence[str], group: "Group") -> int:
    failure = None
    try:
        args = parser().parse_args(argv)
        args.group = group
        if getattr(args, "verbose", False):
            logging.basicConfig(format="%(message)s")
            logging.getLogger("shardload").setLevel(logging.DEBUG)
        if args.command == "load":
            _select_device(args.device)
        with warnings.catch_warnings(), allowing(args.allow):
            warnings.showwarning = lambda message, *_: _complain("warning", message, group)
            with collector_paused():  # it would walk torch's objects several times
                command = import_module(f"shardload.cli.{args.command}")
            status: int = command.run(args)
        sys.stdout.flush()
    except ShardloadError as error:
        _complain("error", error, group)
        status, failure = USER_ERROR, error
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting would fail to flush
        return 0
    if status and group is not None:
        # torchrun ends a node's ranks once one exits: let the message out first, and keep this status.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(status))
        if not _is_loss(failure):
            _wait_for_first_rank(group)
        elif not _speaks(failure, group):
            time.sleep(_FIRST_RANK_SECONDS)
    return status


def _select_device(device: str | None) -> None:
    """Make the rank's accelerator the current one, so that no rank creates a context on another's."""
    import torch

    from shardload import devices
    from shardload.ranks.process import rank_device

    with suppress(RuntimeError, ValueError):  # the load itself refuses a device that cannot be used, and on all ranks
        devices.select(torch.device(rank_device(device)))


def _wait_for_first_rank(group: "Group") -> None:
    """Hold the other ranks until rank 0 has printed. Unlike a barrier, this is safe after a rank was lost."""
    from shardload.ranks.communicator import together

    with (
        suppress(RankError, KeyboardInterrupt),
        together(group, _MESSAGE_SECONDS if group and group.rank() else _FIRST_RANK_SECONDS),
    ):
        pass


def _complain(level: str, message: object, group: "Group") -> None:
    from shardload.cli.display import complain

    if _speaks(message, group):
        complain(level, message)


def _speaks(message: object, group: "Group") -> bool:
    """Ranks fail together, so only rank 0 prints. A node may be cut off from it, so each tells of a missing rank."""
    if group is None or group.rank() == 0:
        return True
    if not isinstance(message, RankError) or not _is_loss(message):
        return False
    return os.environ.get("LOCAL_RANK") == "0" or (group.rank(), message.rank) == (1, 0)


def _is_loss(error: object) -> bool:
    """Return whether a rank is lost or late, so that the ranks cannot meet again."""
    return isinstance(error, RankError) and not str(error).startswith(f"Rank {error.rank} failed")
