"""examples/grpo.py against a bfloat16 server and an int4 one: the rewards, and how far each is from the trainer.

.venv/vllm/bin/python benchmarks/grpo_curves.py [--steps 20] [--seeds 1]

The release's weights lie on bfloat16's grid, so a bfloat16 server rounds their first small steps away. That would
flatter int4. So that server also gets a trainer whose weights are spread between the grid's points, as in a long run.

It needs vLLM and TRL. tests/engines/vllm/setup.sh makes that environment for a CPU.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import torch
from measuring import table
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[1] / "examples" / "grpo.py"
METRICS = {"Reward": "reward", "Gap in log-probability": "sampling/sampling_logp_difference/mean"}
STEPS_IN_A_ROW = 5
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_HOST_IP": "127.0.0.1"}

Step = dict[str, float]


@torch.no_grad()
def write_spread(folder: Path) -> None:
    """Write the model in float32, with each weight at a random place among the values that round to it."""
    model, generator = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        torch.Generator().manual_seed(0),
    )
    for weight in model.parameters():
        offsets = torch.randint(-0x7FFF, 0x8000, weight.shape, dtype=torch.int32, generator=generator)
        spread = (weight.view(torch.int32) + offsets * (weight != 0)).view(torch.float32)
        assert spread.bfloat16().equal(weight.bfloat16())
        weight.copy_(spread)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


@contextmanager
def served(folder: Path) -> Iterator[str]:
    """Yield the server's URL at once. The trainer waits for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("vllm")), "serve", str(folder), "--host", "127.0.0.1"]
    command += ["--port", str(port), "--enforce-eager", "--max-model-len", "64"]
    command += ["--weight-transfer-config", '{"backend": "shardload"}', "--logprobs-mode", "processed_logprobs"]
    environment = os.environ | QUIET | {"VLLM_SERVER_DEV_MODE": "1"}
    server = subprocess.Popen(command, env=environment, stdout=sys.stderr, start_new_session=True)
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)  # the group is the server's own
        server.wait()


def trained(model: str | Path, url: str, steps: int, seed: int, *flags: str) -> list[Step]:
    """Run the example, and return what TRL logged at each step."""
    with tempfile.TemporaryDirectory() as output:
        flags += ("--server", url, "--steps", str(steps), "--seed", str(seed), "--output", output)
        subprocess.run([sys.executable, EXAMPLE, model, *flags], env=os.environ | QUIET, stdout=sys.stderr, check=True)
        state = json.loads(Path(output, f"checkpoint-{steps}", "trainer_state.json").read_text())
    return [entry for entry in state["log_history"] if "reward" in entry]


def summary(runs: list[list[Step]], metric: str, steps: range) -> str:
    """Return the mean over the steps and the seeds, and the range of the seeds' own means."""
    means = [fmean(run[step][metric] for step in steps) for run in runs]
    return f"{fmean(means):.3f}" + (f" ({min(means):.3f} to {max(means):.3f})" if len(means) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()

    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        int4, bf16, spread = (Path(folder, name) for name in ("int4", "bf16", "spread"))
        shardload.export_checkpoint(MODEL, int4, "w4a16", group_size=32)
        shardload.export_checkpoint(MODEL, bf16, "bf16")
        write_spread(spread)
        contenders = {
            "int4": (MODEL, int4),
            "int4, untrained": (MODEL, int4, "--lr=0"),  # some steps have easier prompts than others
            "bf16, spread": (spread, bf16),
            "bf16": (MODEL, bf16),
        }
        for name, (model, checkpoint, *flags) in contenders.items():
            with served(checkpoint) as url:
                runs[name] = [trained(model, url, args.steps, seed, *flags) for seed in range(args.seeds)]

    all_steps = range(args.steps)
    spans = [all_steps[start : start + STEPS_IN_A_ROW] for start in all_steps[::STEPS_IN_A_ROW]]
    spans = [all_steps[:1], *spans, all_steps]
    for title, metric in METRICS.items():
        rows = [[name, *(summary(own, metric, steps) for steps in spans)] for name, own in runs.items()]
        print(
            table([title, "Step 1", *(f"{steps.start + 1} to {steps.stop}" for steps in spans[1:])], rows), end="\n\n"
        )


if __name__ == "__main__":
    main()
