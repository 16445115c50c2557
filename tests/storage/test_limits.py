"""A checkpoint is untrusted input: what is beyond a limit is refused, under a cap on memory and time."""

import json
import os
import resource
from pathlib import Path
from unittest import mock

import pytest

from shardload import CheckpointError, Layout, load_shard, open_checkpoint
from shardload.cli.main import main
from shardload.formats import patterns
from shardload.storage import reading
from tests.support.making import DOWN, edited_json, edited_tensors
from tests.support.ranks import outcomes


def header(text, declared=None):
    def write(folder):
        data = text() if callable(text) else text
        (folder / "model.safetensors").write_bytes((declared or len(data)).to_bytes(8, "little") + data)

    return write


def config(change):
    def write(folder):
        with edited_json(folder / "config.json") as content:
            change(content)

    return write


def ignoring(*targets):
    return config(lambda content: content["quantization_config"]["ignore"].extend(f"re:{target}" for target in targets))


def tensor_of(shape):
    return header(json.dumps({"x": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}).encode())


def stored_shape(*values):
    def write(folder):
        with edited_tensors(folder) as tensors:
            tensors[f"{DOWN}_shape"][:] = tensors[f"{DOWN}_shape"].new_tensor(values)

    return write


HOSTILE = {
    "a huge header": (header(b"{}", 1 << 60), "the limit is 100000000"),
    "millions of tensors": (
        header(lambda: b"{" + b'"a":0,' * 10**7 + b'"b":0}'),
        "tensors, and the limit is 1,000,000",
    ),
    "an endless shape": (header(lambda: b'{"x":{"shape":[' + b"1," * 2 * 10**7 + b"1]}}"), "JSON values"),
    "a deep header": (header(b'{"x":' + b"[" * 10**5 + b"]" * 10**5 + b"}"), "damaged"),
    "many axes": (tensor_of([0] * 17), "malformed"),
    "a vast empty tensor": (tensor_of([0, 2**62, 2**62]), "is empty, but has the shape"),
    "a huge config": (lambda folder: os.truncate(folder / "config.json", 1 << 40), "the limit is 134,217,728"),
    "a wide config": (lambda folder: (folder / "config.json").write_text("[" + "[]," * 10**7 + "0]"), "JSON values"),
    "a deep config": (lambda folder: (folder / "config.json").write_text('{"a":' * 65 + "0" + "}" * 65), "nesting"),
    "a deeper config": (lambda folder: (folder / "config.json").write_text("[" * 10**6), "nesting"),
    "half a character": (config(lambda content: content.update(a="\ud800")), "not valid JSON"),
    "a pipe for a config": (
        lambda folder: [(folder / "config.json").unlink(), os.mkfifo(folder / "config.json")],
        "not a regular",
    ),
    "a slow pattern": (ignoring(r"(.|.|.)*\1\d\d\d\d"), "1 s a match"),
    "a pattern that unrolls": (ignoring("((a{9999}){9999}){9999}"), "counted repeats"),
    "a deep pattern": (ignoring("(" * 10**5 + ")" * 10**5), "not a valid regex"),
    "too much pattern": (ignoring("a" * 10**7), "characters"),
    "endless heads": (config(lambda content: content.update(num_attention_heads=10**30)), "which no model has"),
    "endless experts": (config(lambda content: content.update(num_experts=2**31 - 1, model_type="x")), None),
    "a vast weight_shape": (stored_shape(2**62, 2**62), "does not fit"),
    "a negative weight_shape": (stored_shape(-128, 96), "sizes are positive"),
}


def load_under_caps(rank, folder):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    return load_shard(folder, Layout(tp=2), rank=0).experts


@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_input(case, own_moe):
    damage, message = HOSTILE[case]
    damage(own_moe)
    (outcome,) = outcomes(1, load_under_caps, own_moe)
    if message is None:  # the router and the stored experts agree, so the config's count is not believed
        assert set(outcome.values()) == {(0, 1, 2, 3)}
    else:
        assert isinstance(outcome, CheckpointError), outcome
        assert message in str(outcome)
        assert len(str(outcome)) < 1000


def test_many_patterns_share_one_budget(own_moe, monkeypatch):
    monkeypatch.setattr(patterns, "TOTAL_SECONDS", 0)
    ignoring("nothing")(own_moe)
    with pytest.raises(CheckpointError, match="0 s in all"):
        open_checkpoint(own_moe)


def test_a_file_that_shrinks_during_a_load_is_an_error(own_moe, kernel, monkeypatch):
    monkeypatch.setattr(reading, "CAN_READ", False)  # test_reader.py covers reads in C
    checkpoint, read = open_checkpoint(own_moe), os.preadv

    def shrink_and_read(*args):
        os.truncate(own_moe / "model.safetensors", 40_000)
        return read(*args)

    with mock.patch.object(os, "preadv", shrink_and_read), pytest.raises(CheckpointError, match="has changed"):
        load_shard(checkpoint, Layout(), staging_bytes=50_000)


@pytest.mark.parametrize("command", ["inspect", "plan", "load", "check"])
@pytest.mark.parametrize("sound", [True, False])
def test_names_reach_the_terminal_as_plain_text(command, sound, own_moe, capsys):
    name = "\x1b[2J\x9b\u202e[bold]x[/oops]\r"
    with edited_tensors(own_moe) as tensors:
        tensors[f"{name}.weight" if sound else f"{name}.weight_scale"] = tensors["model.norm.weight"].clone()
    status, said = main([command, str(own_moe)]), "".join(capsys.readouterr())
    assert (status == 0) == sound
    assert not set(said) & set("\x1b\x9b\u202e\r")
    assert "[bold]x[/oops]" in said or (command, sound) == ("check", True)
