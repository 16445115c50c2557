"""Two ranks with a core each, in turns with one rank that has both."""

import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import MIB, table, warm

from shardload import Layout, load_shard


def _rank(rank: int, folder: Path, rounds: int, scratch: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    cores, runs = sorted(os.sched_getaffinity(0))[:2], {}
    for ranks in (1, 2) * 2 * rounds:
        os.sched_setaffinity(0, cores if ranks == 1 else [cores[rank]])
        os.environ["SHARDLOAD_THREADS"] = str(2 // ranks)
        dist.barrier()
        started, shard = time.perf_counter(), None
        if rank < ranks:
            shard = load_shard(folder, Layout(tp=ranks, ep=ranks), group=dist.group.WORLD if ranks > 1 else None)
        figures = torch.tensor([time.perf_counter() - started, shard.report.bytes_read if shard else 0])
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        runs.setdefault(ranks, []).append(figures.tolist())
        del shard
    if rank == 0:
        torch.save({ranks: min(times) for ranks, times in runs.items()}, f"{scratch}/best")
    dist.destroy_process_group()


def two_ranks_against_one(folder: Path, rounds: int) -> str:
    warm(folder)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_rank, (folder, rounds, scratch), nprocs=2)
        best = torch.load(f"{scratch}/best")
    names = {1: "One rank on two cores", 2: "`tp=2, ep=2`, a core each"}
    rows = (
        (names[ranks], f"{took:.2f} s", f"{took / best[1][0]:.2f}x", f"{read / MIB:.0f} MiB")
        for ranks, (took, read) in best.items()
    )
    return table(("4-bit, warm", "Time", "Ratio", "Read by each"), rows)
