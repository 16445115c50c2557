"""An ordinary LoRA run on a real 4-bit model is still there when transformers reads its export."""

import pytest
import torch

from shardload import export_checkpoint
from tests.support.making import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_an_export_keeps_nine_tenths_of_the_fall_in_held_out_loss(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from tuning import SMOL, batches_of, tuned

    training, held_out = batches_of(SMOL)
    export_checkpoint(SMOL, tmp_path / "release", "w4a16")
    model = tuned(tmp_path / "release", training)
    report = export_checkpoint(model, tmp_path / "tuned", tmp_path / "release")
    release, export = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32) for name in ("release", "tuned")
    )
    with torch.no_grad():
        before, after, exported = (float(scored(**held_out).loss) for scored in (release, model, export))
    assert before - after > 1
    assert before - exported >= 0.9 * (before - after)
    assert report.kept >= 0.9
