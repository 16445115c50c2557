"""An export never tokenizes otherwise than its model was trained to. transformers' own loader is the judge."""

import gc
import json
import shutil

import pytest
import torch.distributed.checkpoint as dcp
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer

from shardload import from_tensors, open_checkpoint
from tests.support.exports import warnings_of
from tests.support.models import tiny_model

TEXT = "a <tool> call"
LENGTH, ROWS = 257, 260


@pytest.fixture
def home(tmp_path):
    """A Qwen, whose embedding has spare rows, and for which a folder with no tokenizer gives an empty one."""
    vocabulary = {token: number for number, token in enumerate(sorted(ByteLevel.alphabet()))}
    Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "home")
    tiny_model("qwen3", vocab_size=ROWS).save_pretrained(tmp_path / "home")
    gc.collect()
    return tmp_path / "home"


def tuned(home, added, size=None, multiple=None):
    tokenizer, model = AutoTokenizer.from_pretrained(home), AutoModelForCausalLM.from_pretrained(home)
    assert len(tokenizer) == LENGTH
    tokenizer.add_tokens(["<tool>", *(f"<{number}>" for number in range(added))][:added])
    model.resize_token_embeddings(size, multiple, mean_resizing=False)
    return model, tokenizer


def assert_no_tokenizer_loads(folder):
    with pytest.raises(ValueError, match=r"Save its tokenizer into this folder with tokenizer\.save_pretrained"):
        AutoTokenizer.from_pretrained(folder)


def assert_tokenizes_as(folder, tokenizer):
    loaded = AutoTokenizer.from_pretrained(folder)
    assert (loaded.get_vocab(), loaded.encode(TEXT)) == (tokenizer.get_vocab(), tokenizer.encode(TEXT))


@pytest.mark.parametrize(
    ("added", "size", "multiple"),
    [(5, 262, None), (1, 258, None), (1, 258, 64), (2, None, None)],
    ids=["grown", "shrunk to fit", "padded too", "in spare rows"],
)
def test_with_new_tokens_no_tokenizer_loads_until_the_right_one_is_saved(added, size, multiple, home, tmp_path):
    model, tokenizer = tuned(home, added, size, multiple)
    out = tmp_path / "out"
    assert "tokenizer.save_pretrained(destination)" in warnings_of(model, out, "bf16")
    assert_no_tokenizer_loads(out)
    assert not (out / "tokenizer.json").exists()
    tokenizer.save_pretrained(out)
    assert_tokenizes_as(out, tokenizer)
    assert not warnings_of(model, out, "bf16", overwrite=True)
    assert_tokenizes_as(out, tokenizer)


@pytest.mark.parametrize("is_in_memory", [True, False])
@pytest.mark.parametrize(("size", "multiple"), [(None, None), (None, 64), (LENGTH, 8), (LENGTH, None)])
def test_padding_keeps_the_tokenizer_if_it_is_known_to_be_padding(size, multiple, is_in_memory, home, tmp_path):
    model, tokenizer = tuned(home, 0, size, multiple)
    if not is_in_memory:
        del tokenizer
        gc.collect()
    warned = warnings_of(model, tmp_path / "out", "bf16")
    if multiple and not is_in_memory:
        assert_no_tokenizer_loads(tmp_path / "out")
        return
    assert ("so it is copied" in warned) == bool(size or multiple)
    assert_tokenizes_as(tmp_path / "out", AutoTokenizer.from_pretrained(home))


@pytest.mark.parametrize("has_old_in_memory", [False, True])
def test_tokens_of_another_process_are_not_taken_for_padding(has_old_in_memory, home, tmp_path):
    model = tuned(home, 5, 262, 64)[0]
    gc.collect()
    _old = has_old_in_memory and AutoTokenizer.from_pretrained(home)
    source = from_tensors(model.state_dict(), model.config.to_dict())
    assert f"has 320 rows, and had {ROWS}" in warnings_of(source, tmp_path / "out", home)
    assert_no_tokenizer_loads(tmp_path / "out")


@pytest.mark.parametrize("multiple", [None, 64])
def test_a_longer_tokenizer_from_a_trainers_checkpoint_counts(multiple, home, tmp_path):
    model, tokenizer = tuned(home, 2, None, multiple)
    tokenizer.save_pretrained(tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    gc.collect()
    _old = multiple and AutoTokenizer.from_pretrained(home)
    warnings_of(model, tmp_path / "out", "bf16")
    assert_no_tokenizer_loads(tmp_path / "out")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("inner", [".", "pytorch_model_fsdp_0"])
@pytest.mark.parametrize("multiple", [None, 64])
def test_a_dcp_folder_brings_the_tokenizer_that_was_saved_with_it(inner, multiple, home, tmp_path):
    (model, tokenizer), saved = tuned(home, 2, None, multiple), tmp_path / "checkpoint-9"
    dcp.save(model.state_dict(), checkpoint_id=saved / inner)
    tokenizer.save_pretrained(saved)
    (saved / "trainer_state.json").write_text("{}")
    del tokenizer
    gc.collect()
    source = open_checkpoint(saved / inner, config=model.config.to_dict() if multiple else home)
    assert not warnings_of(source, tmp_path / "out", home)
    assert_tokenizes_as(tmp_path / "out", AutoTokenizer.from_pretrained(saved))


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_a_lost_tokenizer_is_not_made_up(family, home, tmp_path):
    tiny_model(family, vocab_size=ROWS).save_pretrained(tmp_path / "gone")
    model, out = AutoModelForCausalLM.from_pretrained(tmp_path / "gone"), tmp_path / "out"
    shutil.rmtree(tmp_path / "gone")
    assert "The export has no tokenizer" in warnings_of(model, out, "bf16")
    warnings_of(out, tmp_path / "again", "bf16")
    for folder in (out, tmp_path / "again"):
        assert_no_tokenizer_loads(folder)
        assert AutoModelForCausalLM.from_pretrained(folder).config.vocab_size == ROWS
    AutoTokenizer.from_pretrained(home).save_pretrained(out)
    gc.collect()
    assert not warnings_of(model, out, "bf16", overwrite=True)
    assert_tokenizes_as(out, AutoTokenizer.from_pretrained(home))


@pytest.mark.parametrize("size", [262, 200])
def test_a_reference_does_not_give_its_tokenizer_to_another_vocabulary(size, home, tmp_path):
    tuned(home, 0, size)[0].save_pretrained(tmp_path / "saved")
    gc.collect()

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    source = from_tensors(model.state_dict(), model.config.to_dict())
    assert f"has {size} rows, and had {ROWS}" in warnings_of(source, tmp_path / "out", home)
    assert_no_tokenizer_loads(tmp_path / "out")


def test_an_export_over_the_models_own_folder_loses_nothing_of_its_tokenizer(home):
    model, tokenizer = tuned(home, 5, 262)
    before = json.loads((home / "tokenizer_config.json").read_text()), (home / "tokenizer.json").read_text()
    for _ in range(2):
        warnings_of(model, home, "bf16", overwrite=True)
        assert_no_tokenizer_loads(home)
    config = json.loads((home / "tokenizer_config.json").read_text())
    del config["added_tokens_decoder"]
    assert (config, (home / "tokenizer.json").read_text()) == before
    tokenizer.save_pretrained(home)
    assert_tokenizes_as(home, tokenizer)
