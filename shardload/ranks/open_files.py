"""Room for the sockets of many ranks, under the limit on a process's open files."""

import os
import resource

from shardload.errors import LayoutError

_SPARE_FILES = 512  # for the checkpoint's files, and the user's own
_FEWEST_SPARE_FILES = 16


def make_room_for_sockets(count: int, size: int) -> None:
    """Raise the soft limit as far as `count` more sockets need. Refuse if the hard limit is too low."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/dev/fd")) + count
    wanted = needed + _SPARE_FILES
    if hard != resource.RLIM_INFINITY:
        if hard < needed + _FEWEST_SPARE_FILES:
            raise LayoutError(
                f"Connecting {size:,} ranks takes at least {needed + _FEWEST_SPARE_FILES:,} open files in this "
                f"process, and its hard limit is {hard:,}. Raise that to {wanted:,}, as with `ulimit -n`, "
                "systemd's `LimitNOFILE` or Docker's `--ulimit nofile`."
            )
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
