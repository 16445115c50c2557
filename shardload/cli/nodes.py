"""torchrun as launch/nodes.sh runs it: it exits with the command's own status, and keeps to its `--timeout`."""

import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from shardload.cli.arguments import parser
from shardload.cli.display import complain
from shardload.cli.main import USER_ERROR
from shardload.errors import ShardloadError

_DIFFERENT = 1


def main(argv: Sequence[str]) -> int:
    """`argv` is torchrun's, and ends with `-m shardload.load` and its arguments."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torchrun waits for the other nodes where Python sees no signal
    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from shardload.ranks.groups import first_line

    options = run.parse_args(argv)
    with suppress(ShardloadError):  # the ranks report a bad argument
        if timeout := parser().parse_args(["load", *options.training_script_args]).timeout:
            options.rdzv_conf = f"timeout={round(min(timeout, 1e6)) or 1}"
    try:
        run.run(options)
    except ChildFailedError as error:
        return _status_of({rank: failure.exitcode for rank, failure in error.failures.items()})
    except SignalException as error:
        return 128 + error.sigval
    except DistError as error:
        complain(
            "error",
            f"The {options.nnodes} nodes did not meet at {options.master_addr}:{options.master_port}: "
            f"{first_line(error)}. Run this once on each, with node 0 at that address and its port free.",
        )
        return USER_ERROR
    return 0


def _status_of(statuses: dict[int, int]) -> int:
    """torchrun ends the other ranks with SIGTERM once one has exited."""
    own = {rank: status for rank, status in statuses.items() if status != -signal.SIGTERM} or statuses
    for rank, status in own.items():
        if status < 0:
            complain("error", f"Rank {rank} was ended by a signal: {signal.strsignal(-status)}.")
    return _DIFFERENT if set(own.values()) == {_DIFFERENT} else USER_ERROR


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
