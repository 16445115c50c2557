"""The entry point: runs a command, and turns a user's error into one message and exit status 2."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from shardload.cli.arguments import parser
from shardload.errors import ShardloadError

if TYPE_CHECKING:
    from shardload.ranks.peers import Group

USER_ERROR, INTERRUPTED = 2, 130
_MESSAGE_SECONDS = 10


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if "--help" in argv or "-h" in argv or not any(each in ("load", "export") for each in argv[:1]):
        return _run(argv, None)
    from shardload.ranks.process import launched_group

    with launched_group() as group:
        return _run(argv, group)


def _run(argv: Sequence[str], group: "Group") -> int:
    try:
        args = parser().parse_args(argv)
        args.group = group
        with warnings.catch_warnings():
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
        from shardload.ranks.process import wait_for_first_rank

        # torchrun ends all ranks once one exits: let the message out first, and keep this status.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        wait_for_first_rank(group, _MESSAGE_SECONDS)
    return status


def _complain(level: str, message: object, group: "Group") -> None:
    """Ranks fail together, so the first speaks for all."""
    from shardload.cli.display import complain

    if group is None or group.rank() == 0:
        complain(level, message)
