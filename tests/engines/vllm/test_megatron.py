"""The real megatron-core trains, and the real vLLM serves."""

from shardload import export_checkpoint, from_tensors
from tests.engines.megatron.serving import train_and_update
from tests.engines.megatron.twins import STEP, Twin
from tests.engines.vllm.serving import BACKEND, Server
from tests.engines.vllm.updating import SIZES
from tests.support.checking import decoded
from tests.support.ranks import on_ranks


def test_a_sync_from_megatron_equals_vllms_own_load_of_the_export(tmp_path):
    twin = Twin(tmp_path / "twin", "qwen3_moe", **SIZES)
    release, export = twin.int4_release(tmp_path / "int4"), tmp_path / "export"
    with Server(release, tmp_path / "log", "--skip-tokenizer-init", *BACKEND) as server:
        before = server.checksums()
        assert on_ranks(2, train_and_update, twin.architecture, release, server.url) == [{}, {}]
        after = server.checksums()
    trained = {name: weight + STEP for name, weight in decoded(release).items()}
    export_checkpoint(from_tensors(trained, twin.config), export, release)
    with Server(export, tmp_path / "log", "--skip-tokenizer-init") as fresh:
        assert before != after == fresh.checksums()
