"""vLLM follows a version store."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from shardload import RankError, Servers, WeightFollower, WeightPublisher, from_tensors
from tests.engines.vllm.following import answer_of, asked_all_along
from tests.engines.vllm.rig import LAYOUTS, engine, forked
from tests.engines.vllm.serving import DATA_PARALLEL, ServerError
from tests.engines.vllm.updating import TRANSFER
from tests.support.cues import Cues
from tests.support.servers import free_ports


@pytest.mark.both_releases
def test_servers_follow_a_store_and_one_that_starts_late_catches_up(training, tmp_path):
    state, absent = training.live_state(1), f"http://127.0.0.1:{free_ports(1)[0]}"
    source, like = from_tensors(state, training.config), training.release("w4a16")
    first, late = training.server("w4a16", "-tp", "2", "-ep"), training.server("w4a16")
    with first, late, Servers(source, [first.url, absent], store=tmp_path / "store", like=like, timeout=60) as servers:
        whole = servers.update()
        assert (whole.version, list(whole.failed)) == (1, [absent])
        assert first.checksums() == training.checksums("w4a16", 1, **LAYOUTS["tp2-ep"])
        assert servers.update().bytes_written < whole.bytes_written / 20
        training.go_to(state, 2)
        servers.add(late.url)
        servers.update()
        assert first.checksums() == training.checksums("w4a16", 2, **LAYOUTS["tp2-ep"])
        assert late.checksums() == training.checksums("w4a16", 2)
        assert first.ask("/weight_info") == late.ask("/weight_info") == {"weight_version": "3"}

        # A direct update comes between two from the store.
        Servers(from_tensors(training.states[0], training.config), late.url, timeout=60).update()
        late.ask("/update_weights", update_info={"store": str(tmp_path / "store"), "version": 1})
        assert late.checksums() == training.checksums("w4a16", 1)

        before = answer_of(late)
        (delta,) = (tmp_path / "store").glob("data/00000003-*/*.delta")
        delta.write_bytes(delta.read_bytes()[:-1])
        with pytest.raises(ServerError, match="is damaged"):
            late.ask("/update_weights", update_info={"store": str(tmp_path / "store")})
        with pytest.raises(ServerError, match="unknown field `revision`"):
            late.ask("/update_weights", update_info={"store": str(tmp_path / "store"), "revision": "1"})
        assert f"{delta} is damaged" in late.log.read_text()  # its replies show no paths
        assert answer_of(late) == before
        assert late.ask("/weight_info") == {"weight_version": "1"}

        servers.remove(first.url)
        servers.remove(late.url)
        with pytest.raises(RankError, match="No server took the update"):
            servers.update()


def fetching_on_cue(cues):
    fetch = WeightFollower.fetch

    def slow_fetch(*args):
        cues.give("fetching")
        cues.wait("go on")
        return fetch(*args)

    mock.patch.object(WeightFollower, "fetch", slow_fetch).start()


def test_a_server_answers_while_it_fetches(training, tmp_path):
    cues, store = Cues(tmp_path), tmp_path / "store"
    WeightPublisher(from_tensors(training.states[1], training.config), store, training.release("w4a16")).publish()
    server = training.server("w4a16", *DATA_PARALLEL, "-ep", prepare=lambda: fetching_on_cue(cues))
    with server, ThreadPoolExecutor() as pool, asked_all_along(server) as answers:
        before = answer_of(server)
        updating = pool.submit(server.ask, "/update_weights", update_info={"store": str(store)})
        cues.wait("fetching")
        assert answer_of(server) == before
        cues.give("go on")
        updating.result()
        after = answer_of(server)
        assert server.ask("/weight_info") == {"weight_version": "1"}
    assert after != before
    assert set(answers) <= {before, after}


def following_offline(training, store):
    with engine(training.release("fp8_block"), **TRANSFER) as llm:
        llm.update_weights({"update_info": {"store": str(store)}})
        return llm.collective_rpc("compute_weight_checksums")


def test_an_llm_follows_a_store(training, tmp_path):
    state = training.live_state(1)
    publisher = WeightPublisher(from_tensors(state, training.config), tmp_path / "store", training.release("fp8_block"))
    publisher.publish()
    training.go_to(state, 2)
    publisher.publish()
    assert forked(following_offline, training, tmp_path / "store")[0] == training.checksums("fp8_block", 2)
