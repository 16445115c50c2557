"""Planning at full size, and fetching over a slow link: python benchmarks/scale.py"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from exchanging import exchange_planning
from measuring import MIB, best_runs, table
from sparse import write_sparse

from shardload import Layout, load_shard, open_checkpoint, plan_shard
from shardload.collector import collector_paused
from shardload.core.compile import compile_copies
from shardload.sharding.plan import contents_of
from shardload.storage import fetching

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.making import write_moe
from tests.support.servers import web_server

LAYOUTS = [Layout(tp=8), Layout(tp=8, ep=8), Layout(tp=8, ep=64)]
FORMS = {"dense": {}, "stacked": {"stack_experts": True}, "packed": {"packed": True, "regrid": True}}


@collector_paused()
def bare_json(folder: Path) -> list:
    parsed = [json.loads((folder / "model.safetensors.index.json").read_bytes())]
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            parsed.append(json.loads(file.read(int.from_bytes(file.read(8), "little"))))
    return parsed


def open_and_plan(folder: Path, layout: Layout, **options):
    checkpoint = open_checkpoint(folder)
    return checkpoint, plan_shard(checkpoint, layout, 0, **options)


def planning(full: Path) -> str:
    work = {"json.loads of the headers and index": partial(bare_json, full)}
    work |= {
        f"`{layout}`, {form}": partial(open_and_plan, full, layout, **options)
        for layout in LAYOUTS
        for form, options in FORMS.items()
    }
    runs = best_runs(work, rounds=4)
    bare = next(iter(runs.values())).seconds
    rows = [
        (name, f"{run.seconds:.2f} s", f"{run.seconds / bare:.2f}x", f"{run.peak_bytes / MIB:.0f} MiB")
        for name, run in runs.items()
    ]
    return table(("Opening, and planning one rank", "Time", "Against json.loads", "Peak memory"), rows)


def projection(full: Path) -> str:
    """From the plans of ranks spread over the job. Ranks of one stage differ by at most one expert."""
    checkpoint, rows = open_checkpoint(full), []
    for layout in (Layout(tp=8, ep=128), Layout(tp=8, ep=64, etp=2), Layout(tp=8, ep=128, pp=8)):
        nbytes = requests = 0
        for stage in range(layout.pp):
            plan = plan_shard(checkpoint, layout, stage * layout.world_size // layout.pp)
            program = compile_copies(contents_of(plan).copies, batch_bytes=fetching.REQUEST_BYTES)
            nbytes += program.bytes_read / layout.pp
            requests += sum(len(batch.reads) for batch in program.batches) / layout.pp
        rows.append(
            (
                f"`{layout}`",
                f"{nbytes / 1e9:.1f} GB",
                f"{requests:,.0f}",
                f"{1024 * nbytes / 1e12:.1f} TB",
                f"{1024 * requests / 1e6:.1f} million",
            )
        )
    return table(("Layout", "Bytes a rank", "Requests a rank", "Bytes, 1,024 ranks", "Requests, 1,024 ranks"), rows)


def slow_link(folder: Path) -> str:
    def load(at_once: int) -> None:
        with mock.patch.object(fetching, "REQUESTS_AT_ONCE", at_once):
            load_shard(f"{server.url}/files", Layout(tp=2), rank=0)

    with web_server(write_moe(folder, num_experts=32, hidden_size=512, moe_intermediate_size=256)) as server:
        server.delay = 0.02
        runs = best_runs({f"{count} at a time": partial(load, count) for count in (fetching.REQUESTS_AT_ONCE, 1)}, 3)
    best = min(runs.values()).seconds
    return table(
        ("Requests", "Time", "Ratio"),
        ((name, f"{run.seconds:.2f} s", f"{run.seconds / best:.1f}x") for name, run in runs.items()),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        full = write_sparse(root / "full")
        print(f"{sum(path.stat().st_size for path in full.iterdir()) / 1e9:.0f} GB\n")
        print(planning(full), exchange_planning(full, Layout(tp=8, ep=128)), sep="\n\n", end="\n\n")
        print(projection(full), slow_link(root / "moe"), sep="\n\n")
