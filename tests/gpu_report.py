"""Runs the GPU tests, with pytest's output on stderr, and then prints one report in Markdown."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import torch

TESTS = ["tests/gpus", "tests/kernels/test_gpu.py"]
LIBRARIES = ["shardload", "torch", "triton", "transformers", "accelerate", "peft"]
SETTINGS = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "SHARDLOAD_KERNEL")
OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}
FAILURE_LINES, MOST_FAILURES = 25, 10


def printed_by(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() if shutil.which(command[0]) else ""


def machine():
    installed = {distribution.name: distribution.version for distribution in metadata.distributions()}
    facts = {
        "Commit": printed_by("git", "describe", "--always", "--dirty") or "unknown",
        "System": f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores",
        "Libraries": ", ".join(f"{name} {installed.get(name, 'missing')}" for name in LIBRARIES),
        "Settings": " ".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith(SETTINGS)),
        "GPUs": "simulated",
    }
    if torch.cuda.is_available():
        names = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
        driver = printed_by("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0")
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        facts["GPUs"] = ", ".join(f"{count} x {name}" for name, count in names.items())
        facts["CUDA"] = f"{torch.version.cuda}, driver {driver or 'unknown'}, NCCL {nccl}"
    return [f"- {name}: {text or 'none'}" for name, text in facts.items()]


def results(junit):
    """Return the report's lines for pytest's results."""
    counts, skips, failures = {}, Counter(), []
    for case in ElementTree.parse(junit).iter("testcase"):
        verdict = next((child for child in case if child.tag in OUTCOMES), None)
        outcome = "passed" if verdict is None else OUTCOMES[verdict.tag]
        counts.setdefault(case.get("classname") or case.get("name"), Counter())[outcome] += 1
        if outcome == "skipped":
            skips[verdict.get("message")] += 1
        elif outcome == "failed":
            failures.append((f"{case.get('classname')}::{case.get('name')}", verdict.text or ""))
    lines = ["| Tests | Passed | Failed | Skipped |", "|---|---|---|---|"]
    lines += [f"| {name} | {of['passed']} | {of['failed']} | {of['skipped']} |" for name, of in sorted(counts.items())]
    lines += ["", *(f"- Skipped {count}: {reason}" for reason, count in skips.most_common())]
    lines += [f"- Failed: `{name}`" for name, _ in failures]
    for name, text in failures[:MOST_FAILURES]:
        lines += ["", f"`{name}`", "````", *text.splitlines()[-FAILURE_LINES:], "````"]
    return lines


def main():
    parser = argparse.ArgumentParser("tests/gpu.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("--simulated", action="store_true", help="use the simulator if torch sees no GPU")
    options, for_pytest = parser.parse_known_args()
    if not (options.simulated or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU. Install a CUDA build, or pass --simulated.")
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--numprocesses=auto", "--maxprocesses=4"]
        status = subprocess.run([*command, f"--junitxml={junit}", *TESTS, *for_pytest], stdout=sys.stderr).returncode
        lines = results(junit) if junit.exists() else []
    print(f"### shardload's GPU tests {'failed' if status else 'passed'}", "", *machine(), "", *lines, sep="\n")
    sys.exit(status)


if __name__ == "__main__":
    main()
