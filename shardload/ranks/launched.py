"""Starting the default group of a job that a launcher has set up."""

import math
import os
from datetime import timedelta
from functools import partial
from typing import cast

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from shardload.errors import LayoutError, RankError
from shardload.ranks import addresses
from shardload.ranks.background import Background
from shardload.ranks.forming import form_group
from shardload.ranks.groups import first_line, own_nccl_version, private_group
from shardload.ranks.mailbox import Admission, Candidate
from shardload.ranks.process import default_group, default_rank
from shardload.ranks.tcp_store import ALL_INTERFACES, StoreAddress

_START_SECONDS = 60.0  # the least for torch's own start, which follows once all ranks have connected


def join_launched_job(seconds: float | None) -> "dist.ProcessGroup | None":
    """Return the default group. If a launcher has set this process up for one, first start it, within `seconds`.

    torch's own start names no missing rank, and cannot be tried again. So the ranks first form a private group.
    """
    if default_group() is not None or "MASTER_ADDR" not in os.environ or (rank := default_rank()) is None:
        return default_group()
    size = _number_in("WORLD_SIZE", rank + 1, math.inf)
    port = _number_in("MASTER_PORT", 1, 65535)
    hosts_store = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = StoreAddress(os.environ["MASTER_ADDR"], port, ALL_INTERFACES if hosts_store else None)
    usual = dist.constants.default_pg_timeout
    seconds = min(seconds or math.inf, usual.total_seconds())
    own = Candidate(rank, size, None, own_nccl_version())
    trial, admission = form_group(address, b"", own, seconds, partial(_connect, rank, size, seconds))
    _start_default_group(trial, admission.backend, max(seconds, _START_SECONDS))
    group = cast(dist.ProcessGroup, default_group())
    group.set_timeout(usual)  # the limit was only for connecting
    group.get_group_store().set_timeout(usual)
    return group


def _connect(rank: int, size: int, seconds: float, store: Store, admission: Admission) -> dist.ProcessGroup:
    prefixed = PrefixStore(f"{admission.name} interface", store)
    _name_interface(addresses.choose_address(prefixed, rank, size, timedelta(seconds=seconds)))
    return private_group(store, admission.name, rank, size, "gloo", seconds)


def _name_interface(address: str) -> None:
    """Only the variable tells torch's own groups where to listen. It stays set, for those of `new_group`."""
    is_torchs_choice = address in (addresses.LOOPBACK, *addresses.addresses_of_own_name()[:1])
    if not addresses.named_interfaces() and not is_torchs_choice and (name := addresses.interface_with(address)):
        os.environ[addresses.INTERFACE_VARIABLE] = name


def _start_default_group(trial: dist.ProcessGroup, backend: str, seconds: float) -> None:
    """The store's prefix is new, so the keys of a job that torchrun has restarted do no harm."""
    store = PrefixStore("default", trial.get_group_store())
    limit = timedelta(seconds=seconds)
    start = partial(dist.init_process_group, backend, store=store, rank=trial.rank(), world_size=trial.size())
    starting = Background("default group", partial(start, timeout=limit))
    try:
        starting.start()
        starting.wait(seconds)
        if starting.running:
            raise RuntimeError(f"It took more than {seconds:g} s.")
        starting.result()
    except RuntimeError as error:
        raise RankError(f"A rank was lost while the job's default group started: {first_line(error)}.") from error
    finally:
        if default_group() is None:
            dist.distributed_c10d._world.group_count = 0  # or a retry would name the group otherwise than other ranks


def _number_in(variable: str, least: int, most: float) -> int:
    text = os.environ.get(variable, "").strip()
    if not text.isdecimal() or not least <= int(text) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise LayoutError(f"With RANK and MASTER_ADDR set, {variable} must be a whole number {bounds}, not {text!r}.")
    return int(text)
