"""SGLang starts from a store, at any version."""

import json

from shardload import WeightPublisher, from_tensors
from tests.engines.sglang.rig import OURS, outcomes, parameters, values
from tests.engines.sglang.serving import Server
from tests.engines.sglang.training import Trainer


def publishing(release, folder, **options):
    """Return a trainer, and a function that publishes its next step in the folder's `store`."""
    trainer = Trainer(release, folder)
    publisher = WeightPublisher(from_tensors(trainer.state, trainer.config), folder / "store", release, **options)

    def publish():
        trainer.step()
        publisher.publish()

    return trainer, publish


def test_it_loads_a_version_as_the_model_path_and_as_the_source(made, tmp_path):
    release, store = made("qwen-w4a16"), tmp_path / "store"
    trainer, publish = publishing(release, tmp_path)
    publish()
    publish()
    expected = values(parameters, trainer.export())
    publish()
    assert values(parameters, store, *OURS, "--revision", "2") == expected
    for flags, extra in ((("--revision", "2"), {}), ((), {"revision": "2"})):
        extra = json.dumps({"source": str(store), **extra})
        assert values(parameters, release, *OURS, *flags, "--model-loader-extra-config", extra) == expected
    for rank in outcomes(parameters, store, *OURS, "--pp-size", "2"):
        assert "Name one with --revision" in str(rank)


def test_a_server_starts_at_the_newest_version_and_follows_on_when_that_is_deleted(made, tmp_path):
    store, allow = tmp_path / "store", ["stale_scales"]
    trainer, publish = publishing(made("qwen-w4afp8"), tmp_path, full_every=2, keep=1, allow=allow)
    publish()
    with Server(store, *OURS) as server:
        for _ in range(2):
            publish()
            server.ask(
                "/plugin_weight_update", {"handler": "shardload", "payload": {"store": str(store), "allow": allow}}
            )
        served = server.parameters()
    assert not list(store.glob("data/00000001-*"))
    trainer.check_served(served)
