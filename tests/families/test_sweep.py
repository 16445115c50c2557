"""Every causal-LM family of transformers, as headers: none is blamed, and a rank holds about its share."""

import ast
import re
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.sweep import FAMILIES, TARGET, on_meta, sweep
from shardload import from_tensors
from shardload.versions import has_version
from tests.support.making import ROOT

pytestmark = pytest.mark.skipif(not has_version("transformers", "5.27"), reason="the docs list newer families")

MUST_FIT = ("phi3", "gpt2", "gpt_neox", "falcon", "gemma4", "gemma4_text")
QUICK = (*MUST_FIT, "nemotron_h", "dbrx", "jamba", "granitemoehybrid", "inkling2_loop_text", "flex_olmo", "mamba2")
DOCS = (ROOT / "docs" / "families.md").read_text().partition("\n## What a rank holds")[2].partition("\n## ")[0]


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_a_rank_holds_its_quarter_or_the_docs_say_why_not(family):
    try:
        model = on_meta(family)
    except Exception:
        assert f"`{family}`" in DOCS
        pytest.skip("transformers cannot build it here")
    result = sweep(model)
    fits = result.ratio is not None and result.ratio <= TARGET
    assert fits != (f"`{family}`" in DOCS), result
    if family == "flex_olmo":  # two of its seven experts are more than a quarter
        assert result.ratio <= 4 * 2 / 7
    elif result.has_experts or family in MUST_FIT:
        assert fits, result


def kept_by_transformers():
    """Each model's folder with its `_keep_in_fp32_modules_strict`, read from the source, since imports are slow."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for found in re.findall(r"_keep_in_fp32_modules_strict = (\[.*?\])", path.read_text(), re.DOTALL):
            yield from ((path.parent.name, module) for module in ast.literal_eval(found))


def test_what_transformers_keeps_in_float32_is_kept():
    """The sweep checks the causal LMs under their stored names. This checks every model, under transformers' names."""
    kept = set(kept_by_transformers())
    assert len(kept) > 50
    for family, module in kept:
        name = f"model.layers.0.{'mlp.' * (not module.startswith('mlp.'))}{module}"
        name += ".weight" * (not module.endswith(("weight", "bias", "A_log")))
        checkpoint = from_tensors({name: torch.ones(2, 2)}, {"model_type": family, "dtype": "bfloat16"})
        assert checkpoint.read(name).dtype == torch.float32, (family, module)
