"""Show that a refactoring changed nothing: python -m tests.replay FILE [PATTERN]

The first run writes FILE, with a digest of the reads and jobs of each reference checkpoint's loads, and of the bytes of
its exports and syncs. Later runs compare with it. PATTERN is a regex that selects checkpoints.
"""

import json
import re
import sys
import warnings
from pathlib import Path

import torch

from shardload import Layout, WeightSync, from_tensors, load_shard, open_checkpoint, plan_shard
from shardload.core.compile import compile_copies
from shardload.sharding.plan import contents_of
from tests.support import recording
from tests.support.making import MORE, REFERENCES

EXPORTS = ("bf16", "fp8_pc_pt", "fp8_block", "w3a16")


def program_of(checkpoint, layout, options):
    plan = plan_shard(checkpoint, layout, layout.world_size - 1, **options)
    program = compile_copies(contents_of(plan).copies)
    tables = [program.prologue, *(table for batch in program.batches for table in (batch.reads, batch.jobs))]
    return recording.digest([list(plan.tensors), plan.replicated, [table.tolist() for table in tables]])


def synced(checkpoint):
    weights = {name: checkpoint.read(name) for name in checkpoint.weights}
    config = load_shard(checkpoint, Layout()).config
    shard = load_shard(checkpoint, Layout(ep=2), rank=1, packed=True)
    WeightSync(shard, from_tensors(weights, config)).run()
    return recording.digest(recording.bits_of(shard.tensors))


def record_of(path):
    checkpoint, record = open_checkpoint(path), {}
    for case, (layout, options) in recording.load_cases(checkpoint).items():
        record[case] = recording.outcome(program_of, checkpoint, layout, options)
    for preset in EXPORTS:
        record[preset] = recording.outcome(recording.export, checkpoint, preset, recording.PRESETS[preset])
    record["like itself"] = recording.outcome(recording.export, checkpoint, checkpoint, {})
    record["sync"] = recording.outcome(synced, checkpoint)
    return record


def main(file, pattern=""):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    records = {name: record_of(path) for name, path in (REFERENCES | MORE).items() if re.search(pattern, name)}
    if not Path(file).exists():
        Path(file).write_text(json.dumps(records))
        return 0
    before = json.loads(Path(file).read_text())
    changed = [
        f"{name}: {case}" for name in records for case in records[name] if records[name][case] != before[name][case]
    ]
    print(*changed, f"{len(changed)} of {sum(map(len, records.values()))} records changed.", sep="\n")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
