"""Seeded fuzzing: python -m tests.fuzzing TARGET [--seed N] (--cases N | --seconds N)

Case number N of a target is always the same, so `--seed N --cases 1` repeats a failure.
"""

import argparse
import itertools
import random
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

from tests.fuzzing import sanitizers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", choices=("header", "index", "config", "manifest", "columns", "kernel", "store"))
parser.add_argument("--seed", type=int, default=0)
length = parser.add_mutually_exclusive_group(required=True)
length.add_argument("--cases", type=int)
length.add_argument("--seconds", type=float)
args = parser.parse_args()

if package := {"columns": "storage", "kernel": "kernels", "store": "stores"}.get(args.target):
    sanitizers.use_sanitized(package)

import torch  # noqa: E402

from shardload import ShardloadError  # noqa: E402
from tests.fuzzing import columns, kernel, parsers, store  # noqa: E402

torch.set_num_threads(1)
warnings.simplefilter("ignore")
case = {"columns": columns.case, "kernel": kernel.case, "store": store.case}.get(args.target) or getattr(
    parsers, args.target
)
outcomes, started = Counter(), time.monotonic()
for seed in itertools.islice(itertools.count(args.seed), args.cases):
    if args.seconds and time.monotonic() - started > args.seconds:
        break
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcomes[case(random.Random(seed), Path(folder))] += 1
        except ShardloadError:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"In case {seed} of {args.target}.")
            raise
print(f"{args.target}: {dict(sorted(outcomes.items()))}")
