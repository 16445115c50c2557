"""The entry point: runs a command, and turns a user's error into one message and exit status 2."""

import logging
import os
import signal
import sys
import time
import traceback
import warnings
from argparse import Namespace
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

_MESSAGE_SECONDS, _FIRST_RANK_SECONDS, _START_SECONDS = 10, 3, 2
_COMMANDS_FOR_RANKS = ("load", "export")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parser().parse_args(sys.argv[1:] if argv is None else argv)
    except ShardloadError as error:
        return _refuse_arguments(error)
    if args.command not in _COMMANDS_FOR_RANKS:
        return _run(args, None)
    from shardload.ranks.launched import join_launched_job
    from shardload.ranks.process import default_group

    if (group := default_group()) is not None:
        return _run(args, group)
    try:
        group = join_launched_job(args.timeout)
    except ShardloadError as error:
        _complain("error", error, None)
        return USER_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
    return _run(args, None) if group is None else _run_as_launched(args, group)


def _refuse_arguments(error: ShardloadError) -> int:
    """There is no group yet, so under torchrun the first rank of each node speaks. torchrun then ends the others."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("LOCAL_WORLD_SIZE") == "1":
        _complain("error", error, None)
        return USER_ERROR
    signal.signal(signal.SIGTERM, lambda *_: os._exit(USER_ERROR))
    if os.environ.get("LOCAL_RANK") != "0":
        time.sleep(_MESSAGE_SECONDS)  # it goes on only if the first rank had other arguments
    _complain("error", error, None)
    time.sleep(_START_SECONDS)  # the others get this far too, and so end with this status
    return USER_ERROR


def _run_as_launched(args: Namespace, group: "Group") -> int:
    """After a failure, exit on the spot. torch would wait for any collective that a lost rank has left pending."""
    import torch.distributed as dist

    try:
        status = _run(args, group)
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


def _run(args: Namespace, group: "Group") -> int:
    args.group = group
    failure = None
    try:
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

    seconds = _MESSAGE_SECONDS if group and group.rank() else _FIRST_RANK_SECONDS
    with suppress(RankError, KeyboardInterrupt), together(group, seconds):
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
