"""What `Servers` does before any engine is involved. tests/engines has the rest."""

import gc
import json
import socket
import weakref

import pytest

from shardload import Layout, LayoutError, RankError, Servers, from_tensors, load_shard, open_checkpoint
from shardload.serving.receiver import UpdateReceiver
from tests.support.ranks import caught, on_ranks
from tests.support.served_state import answering
from tests.support.servers import free_ports
from tests.support.syncing import exported, trainer

KEY = "planted-api-key"


@pytest.fixture
def source():
    return from_tensors(*trainer())


@pytest.mark.parametrize(
    "url",
    [
        "gen-0:8000",
        "tcp://gen-0:8000",
        "http://",
        "http://h:port",
        "http://h/a\r\nb",
        "http://h/é",
        8000,
        None,
        b"http://h",
    ],
)
def test_what_is_no_url_is_refused(url, source):
    with pytest.raises(LayoutError, match="must be like 'http://host:8000'"):
        Servers(source, [url])


@pytest.mark.parametrize("url", [f"http://user:{KEY}@gen-0:8000", f"http://gen-0:8000?key={KEY}"])
def test_a_key_in_a_url_is_refused_and_not_shown(url, source):
    with pytest.raises(LayoutError, match="api_key") as refusal:
        Servers(source, [url])
    assert KEY not in str(refusal.value)


def test_other_mistakes_are_refused_by_name(source, tmp_path):
    folder, url = exported(*trainer(), tmp_path / "model", "bf16"), "http://127.0.0.1:1"
    mistakes = {
        "needs its config": lambda: Servers(trainer()[0], url),
        "only be a sync's destination": lambda: Servers(load_shard(folder, Layout(), rank=0), url),
        "pass its path": lambda: Servers(open_checkpoint(folder), url),
        "`timeout`": lambda: Servers(source, url, timeout=0),
        "`api_key`": lambda: Servers(source, url, api_key="a\nb"),
        "`version`": lambda: Servers(source, url).update("latest"),
        "not among the servers": lambda: Servers(source, url).remove("http://127.0.0.1:2"),
        "no server to update": lambda: Servers(source, []).update(),
    }
    for reason, mistake in mistakes.items():
        with pytest.raises(LayoutError, match=reason):
            mistake()


def test_closing_lets_go_of_the_source():
    state, config = trainer()
    watched = weakref.ref(state["lm_head.weight"])
    with Servers(from_tensors(dict(state), config), "http://127.0.0.1:1") as servers:
        del state
        assert watched() is not None
    gc.collect()
    assert watched() is None
    with pytest.raises(LayoutError, match="closed"):
        servers.update()


def test_the_key_is_sent_and_a_reply_stays_text(source):
    def reply(request, body):
        if request.headers["Authorization"] != f"Bearer {KEY}":
            return 401, ""
        return (500, f"\x1b[2J{KEY} is busy") if body else (200, "{}")

    with answering(reply) as url:
        with pytest.raises(RankError, match=r"401\. Pass its key as `api_key`"):
            Servers(source, url).update()
        with pytest.raises(RankError, match=r"500: \\x1b\[2J\.\.\. is busy"):
            Servers(source, url, api_key=KEY).update()


def test_a_server_that_says_yes_to_anything_has_not_taken_the_update(source):
    def reply(request, body):
        if body:  # nor does a caller count that lacks the invitation's token
            invitation = body["update_info"]["invitation"]
            hello = {"token": "another", "worker": 0, "workers": 1, "sync": "", "config": {}}
            with socket.create_connection((invitation["host"], invitation["port"])) as line:
                line.sendall(json.dumps(hello).encode() + b"\n")
                heard.append(line.recv(1))
        return 200, "{}"

    heard = []
    with answering(reply) as url, pytest.raises(RankError, match="answered without taking the update"):
        Servers(source, url).update()
    assert heard == [b""]


def test_a_server_refuses_another_release():
    with pytest.raises(LayoutError, match=r"The trainer has shardload 0\.0\.1, and this server has"):
        UpdateReceiver().take({"release": "0.0.1"}, None, 0, 1)


def update_from_ranks(rank, ports):
    urls, source = [f"http://127.0.0.1:{port}" for port in ports], from_tensors(*trainer())
    return [caught(Servers(source, own).update) for own in (urls, urls[rank])]


def test_all_ranks_of_the_job_hear_of_a_failure_and_must_name_the_same_servers():
    for absent, differing in on_ranks(2, update_from_ranks, free_ports(2)):
        assert isinstance(absent, RankError)
        assert "No server took the update" in str(absent)
        assert "disagree on the servers" in str(differing)
