"""Granite 3.1 1B-A400M: quantizing and exporting it, and its experts kept packed.

python benchmarks/granite.py [FOLDER]
"""

import os
import shutil
import sys
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

import torch
import torch.distributed as dist
from making import granite
from measuring import MIB, best_runs, measure, table, write_and_sync
from msgspec.structs import replace
from quantizing import save_quantized, weight_only_scheme
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoTokenizer

import shardload
from shardload.collector import collector_paused
from shardload.quantize.fitting import Fitting, Given
from shardload.quantize.scales import Quantizer
from shardload.quantize.tile_job import TileJob
from shardload.quantize.tuning import band_rows

RANKS, PROMPT = 2, "The capital of France is"
STACKS = {"input_linear.weight": ("gate_proj", "up_proj"), "output_linear.weight": ("down_proj",)}


def per_expert_weights():
    with safe_open(granite() / "model.safetensors", "pt") as file:
        for name in file.offset_keys():
            prefix, _, stack = name.partition(".block_sparse_moe.")
            if stack not in STACKS:
                yield name, file.get_tensor(name)
                continue
            for expert, fused in enumerate(file.get_tensor(name)):
                for projection, weight in zip(STACKS[stack], fused.chunk(len(STACKS[stack])), strict=True):
                    yield f"{prefix}.block_sparse_moe.experts.{expert}.{projection}.weight", weight


def export_row(rank: int, bits: int, folder: Path) -> tuple[str, ...]:
    """The contenders take turns. The library runs on the first rank alone, with all cores."""
    runs, reports = defaultdict(list), []

    def ours(searches: bool | None) -> None:
        options = {"search_scales": searches, "group": dist.group.WORLD}
        reports.append(shardload.export_checkpoint(source, folder, f"w{bits}a16", **options))

    def theirs() -> None:
        if rank == 0:
            torch.set_num_threads(len(os.sched_getaffinity(0)))
            save_quantized(folder, {}, per_expert_weights(), weight_only_scheme(bits, 128))
            torch.set_num_threads(1)

    def disk() -> None:
        write_and_sync(folder / str(rank), reports[0].bytes_written // RANKS)

    source = granite()
    contenders = {"plain": partial(ours, False), "theirs": theirs, "disk": disk, "default": partial(ours, None)}
    for name in ("plain", "theirs", "disk", "default", "plain", "theirs", "disk", "plain"):
        with collector_paused():
            dist.barrier()
            run = measure(contenders[name])
        dist.all_reduce(worst := torch.tensor(run[:2]), dist.ReduceOp.MAX)
        runs[name].append(worst.tolist())
        if rank == 0:
            shutil.rmtree(folder)
            os.sync()
    best = {name: min(runs[name])[0] for name in ("default", "plain", "theirs", "disk")}
    peak = max(peak for name in ("plain", "default") for _, peak in runs[name])
    times = (f"{seconds:.1f} s" for seconds in best.values())
    return f"`w{bits}a16`", *times, f"{best['theirs'] / best['plain']:.1f}x", f"{peak / MIB:.0f} MiB"


def print_export_speed(rank: int, root: Path, scratch: str) -> None:
    """All times leave out imports. Ours include syncing the files to disk, and the library's do not."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=RANKS)
    rows = [export_row(rank, bits, root / "export") for bits in (8, 4, 3)]
    titles = "By default", "Without the search", "compressed-tensors", "The disk alone", "Speed", "Peak a rank"
    if rank == 0:
        print(table(("Format", *titles), rows), end="\n\n", flush=True)
    dist.destroy_process_group()


def quantizer_speed(root: Path) -> str:
    """On one core, from some experts' weights in memory, in the tiles that an export works on."""
    experts = (weight for name, weight in per_expert_weights() if ".experts." in name and weight.shape[1] == 1024)
    originals, threads = torch.cat(list(islice(experts, 128))).split(2048), torch.get_num_threads()
    name, contenders = "model.layers.0.mlp.up_proj.weight", {}

    def run_jobs(tiles, quantizer: Quantizer, references) -> None:
        for tile, reference in zip(tiles, references, strict=False):
            job = TileJob(tile, quantizer, Given(band=band_rows(1024)), {})
            job.run(reference, None, adds_sums=reference is None)

    def search(quantizer: Quantizer) -> None:
        for tile in originals:
            Fitting(tile, quantizer, Given(), {}).quantize()

    for form in ("w4a16", "fp8_dynamic", "fp8_block"):
        source = shardload.from_tensors({name: torch.cat(originals)}, {"dtype": "bfloat16"})
        shardload.export_checkpoint(source, root / "tiles", form, overwrite=True)
        release = shardload.open_checkpoint(root / "tiles")
        encoding, decoded = release.weights[name].encoding, release.read(name)
        tuned = (decoded + torch.randn_like(decoded) * decoded.float().std() / 100).split(2048)
        scales = load_file(root / "tiles/model.safetensors")[release.weights[name].parts[encoding.fields[1].part].name]
        references = scales[None].chunk(len(originals), 1)
        new = Quantizer(encoding, torch.bfloat16)
        like = replace(new, has_reference=True, dithers=True)
        contenders[form] = [
            partial(run_jobs, originals, new, repeat(None)),
            partial(search, replace(new, search=True)),
            partial(run_jobs, originals, like, references),
            partial(run_jobs, tuned, like, references),
        ]
    torch.set_num_threads(1)
    nbytes, rows = sum(tile.nbytes for tile in originals), []
    for form, ways in contenders.items():
        runs = best_runs(dict(enumerate(ways)), rounds=5).values()
        rows.append((f"`{form}`", *(f"{nbytes / run.seconds / 1e9:.1f}" for run in runs)))
    torch.set_num_threads(threads)
    return table(("GB/s of bf16", "New scales", "Searched", "The original, like it", "Tuned, like it"), rows)


@torch.no_grad()
def packed_against_dense(folder: Path) -> str:
    shardload.export_checkpoint(granite(), folder, "w4a16", overwrite=True)
    models = {
        name: shardload.from_pretrained(folder, device="cpu", packed=name == "packed") for name in ("dense", "packed")
    }
    prompt, count = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt"), 32
    logits = {name: model(**prompt).logits for name, model in models.items()}
    sizes = {
        name: sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
        for name, model in models.items()
    }
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    runs = best_runs({name: partial(model.generate, **prompt, **options) for name, model in models.items()}, rounds=3)
    rows = (
        (
            name,
            f"{sizes[name] / MIB:.0f} MiB",
            f"{sizes[name] / sizes['dense']:.1%}",
            f"{count / runs[name].seconds:.1f}",
            float((logits[name] - logits["dense"]).abs().max()),
        )
        for name in models
    )
    return table(("Experts", "Tensors", "Share", "Tokens a second", "Largest difference in logits"), rows)


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else "build/benchmark/granite")
    print(quantizer_speed(root), end="\n\n", flush=True)
    shutil.rmtree(root / "export", ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(print_export_speed, (root, scratch), nprocs=RANKS)
    print(packed_against_dense(root / "w4a16"))
