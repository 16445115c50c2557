"""torchrun as launch/nodes.sh runs it: it exits with the command's own status, and keeps to its `--timeout`."""

import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from shardload.cli.arguments import parser
from shardload.cli.display import complain
from shardload.cli.statuses import FOUND_FAULT, USER_ERROR
from shardload.errors import ShardloadError

_FAREWELL_SECONDS = 2.0
_MOST_SECONDS = 10**6


def main(argv: Sequence[str]) -> int:
    """`argv` is torchrun's, and ends with `-m shardload.load` and its arguments."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torchrun waits for the other nodes where Python sees no signal
    try:
        timeout = parser().parse_args(["load", *argv[argv.index("shardload.load") + 1 :]]).timeout
    except ShardloadError as error:
        complain("error", error)
        return USER_ERROR
    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from shardload.ranks.groups import first_line

    options = run.parse_args(argv)
    if timeout:
        options.rdzv_conf = f"timeout={min(timeout, _MOST_SECONDS)}"
    try:
        with _lasting_store(options.master_port) if options.node_rank == 0 else nullcontext():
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


@contextmanager
def _lasting_store(port: int) -> Iterator[None]:
    """Keep the nodes' store up a little longer. torchrun ends it while a node may still be at the exit barrier."""
    from torch._C._distributed_c10d import TCPStore

    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True)
    yield
    time.sleep(_FAREWELL_SECONDS)
    del store


def _status_of(statuses: dict[int, int]) -> int:
    """torchrun ends the other ranks with SIGTERM once one has exited."""
    own = {rank: status for rank, status in statuses.items() if status != -signal.SIGTERM} or statuses
    for rank, status in own.items():
        if status < 0:
            complain("error", f"Rank {rank} was ended by a signal: {signal.strsignal(-status)}.")
    return FOUND_FAULT if set(own.values()) == {FOUND_FAULT} else USER_ERROR


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
