"""An export never tokenizes otherwise than its model was trained to. transformers' own loader is the judge."""

import gc
import json

import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer

from shardload import from_tensors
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
def test_padding_keeps_the_tokenizer(size, multiple, is_in_memory, home, tmp_path):
    model, tokenizer = tuned(home, 0, size, multiple)
    if not is_in_memory:
        del tokenizer
        gc.collect()
    assert ("so it is copied" in warnings_of(model, tmp_path / "out", "bf16")) == bool(size or multiple)
    assert_tokenizes_as(tmp_path / "out", AutoTokenizer.from_pretrained(home))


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
