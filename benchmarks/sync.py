"""Granite's weights from a trainer to its servers over gloo: WeightSync beside a bare send, and beside the usual way.

python benchmarks/sync.py [FOLDER]
"""

import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from making import granite
from measuring import MIB, counter, measure, table
from quantizing import quantize, weight_only_scheme
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from shardload import Layout, WeightSync, export_checkpoint, from_pretrained, from_tensors, load_into, load_shard
from shardload.collector import collector_paused

FORMATS = {"dense": None, "int4": "w4a16", "FP8": "fp8_dynamic"}
ROUNDS, RUNS_FOR_MEMORY = 3, 5


def best_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """They take turns. A round lasts until the slowest rank is done."""
    best = dict.fromkeys(contenders, float("inf"))
    for name, work in [*contenders.items()] * rounds:
        with collector_paused():
            dist.barrier()
            started = time.perf_counter()
            work()
            dist.barrier()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def on_any_rank(figure: float) -> float:
    dist.all_reduce(largest := torch.tensor(float(figure)), dist.ReduceOp.MAX)
    return float(largest)


def one_to_one(rank: int, root: Path) -> str:
    model, group, syncs, held = trained_model(), dist.group.WORLD, {}, {}
    state = {name: parameter.data for name, parameter in model.named_parameters()}
    source = from_tensors({} if rank else state, model.config, group=group)
    for name, form in FORMATS.items():
        shard = load_shard(root / form if form else granite(), Layout(), rank=0, packed=True) if rank else None
        held[name] = sum(tensor.nbytes for tensor in shard.tensors.values()) if rank else 1
        syncs[name] = WeightSync(shard, source, group=group)

    def bare() -> None:
        for work in [(dist.irecv if rank else dist.isend)(tensor, 1 - rank) for tensor in state.values()]:
            work.wait()

    def row(name: str, values: str) -> tuple[str, ...]:
        peak = on_any_rank(measure(syncs[name].run).peak_bytes)
        best = best_seconds({"bare": bare, "sync": syncs[name].run}, ROUNDS)
        share = on_any_rank(syncs[name].run().bytes_received / held[name])
        times = f"{best['sync']:.2f} s", f"{best['bare']:.2f} s", f"{best['sync'] / best['bare']:.2f}x"
        return f"Into {name}", values, *times, f"{share:.3f}x", f"{peak / MIB:.0f} MiB"

    rows = [row(name, "Original") for name in FORMATS]
    for name in ("int4", "FP8"):
        if rank == 0:
            tune(model, root / FORMATS[name])
        rows.append(row(name, "Tuned"))
    before = counter("status", "VmRSS")
    for _ in range(RUNS_FOR_MEMORY):
        syncs["FP8"].run()
    growth = on_any_rank(counter("status", "VmRSS") - before) / 1024
    titles = "Values", "Time", "A bare send", "Ratio", "Received, of what is held", "Extra memory"
    grown = f"Over {RUNS_FOR_MEMORY} more runs into FP8, memory grew by {growth:.1f} MiB."
    return f"{table(('One trainer to one server', *titles), rows)}\n\n{grown}"


def trained_model() -> torch.nn.Module:
    """Its memory has huge pages, as a shard's has."""
    return from_pretrained(granite(), dtype=torch.bfloat16, device="cpu")


def tune(model: torch.nn.Module, release: Path) -> None:
    """Give the model a release's values, and move each by about 1% of their size. A sync then dithers them."""
    load_into(model, release)
    noise = torch.randn(max(map(torch.numel, model.parameters())), dtype=torch.bfloat16)
    for parameter in model.parameters():
        values = parameter.data.view(-1)
        values.add_(noise[: len(values)], alpha=float(values[:MIB].std()) / 100)


def gathered_and_broadcast(state: Mapping[str, torch.Tensor], shapes: Mapping[str, torch.Size], shard) -> None:
    """Each server gets every weight whole, and quantizes only its own slices."""
    scheme = weight_only_scheme(4, 128)
    for name, shape in shapes.items():
        whole = state[name].full_tensor() if state else torch.empty(shape, dtype=torch.bfloat16)
        dist.broadcast(whole, 0)
        if shard is None:
            continue
        module, _, leaf = name.rpartition(".")
        matrices = {name.replace("router.", "router.layer."): whole}
        if whole.ndim == 3:
            roles = leaf.removesuffix("_proj").split("_")
            cuts = (
                (e, *pair)
                for e in shard.experts[module]
                for pair in zip(roles, whole[e].chunk(len(roles)), strict=True)
            )
            matrices = {f"{module}.{expert}.{role}_proj.weight": matrix for expert, role, matrix in cuts}
        for key, matrix in matrices.items():
            own = matrix[tuple(slice(run.start, run.stop) for (run,) in shard.regions[key])]
            for part, values in ({"weight": own} if key in shard.tensors else quantize(own, scheme)).items():
                shard.tensors[key.removesuffix("weight") + part].copy_(values)


def two_to_two(rank: int, root: Path) -> str:
    mesh, shard, state, model = DeviceMesh("cpu", [0, 1]), None, {}, trained_model()
    shapes, config = {name: parameter.shape for name, parameter in model.named_parameters()}, model.config
    if rank < 2:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        state = model.state_dict()
    else:
        shard = load_shard(root / "w4a16", Layout(tp=2, ep=2), rank=rank - 2, packed=True)
    del model
    sync = WeightSync(shard, from_tensors(state, config, group=dist.group.WORLD), group=dist.group.WORLD)
    usual = "Gathering, broadcasting, and compressed-tensors"
    best = best_seconds({"`WeightSync`": sync.run, usual: partial(gathered_and_broadcast, state, shapes, shard)}, 2)
    rows = ((name, f"{seconds:.2f} s", f"{seconds / min(best.values()):.1f}x") for name, seconds in best.items())
    return table(("Two FSDP2 ranks to `tp=2, ep=2`, at int4", "Time", "Ratio"), rows)


def _rank(rank: int, size: int, section: Callable[[int, Path], str], root: Path, scratch: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=size)
    if (text := section(rank, root)) and rank == 0:
        print(text, end="\n\n", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else "build/benchmark/sync")
    for form in (preset for preset in FORMATS.values() if preset and not (root / preset).exists()):
        with warnings.catch_warnings(action="ignore"):
            export_checkpoint(granite(), root / form, form)
    for size, section in ((2, one_to_one), (4, two_to_two)):
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(_rank, (size, section, root, scratch), nprocs=size)
