"""Hub ids, object stores, and updates from disk."""

import json
import shutil

import pytest

from tests.engines.sglang.rig import LAYOUTS, OURS, differing, outcomes, parameters, reads, values, values_of
from tests.support.making import DOWN, copy_of, edited_tensors
from tests.support.servers import point_hub_at, web_server

EP = LAYOUTS["tp2-ep"]


def in_bucket(server, **options):
    # Should a fault leave obstore with no keys, it asks this server for them, and not the instance.
    storage = {"endpoint": server.url, "metadata_endpoint": server.url, "access_key_id": "a", "secret_access_key": "b"}
    options |= {"source": "s3://models/moe", "storage_options": storage}
    return (*OURS, "--model-loader-extra-config", json.dumps(options))


def update(runner, path, **options):
    return runner.weight_updater.update_weights_from_disk(str(path), "shardload", **options)


@pytest.fixture
def only_config(made, tmp_path):
    (tmp_path / "config").mkdir()
    shutil.copy(made("qwen-bf16") / "config.json", tmp_path / "config")
    return tmp_path / "config"


@pytest.fixture
def trained(made, tmp_path):
    folder = copy_of(made("qwen-bf16"), tmp_path)
    with edited_tensors(folder) as tensors:
        tensors |= {name: -tensor for name, tensor in tensors.items()}
    return folder


def test_a_hub_id_is_downloaded_where_sglang_puts_it(made, tmp_path, monkeypatch):
    with web_server(made("qwen-w4a16")) as server:
        point_hub_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        ranks = outcomes(parameters, "org/model", *OURS, "--download-dir", tmp_path / "downloads")
    assert differing(values_of(ranks), values(parameters, made("qwen-w4a16"))) == []
    assert len(reads(ranks[0].log)) == 1
    assert list(tmp_path.glob("downloads/**/model.safetensors"))


def test_source_stands_for_the_first_path_even_after_updates(made, only_config, trained):
    def states(runner):
        found = [parameters(runner)]
        for path in (trained, only_config):
            assert update(runner, path) == (True, "Succeeded to update model weights.")
            found.append(parameters(runner))
        return found

    with web_server(made("qwen-bf16")) as server:
        ranks = outcomes(states, only_config, *EP, *in_bucket(server, exchange="always", timeout=60))
    first, second, third = zip(*values_of(ranks), strict=True)
    assert differing(first, values(parameters, made("qwen-bf16"), *EP)) == []
    assert differing(second, values(parameters, trained, *EP)) == []
    assert differing(third, first) == []
    assert [len(reads(rank.log)) for rank in ranks] == [3, 3]


def test_a_damaged_update_fails_on_every_rank_and_is_rolled_back(made, trained):
    with edited_tensors(trained) as tensors:
        del tensors[DOWN]

    def attempt(runner):
        before = parameters(runner)
        return *update(runner, trained), differing([parameters(runner)], [before])

    for succeeded, message, changed in values(attempt, made("qwen-bf16"), *EP, *OURS):
        assert (succeeded, changed) == (False, [])
        assert "down_proj" in message
        assert message.endswith("Rolled back to original weights.")


def test_one_rank_refills_some_experts_alone(made, trained):
    def refill(runner):
        before = parameters(runner)
        if runner.weight_updater.tp_rank == 0:
            assert update(runner, trained, weight_name_filter=lambda name: name == DOWN)[0]
        return differing([parameters(runner)], [before])

    assert values(refill, made("qwen-bf16"), *EP, *OURS) == [["model.layers.0.mlp.experts.w2_weight"], []]
