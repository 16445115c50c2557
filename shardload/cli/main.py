"""The entry point: runs a command, and turns a user's error into one message and exit status 2."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from shardload.allow import allowing
from shardload.cli.arguments import parser
from shardload.errors import RankError, ShardloadError

if TYPE_CHECKING:
    from shardload.ranks.communicator import Group

USER_ERROR, INTERRUPTED = 2, 130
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
    from shardload.ranks.launched import launched_group

    try:
        with launched_group(timeout) as group:
            return _run(argv, group)
    except ShardloadError as error:  # the group did not start
        _complain("error", error, None)
        return USER_ERROR


def _run(argv: Sequence[str], group: "Group") -> int:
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
            status: int = import_module(f"shardload.cli.{args.command}").run(args)
        sys.stdout.flush()
    except ShardloadError as error:
        _complain("error", error, group)
        status = USER_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting would fail to flush
        return 0
    if status and group is not None:
        # torchrun ends all ranks once one exits: let the message out first, and keep this status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _wait_for_first_rank(group)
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
    """Print a message on rank 0 only, since ranks fail together. If rank 0 is lost or late, rank 1 prints it."""
    from shardload.cli.display import complain

    first_is_silent = (
        isinstance(message, RankError) and message.rank == 0 and not str(message).startswith("Rank 0 failed")
    )
    if group is None or group.rank() in (0, int(first_is_silent)):
        complain(level, message)
