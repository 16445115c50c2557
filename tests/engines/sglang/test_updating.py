"""`Servers` against SGLang's real HTTP server: it ends with what its own loader makes of the trainer's export."""

import pkgutil

import pytest

from shardload import RankError
from shardload.engines.sglang.hooks import ORIGIN
from tests.engines.sglang.rig import LAYOUTS, OURS, differing, values
from tests.engines.sglang.serving import Server, ServerError
from tests.engines.sglang.training import Trainer
from tests.support.making import REFERENCES

MARLIN = ("--attention-backend", "triton", "--moe-runner-backend", "marlin")
FORMATS = [
    ("qwen-w4a16", LAYOUTS["tp2"]),
    ("qwen-fp8_dynamic", LAYOUTS["tp2-ep"]),
    ("deepseek-fp8_block", LAYOUTS["tp2-ep"]),
    ("awq-qwen3_moe-w4-g32-asym", ()),
    ("qwen-gptq", LAYOUTS["tp2-ep"]),
    ("qwen-nvfp4", ()),
    ("qwen-w4afp8", ()),
    ("mxfp4-gptoss", MARLIN),
    ("qwen-bf16", ("--quantization", "fp8")),
]


@pytest.mark.parametrize(("name", "flags"), FORMATS, ids=[name for name, _ in FORMATS])
def test_two_updates_give_the_exports_parameters_in_the_same_memory(name, flags, made, tmp_path):
    release = REFERENCES.get(name) or made(name)
    trainer = Trainer(release, tmp_path)
    with Server(release, *OURS, *flags) as server, trainer.servers(server) as servers:
        addresses = server.addresses()
        for _ in range(2):
            trainer.step()
            servers.update()
        served = server.parameters()
        assert server.addresses() == addresses
    trainer.check_served(served, *flags)


def test_weights_that_are_left_out_keep_their_values_although_they_are_repacked(made, tmp_path):
    trainer = Trainer(made("qwen-w4a16"), tmp_path)
    with Server(made("qwen-w4a16"), *OURS) as server:
        for pattern in ("*.experts.*", "*.self_attn.*", "*norm.weight"):
            trainer.step(pattern)
            with trainer.servers(server, select=pattern) as servers:
                servers.update()
                servers.update()
        with pytest.raises(RankError, match=r"layers\.0\.mlp\.experts.*Select all of such a layer"):
            trainer.update(server, select="*.experts.0.*")
        served = server.parameters()
    trainer.check_served(served)


def discard_on_release():
    """Do what SGLang's memory saver does on a GPU: the weights come back with other contents."""
    manager = pkgutil.resolve_name(
        "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
    )
    release = manager.release_memory_occupation

    def discarding(self, request):
        type(self.memory_saver_adapter).enabled = True
        for parameter in self.tp_worker.model_runner.model.parameters():
            parameter.untyped_storage().fill_(0x55)
        return release(self, request)

    manager.release_memory_occupation = discarding


def test_an_update_replaces_all_that_a_release_has_discarded(tmp_path):
    """Marlin pads these experts, so the padding has to be written again too."""
    trainer = Trainer(REFERENCES["mxfp4-gptoss"], tmp_path)
    with Server(REFERENCES["mxfp4-gptoss"], *OURS, *MARLIN, prepare=discard_on_release) as server:
        trainer.update(server)
        server.ask("/release_memory_occupation", {})
        server.ask("/resume_memory_occupation", {"tags": ["weights"]})
        trainer.step()
        with pytest.raises(RankError, match=r"has released its weights.*cannot be kept"):
            trainer.update(server, select="*.self_attn.*")
        trainer.update(server)
        served = server.parameters()
    trainer.check_served(served, *MARLIN)


def test_being_ready_for_updates_keeps_no_replaced_parameter_alive():
    def kept_and_added_shares(runner):
        from shardload.engines.sglang.layers import place_parameters

        layers, own = getattr(runner.model, ORIGIN).layers, list(runner.model.parameters())
        addresses, size = {tensor.untyped_storage().data_ptr() for tensor in own}, sum(tensor.nbytes for tensor in own)
        storages = [blank.original_storage() for layer in layers for blank in layer.parameters]
        assert any(storage is None for storage in storages)
        kept = sum(len(storage) for storage in storages if storage is not None and storage.data_ptr() not in addresses)
        return kept / size, place_parameters(layers) / size

    assert values(kept_and_added_shares, REFERENCES["mxfp4-gptoss"], *OURS, *MARLIN) == [(0, 0)]


def test_it_follows_a_store_also_where_its_kernels_repack(made, tmp_path):
    release, store, flags = made("qwen-w4a16"), tmp_path / "store", LAYOUTS["tp2-ep"]
    trainer = Trainer(release, tmp_path)
    with Server(release, *OURS, *flags) as server, trainer.servers(server, store=store, like=release) as servers:
        for _ in range(2):
            trainer.step()
            servers.update()
        newest = server.parameters()
        request = {"handler": "shardload", "payload": {"store": str(store)}}
        server.ask("/plugin_weight_update", request | {"payload": {"store": str(store), "version": 1}})
        assert differing(server.parameters(), newest)
        next(store.glob("data/00000002-*/*.delta")).unlink()
        with pytest.raises(ServerError, match=r"00000\.delta is missing"):
            server.ask("/plugin_weight_update", request)
        assert server.ask("/model_info")["weight_version"] == "1"
    trainer.check_served(newest, *flags)
