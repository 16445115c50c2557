"""tests/gpu.sh prints one report, which says what ran, on what, and why a test failed."""

import pytest
import torch

from tests.support.running import run

FAILING = """
import pytest

def test_passes(): pass
def test_skips(): pytest.skip("needs 64 GPUs")
def test_fails(): assert "nccl" == "gloo"
"""


@pytest.mark.slow
def test_the_report_has_the_machine_the_counts_and_the_failures(tmp_path):
    (tmp_path / "test_made_up.py").write_text(FAILING)
    only_these = ["--ignore-glob=*/tests/gpus/*", "-k", "made_up", "--numprocesses=0"]
    result = run("tests/gpu.sh", "--simulated", tmp_path, *only_these)
    assert result.returncode == 1
    assert result.stdout.startswith("### shardload's GPU tests failed\n")
    for text in (f"torch {torch.__version__}", "| 1 | 1 | 1 |", "Skipped 1: needs 64 GPUs", "'nccl' == 'gloo'"):
        assert text in result.stdout
    assert ("GPUs: simulated" in result.stdout) != torch.cuda.is_available()
