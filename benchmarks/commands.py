"""The speed of `shardload diff` and `shardload plan`: python benchmarks/commands.py [FOLDER for the checkpoints]"""

import io
import json
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from making import bf16, checkpoint_of
from measuring import MIB, best_runs, table, touch_free_memory
from safetensors.torch import save_file
from sparse import write_sparse

from shardload import Layout, export_checkpoint, load_shard
from shardload.cli.main import main


def diff(*folders: Path) -> None:
    with redirect_stdout(io.StringIO()) as printed:
        main(["diff", *map(str, folders), "--json"])
    assert json.loads(printed.getvalue())["compared"]


def load_both(*folders: Path) -> list:
    return [load_shard(folder, Layout()) for folder in folders]


def one_huge_weight(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    save_file({"lm_head.weight": bf16(163840, 7168)}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


def compare(root: Path) -> str:
    packed, dense = checkpoint_of("4-bit", root), root / "decoded"
    export_checkpoint(packed, dense, "bf16", overwrite=True)
    cases = {
        "bf16 and itself": (dense, dense),
        "4-bit and its bf16 export": (packed, dense),
        "4-bit and block FP8": (packed, checkpoint_of("block FP8", root)),
        "GPTQ and bf16": (checkpoint_of("GPTQ", root), dense),
        "One bf16 weight of 2.2 GiB, and itself": (one_huge_weight(root / "huge"),) * 2,
    }
    rows = []
    for name, folders in cases.items():
        work = {"diff": partial(diff, *folders), "load": partial(load_both, *folders)}
        ours, theirs = best_runs(work, 5, partial(touch_free_memory, 5200 * MIB)).values()
        times = f"{ours.seconds:.2f} s", f"{theirs.seconds:.2f} s", f"{ours.seconds / theirs.seconds:.1f}x"
        rows.append((name, *times, f"{ours.peak_bytes / MIB:.0f} MiB", f"{theirs.peak_bytes / MIB:.0f} MiB"))
    return table(("A and B", "`diff`", "Loading both", "Ratio", "Peak of `diff`", "Peak of loading both"), rows)


def plan(folder: Path, flags: str) -> None:
    command = [sys.executable, "-m", "shardload", "plan", folder, *flags.split()]
    assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode in (0, 1)


def import_torch() -> None:
    """The collector is paused, as it is for the command."""
    subprocess.run([sys.executable, "-c", "import gc; gc.disable(); import torch"], check=True)


def planning(folder: Path) -> str:
    one, search = "--tp 8 --ep 64", "--ranks 16 --memory 80GB"
    cases = (one, f"{one} --as-model", f"{search} --packed", search, "--ranks 1024")
    work = {"Importing torch alone": import_torch} | {f"`{flags}`": partial(plan, folder, flags) for flags in cases}
    runs = best_runs(work, 3)
    bare = runs["Importing torch alone"].seconds
    rows = ((name, f"{run.seconds:.1f} s", f"{run.seconds / bare:.2f}x") for name, run in runs.items())
    return table(("`shardload plan` with", "Time", "Against the import"), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        root = Path(sys.argv[1] if sys.argv[1:] else name)
        print(compare(root), planning(write_sparse(root / "sparse")), sep="\n\n")
