"""vLLM starts from a store, at any version."""

import shutil

import pytest

from shardload import WeightPublisher, from_tensors
from tests.engines.vllm.rig import EngineError, engine, forked
from tests.engines.vllm.serving import BACKEND, Server, ServerError
from tests.support.making import edited_json

FORM = "w4a16"


def published(training, store, **options):
    """Versions 1 and 2 have those steps. Return a function that publishes any step."""
    state = training.live_state()
    publisher = WeightPublisher(from_tensors(state, training.config), store, training.release(FORM), **options)

    def publish(step):
        training.go_to(state, step)
        publisher.publish()

    publish(1)
    publish(2)
    return publish


def checksums(model, **options):
    with engine(model, load_format="shardload", **options) as llm:
        return llm.collective_rpc("compute_weight_checksums")


def test_a_server_starts_at_a_version_and_follows_on_when_that_is_deleted(training, tmp_path):
    publish = published(training, store := tmp_path / "store", full_every=2, keep=1)
    flags = "--skip-tokenizer-init", *BACKEND, "--load-format", "shardload", "--revision", "1"
    with Server(store, tmp_path / "log", *flags) as server:
        assert server.checksums() == training.checksums(FORM, 1)
        for step in (2, 1):
            server.ask("/update_weights", update_info={"store": str(store)})
            assert server.checksums() == training.checksums(FORM, step)
            publish(1)
        assert not list(store.glob("data/00000001-*"))


def test_a_failed_update_leaves_a_server_at_the_version_that_was_the_newest(training, tmp_path):
    publish = published(training, store := tmp_path / "store")
    with Server(store, tmp_path / "log", "--skip-tokenizer-init", *BACKEND, "--load-format", "shardload") as server:
        publish(1)
        with pytest.raises(ServerError, match="no version 9"):
            server.ask("/update_weights", update_info={"store": str(store), "version": 9})
        assert server.checksums() == training.checksums(FORM, 2)


def test_a_store_as_the_source_has_a_revision_of_its_own(training, tmp_path):
    published(training, tmp_path / "store")
    (tmp_path / "config").mkdir()
    shutil.copy(tmp_path / "store/config.json", tmp_path / "config")
    extra = {"source": str(tmp_path / "store"), "revision": 1}
    assert forked(checksums, tmp_path / "config", model_loader_extra_config=extra)[0] == training.checksums(FORM, 1)


def test_a_config_that_is_not_the_versions_is_refused(training, tmp_path):
    published(training, tmp_path / "store")
    with edited_json(tmp_path / "store/config.json") as config:
        config["rms_norm_eps"] = 0.1
    with pytest.raises(EngineError, match="version 2 has another"):
        forked(checksums, tmp_path / "store")
