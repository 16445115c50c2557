"""Record what the first release does, for test_released.py to compare with. It uses only public names.

To add cases, run this file with that release installed. It rewrites the results of the
checkpoints that it finds and keeps the others. It never writes a stored snapshot again.
"""

import hashlib
import io
import json
import os
import re
import runpy
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from shardload import Layout, ShardloadError, export_checkpoint, load_shard, open_checkpoint, plan_shard, save_snapshot

STORED = Path(__file__).parents[1] / "stored"
RESULTS, SNAPSHOTS = STORED / "results-1.json", STORED / "snapshots-1"
_FOLDERS = [STORED.with_name("checkpoints"), os.environ.get("SHARDLOAD_REFERENCE_CHECKPOINTS")]
SOURCES = {path.name: path for folder in filter(None, _FOLDERS) for path in Path(folder).iterdir() if path.is_dir()}

STACKED, PACKED, REGRID = {"stack_experts": True}, {"packed": True}, {"packed": True, "regrid": True}
RULES = {"*.self_attn": "replicate", "lm_head": "rowwise"}
PRESETS = {
    "bf16": {},
    "fp8_pc_pt": {},
    "fp8_dynamic": {"ignore": ["*.self_attn"]},
    "fp8_block": {"max_file_bytes": 100_000},
    "w2a16": {"group_size": 16},
    "w3a16": {"group_size": 32, "symmetric": False, "include": ["*lm_head"]},
    "w4a16": {"group_size": 16},
    "w5a16": {"group_size": -1, "symmetric": False},
    "w6a16": {"group_size": 64},
    "w7a16": {"group_size": -1},
    "w8a16": {"group_size": 32},
}
# The source, the layout and the options of each stored snapshot. A source in a tuple is first exported to that preset.
SAVED = {
    "dense": (
        "modelopt-gptoss-fp8_pc_pt",
        Layout(tp=2, pp=2, align=8, vocab_multiple=16, stage_layers=[1, 1], rules={"*.self_attn": "replicate"}),
        {},
    ),
    "dense-stacked": (
        "modelopt-gptoss-fp8_pc_pt",
        Layout(ep=2, expert_map={0: [[3, 0, 3], [1, 2]]}),
        STACKED | {"dtype": torch.float16},
    ),
    "awq": ("awq-qwen3_moe-w4-g32-asym", Layout(tp=2), PACKED | STACKED),
    "ct-g_idx": ("ct-qwen3_moe-w4a16-g32-asym-gidx-old", Layout(tp=2), PACKED),
    "ct-nvfp4": ("ct-qwen3_moe-nvfp4", Layout(tp=2, align="group"), PACKED | STACKED),
    "ct-padded-head": (("modelopt-gptoss-fp8_pc_pt", "w3a16"), Layout(tp=2, ep=2, vocab_multiple=16), PACKED),
    "ct-word-aligned": ("ct-qwen3_moe-w3a16-g32-asym-aligned-old", Layout(tp=4), REGRID),
    "fp8": (("modelopt-gptoss-fp8_pc_pt", "fp8_block"), Layout(tp=2), REGRID),
    "gptq": ("gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel", Layout(tp=4), REGRID | STACKED),
    "gptq-g_idx": ("gptq-qwen3_moe-w4-g32-sym-descact", Layout(tp=2), PACKED),
    "modelopt-fp8": ("modelopt-gptoss-fp8_pc_pt", Layout(tp=2, ep=2, expert_map=[[2, 0, 3, 2, 1], []]), PACKED),
    "modelopt-int8": ("modelopt-qwen3moe-int8_sq", Layout(tp=2), PACKED),
    "modelopt-nvfp4": ("modelopt-llama4-nvfp4", Layout(tp=2), PACKED | STACKED),
    "mxfp4": ("mxfp4-gptoss", Layout(tp=2, align="group"), PACKED | STACKED),
}
_COMMANDS = {
    "inspect": [],
    "check": ["--deep"],
    "plan": ["--tp=2", "--ep=2"],
    "load": ["--tp=2", "--rank=1", "--verify", "--device=cpu"],
    "export": ["exported", "--format=fp8_dynamic"],
}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:6]


def _bits(tensor):
    return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy()).hexdigest()


def _specs(tensors):
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def bits_of(tensors):
    return [_specs(tensors), {name: _bits(tensor) for name, tensor in tensors.items()}]


def _regions(regions):
    return [(name, [[(run.start, run.stop) for run in runs] for runs in region]) for name, region in regions.items()]


def _shard_aspects(shard):
    return {
        "names": list(shard.tensors),
        "shapes": _specs(shard.tensors),
        "bytes": {name: _bits(tensor) for name, tensor in shard.tensors.items()},
        "regions": _regions(shard.regions),
        "experts": dict(shard.experts),
        "replicated": shard.report.replicated,
        "config": shard.config,
        "decode": bits_of({name: shard.decode(name) for name in shard.regions}),
    }


def summary(shards):
    """Return one digest for each aspect of these ranks' shards, and the bytes that each rank read."""
    aspects, read = defaultdict(list), []
    for shard in shards:
        read.append(shard.report.bytes_read)
        for aspect, value in _shard_aspects(shard).items():
            aspects[aspect].append(value)
    return {aspect: digest(values) for aspect, values in aspects.items()} | {"bytes_read": read}


def shards_of(source, layout, options):
    return [load_shard(source, layout, rank=rank, **options) for rank in range(layout.world_size)]


def _load(checkpoint, layout, options):
    """Summarize all ranks' shards and the last rank's plan, whose `bytes_read` comes last."""
    shards = shards_of(checkpoint, layout, options)
    plan = plan_shard(checkpoint, layout, layout.world_size - 1, **options)
    planned = [list(plan.tensors), _specs(plan.tensors), _regions(plan.regions), dict(plan.experts), plan.replicated]
    result = summary(shards) | {"plan": digest([*planned, plan.bytes_resident, plan.position])}
    result["bytes_read"].append(plan.bytes_read)
    return result


def load_cases(checkpoint):
    experts = max(map(len, plan_shard(checkpoint, Layout(), 0).experts.values()), default=1)
    # Out of order, with a repeated expert and an empty rank.
    mapped = Layout(ep=3, expert_map=[[*reversed(range(1, experts)), experts - 1], [], [0]])
    return {
        "whole float32": (Layout(), {"dtype": torch.float32}),
        "whole packed": (Layout(), PACKED),
        "tp2 packed": (Layout(tp=2), PACKED),
        "tp2 rules": (Layout(tp=2, rules=RULES), {}),
        "tp2 ep2 pp2 vocab": (Layout(tp=2, ep=2, pp=2, vocab_multiple=96), {}),
        "tp2 align24 stacked float16": (Layout(tp=2, align=24), STACKED | {"dtype": torch.float16}),
        "tp2 group vocab packed stacked": (Layout(tp=2, align="group", vocab_multiple=96), PACKED | STACKED),
        "tp4 ep2 regrid": (Layout(tp=4, ep=2), REGRID),
        "tp3": (Layout(tp=3), {}),
        "etp3": (Layout(etp=3), {}),
        "etp3 packed": (Layout(etp=3), PACKED),
        "ep2 etp3 regrid stacked": (Layout(ep=2, etp=3), REGRID | STACKED),
        "map stacked": (mapped, STACKED),
        "map packed stacked": (mapped, PACKED | STACKED),
    }


def outcome(observe, *arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            return observe(*arguments)
    except ShardloadError as error:
        return {"error": type(error).__name__}


def loads(name):
    """Return the outcome of each way to open, read and load a checkpoint."""
    checkpoint = open_checkpoint(SOURCES[name])
    weights, streamed = checkpoint.weights, dict(checkpoint.stream())
    opened = {
        "config": checkpoint.config,
        "weights": [
            (key, weight.shape, weight.format, weight.shape_source, weight.authority) for key, weight in weights.items()
        ],
        "read": bits_of({key: checkpoint.read(key) for key in weights}),
        "stream": [list(streamed), bits_of(streamed)],
    }
    cases = {case: outcome(_load, checkpoint, *request) for case, request in load_cases(checkpoint).items()}
    return {"open": {aspect: digest(value) for aspect, value in opened.items()}} | cases


def _tensors_in(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def export(source, format, options):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "exported")
        report = export_checkpoint(source, folder, format, **options)
        tensors = _tensors_in(folder)
        aspects = {
            "shapes": _specs(tensors),
            "bytes": {name: _bits(tensor) for name, tensor in tensors.items()},
            "json": {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")},
            "report": [report.source_bytes, report.bytes_written, report.files, sorted(report.errors)],
        }
    return {aspect: digest(value) for aspect, value in aspects.items()}


def llama4_qkv(source):
    """The release quantized these modules by default, and engines then misread them."""
    names = (name.removesuffix(".weight") for name in source.weights if "vision" not in name)
    return [name for name in names if re.search(r"\.[qkv]_proj$", name)]


def exports(name, **for_presets):
    """Return the outcome of exporting a checkpoint to each preset, and like itself."""
    source, cases = open_checkpoint(SOURCES[name]), {}
    for preset, options in PRESETS.items():
        include = [*options.get("include", ()), *(llama4_qkv(source) if "llama4" in name and preset != "bf16" else ())]
        if source.model_config.type == "gpt_oss" and preset != "bf16":
            include.append("*.experts")  # the release quantized them by default too, though nothing else reads them
        cases[preset] = outcome(export, source, preset, options | for_presets | {"include": include})
    return cases | {"like itself": outcome(export, source, source, {})}


def _types_in(value, path):
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else (("*", member) for member in value):
            yield from _types_in(member, f"{path}.{key if key.isidentifier() else '*'}")
    yield path, type(value).__name__


def command_keys():
    """Return the type of each key in the commands' JSON. A `*` stands for a list's items, or for weights' names."""
    found = {}
    for command, flags in _COMMANDS.items():
        argv = ["shardload", command, str(SOURCES["ct-glm_moe_dsa-w3a16-g32-asym"]), *flags, "--json"]
        with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(io.StringIO()) as output:
            with patch.object(sys, "argv", argv), suppress(SystemExit):
                runpy.run_module("shardload", run_name="__main__")
            found.update(_types_in(json.loads(output.getvalue()), command))
    return found


def _cut_down(source, folder, layers):
    """Keep the first layers, 21 words, no tower, and two experts if they are stored one by one."""
    config, tensors = json.loads((source / "config.json").read_text()), _tensors_in(source)
    text = config.get("text_config", config)
    text.update(num_hidden_layers=layers, vocab_size=21)
    rows = {"embed_tokens.weight": 21, "lm_head.weight": 21}
    if any(".experts.0." in name for name in tensors):
        text.update({key: 2 for key in ("num_experts", "num_local_experts") if key in text})
        rows["mlp.gate.weight"] = 2
    unwanted = re.compile(rf"vision|projector|layers\.[{layers}-9]|experts\.[2-9]")
    kept = {name: tensor for name, tensor in tensors.items() if not unwanted.search(name)}
    kept |= {name: kept[name][:count] for name in kept for end, count in rows.items() if name.endswith(end)}
    folder.mkdir()
    save_file(kept, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for path in source.glob("hf_quant_config.json"):
        (folder / path.name).write_bytes(path.read_bytes())


def _save(name, source, layout, options):
    source, preset = source if isinstance(source, tuple) else (source, None)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "source")
        _cut_down(SOURCES[source], folder, layout.pp)
        if preset:
            export_checkpoint(folder, folder := folder.with_name(preset), preset, **PRESETS[preset])
        shards = shards_of(folder, layout, options)
        save_snapshot(shards, SNAPSHOTS / name)
        assert summary(shards)["decode"] == summary(shards_of(SNAPSHOTS / name, layout, options))["decode"]


def _record():
    results = defaultdict(dict, json.loads(RESULTS.read_text()) if RESULTS.exists() else {})
    results["commands"] = command_keys()
    for name, (source, layout, options) in SAVED.items():
        if not (SNAPSHOTS / name).exists():
            _save(name, source, layout, options)
        results["snapshots"][name] = summary(shards_of(SNAPSHOTS / name, layout, options))
    for name in sorted(SOURCES):
        results[f"load {name}"], results[f"export {name}"] = loads(name), exports(name)
    sections = []
    for section, cases in results.items():
        lines = (f"{json.dumps(case)}:{json.dumps(result, separators=(',', ':'))}" for case, result in cases.items())
        sections.append(f'"{section}":{{\n' + ",\n".join(lines) + "}")
    RESULTS.write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    _record()
