"""The names that a source may be given by, and arguments that are refused."""

import pytest

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    export_checkpoint,
    load_shard,
    open_checkpoint,
)
from shardload.cli.main import main
from tests.checkpoint.training_steps import weights_in
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.servers import COMMIT, point_hub_at, web_server


def test_the_names_that_transformers_takes_and_that_shardload_prints(steps, tmp_path, monkeypatch):
    expected = stored_tensors(steps[0])
    assert_same_weights(weights_in(steps[0] / "config.json"), expected)
    with web_server(steps[0]) as server:
        point_hub_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        printed = open_checkpoint("org/model").source
        assert printed == f"org/model@{COMMIT[:12]}"
        for source in ("org/model/", "model", f"{server.url}/files/config.json"):
            assert_same_weights(weights_in(source), expected)
        server.push(steps[1], "b" * 40)
        for source in (printed, f"org/model@{COMMIT}", f"hf://org/model@{COMMIT}/"):
            assert_same_weights(weights_in(source), expected)
        assert_same_weights(weights_in("org/model@refs/pr/1"), stored_tensors(steps[1]))
        with pytest.raises(CheckpointError, match="Give only one"):
            open_checkpoint(printed, revision="main")
        with pytest.raises(CheckpointError, match="The format is none of"):
            export_checkpoint(steps[0], tmp_path / "out", "model")
        open_checkpoint(printed, cache=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same_weights(weights_in(printed), expected)


def test_input_that_is_too_large_or_of_the_wrong_kind_gets_one_line(steps, tmp_path, capsys):
    (tmp_path / "__0_0.distcp").touch()
    with (tmp_path / ".metadata").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(CheckpointError, match=r"\.metadata has 3,221,225,472 bytes, and the limit is"):
        open_checkpoint(tmp_path, config=steps[0])
    assert main(["load", str(steps[0]), "--vocab-multiple", "1000000000000"]) == 2
    assert "vocab_multiple must be at most" in capsys.readouterr().err
    with pytest.raises(LayoutError, match="name of one weight, not the list"):
        load_shard(steps[0], Layout()).decode(["lm_head.weight"])
