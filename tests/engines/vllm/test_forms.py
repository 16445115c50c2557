"""`--config-format shardload`: whatever form vLLM is shown, it computes what transformers does on decoded weights."""

import re

import pytest

from tests.engines.vllm.rig import BOTH, LAYOUTS, OURS, EngineError, agreement, forked, generated
from tests.making import REFERENCES, write_moe
from tests.models import dense_model

# The shim has no vision towers and no sparse attention.
CANNOT_RUN = ("ct-llama4-fp8-dynamic", "ct-qwen3_vl_moe-w4a16-g32", "ct-glm_moe_dsa-w3a16-g32-asym")
OPTIONS = {
    # transformers assumes these, and vLLM wants them stated.
    "ct-deepseek": {"hf_overrides": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}},
    # Its tied head gives one large logit, which bfloat16 rounds by more than the tolerance under any loader.
    "bf16-granitemoe": {"dtype": "float32"},
}
FORMS = {
    "awq-": "as it is stored",
    "gptq-qwen3_moe-w4-g32-asym": "repacked to int4-g32-asym",
    "gptq-qwen3_moe-w3": "widened to int4-g32-asym",
    "ct-qwen3_moe-w3a16-g32-asym-aligned-old": "widened to int4-g32-asym",
    "ct-qwen3_moe-w4a16-g32-asym-gidx-old": "decoded to 16 bits",
    "modelopt-llama4-fp8": "repacked to fp8-channel, with",
    "modelopt-llama4-nvfp4": "decoded to 16 bits",
}


def entry_for(name, table):
    return next((entry for start, entry in table.items() if name.startswith(start)), None)


def check_agreement(source, folder, **options):
    """Return the log line about the form. Rounding breaks near ties among experts either way, so a few steps differ."""
    generations, log = forked(generated, source, **BOTH, **options)
    assert agreement(generations, dense_model(source, folder)) >= 0.95, log
    return "".join(re.findall(r"shardload: serving .*", log)[:1])


@pytest.mark.parametrize("name", [name for name in REFERENCES if name not in CANNOT_RUN])
def test_every_reference_agrees_with_transformers(name, tmp_path):
    line = check_agreement(REFERENCES[name], tmp_path, **entry_for(name, OPTIONS) or {})
    assert (entry_for(name, FORMS) or "") in line


@pytest.mark.parametrize(
    ("bits", "layout", "form"),
    [(4, "tp2", "repacked to int4-g16, int4-g32"), (5, "tp2-ep", "widened to int8-g32")],
)
def test_ranks_may_cut_a_group(bits, layout, form, tmp_path):
    source = write_moe(tmp_path / "in", bits, 32, symmetric=True)  # its experts are three groups wide
    line = check_agreement(source, tmp_path / "dense", **LAYOUTS[layout])
    assert form in line
    assert re.search(r"takes [\d.]+ MiB in place of [\d.]+ MiB", line)


@pytest.mark.parametrize("name", [name for name in REFERENCES if re.search("llama4-nvfp4|gptq.*w3|w384|in72", name)])
def test_ranks_cut_other_forms_too(name, tmp_path):
    check_agreement(REFERENCES[name], tmp_path, **LAYOUTS["tp2"])


def test_each_flag_asks_for_the_other_where_it_is_needed():
    with pytest.raises(EngineError, match=r"word-aligned packing .* Add --config-format shardload"):
        forked(generated, REFERENCES["ct-qwen3_moe-w3a16-g32-asym-aligned-old"], **OURS)
    with pytest.raises(EngineError, match="needs --load-format shardload as well"):
        forked(generated, REFERENCES["gptq-qwen3_moe-w3-g32-asym-v1-gptqmodel"], config_format="shardload")
