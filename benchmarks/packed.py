"""The loads that servers do: packed 4-bit shards, against the floor and against the loop that every engine has."""

import json
import math
from functools import partial
from pathlib import Path

import torch
from floors import packed_floor
from measuring import MIB, best_runs, table, touch_free_memory, warm
from safetensors import safe_open

from shardload import Layout, load_shard, open_checkpoint
from shardload.core.memory import huge_buffer

LAYOUTS = (Layout(), Layout(tp=2), Layout(tp=8), Layout(tp=8, ep=8))
_GROUP = 128
_ALIGNMENT = 64


def plain_loop(folder: Path, layout: Layout, huge_bytes: int = 0) -> dict[str, torch.Tensor]:
    """Load rank 0's shard as engines do: map the file, `narrow` each tensor, and `copy_` it into a new one.

    With `huge_bytes`, the new ones are cut from that many bytes of huge pages, which no engine does.
    """
    memory, used = huge_buffer(huge_bytes), 0
    config, shard = json.loads((folder / "config.json").read_text()), {}
    repeat = _GROUP // math.gcd(_GROUP, config["moe_intermediate_size"] // layout.etp)
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name in file.offset_keys():
            module, _, part = name.rpartition(".")
            parts = layout.etp if ".experts." in name else layout.tp
            if ".experts." in name and int(name.split(".")[5]) >= config["num_experts"] // layout.ep:
                continue
            if module.endswith(("k_proj", "v_proj")):
                parts = min(parts, config["num_key_value_heads"])
            tensor, axis = file.get_tensor(name), int(module.endswith(("o_proj", "down_proj")))
            if part == "weight_shape":
                tensor = tensor.clone()
                tensor[axis] //= parts
            elif module.endswith(("_proj", "embed_tokens", "lm_head")):
                finer = repeat if part == "weight_scale" else 1
                length = tensor.shape[axis] * (finer if axis else 1) // parts
                tensor = tensor.narrow(axis, 0, -(-length // finer) if axis else length)
                tensor = tensor.repeat_interleave(finer, 1).narrow(axis, 0, length) if finer > 1 else tensor
            if huge_bytes:
                new = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=used).view(tensor.shape)
                used += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
            else:
                new = torch.empty(tensor.shape, dtype=tensor.dtype)
            shard[name] = new.copy_(tensor)
    return shard


def with_shardload(source, layout: Layout, **options) -> dict[str, torch.Tensor]:
    return load_shard(source, layout, rank=0, packed=True, regrid=True, **options).tensors


def against_the_plain_loop(folder: Path, rounds: int) -> str:
    warm(folder)
    rows = []
    for layout in LAYOUTS:
        ours, theirs = with_shardload(folder, layout), plain_loop(folder, layout)
        if ours.keys() != theirs.keys() or not all(torch.equal(ours[name], theirs[name]) for name in ours):
            raise SystemExit(f"{layout}: the plain loop disagrees")
        nbytes = sum(tensor.nbytes for tensor in ours.values())
        contenders = {
            "ours": partial(with_shardload, folder, layout),
            "plain": partial(plain_loop, folder, layout),
            "huge": partial(plain_loop, folder, layout, nbytes + _ALIGNMENT * len(ours)),
        }
        del ours, theirs
        ours, *others = best_runs(contenders, rounds, partial(touch_free_memory, nbytes)).values()
        row = [f"`{layout}`", f"{nbytes / MIB:.0f} MiB", f"{1000 * ours.seconds:.0f} ms"]
        for other in others:
            row += [f"{1000 * other.seconds:.0f} ms", f"{other.seconds / ours.seconds:.1f}x"]
        rows.append([*row, f"{max(0, ours.peak_bytes - nbytes) / MIB:.0f} MiB"])
    others = ("The plain loop", "Speed-up", "The loop into huge pages", "Speed-up")
    return table(("Rank 0 of", "Holds", "shardload", *others, "Peak above the result"), rows)


def against_the_floor(folder: Path, rounds: int) -> str:
    warm(folder)
    checkpoint, whole = open_checkpoint(folder), Layout()
    out = with_shardload(checkpoint, whole, stack_experts=True)
    runs = best_runs(
        {
            "The floor": partial(packed_floor, folder),
            "Whole": partial(with_shardload, folder, whole),
            "With stacked experts": partial(with_shardload, folder, whole, stack_experts=True),
            "The same again, into its own tensors": partial(with_shardload, folder, whole, stack_experts=True, out=out),
        },
        rounds,
        partial(touch_free_memory, sum(tensor.nbytes for tensor in out.values())),
    )
    floor = runs["The floor"].seconds
    rows = ((name, f"{1000 * run.seconds:.0f} ms", f"{run.seconds / floor:.2f}x") for name, run in runs.items())
    return table(("Packed 4-bit, one rank", "Time", "Against the floor"), rows)
