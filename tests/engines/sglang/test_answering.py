"""What SGLang's requests see of an update. Its forward pass runs for 16-bit weights, with its own plain-torch paths."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from shardload import CheckpointError, RankError
from tests.engines.sglang.rig import LAYOUTS, OURS
from tests.engines.sglang.serving import Server, ServerError, wait_until
from tests.engines.sglang.training import Trainer
from tests.support.making import copy_of
from tests.support.syncing import exported, trainer

PROMPT = list(range(5, 45))
SPLITS = {
    "tp2-ep": LAYOUTS["tp2-ep"],
    "pipeline": ("--pp-size", "2"),
    "replicas": ("--dp-size", "2"),
    "attention replicas": ("--tp-size", "2", "--attn-dp-size", "2"),
}
TORN = "503.*failed halfway"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    state, config = trainer(vocab_size=256, hidden_size=64, head_dim=32, moe_intermediate_size=64)
    config.max_position_embeddings = 2048
    return exported(state, config, tmp_path_factory.mktemp("release") / "bf16", "bf16")


def request(tokens, **options):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True, **options}


def answer_of(server):
    """The log-probabilities of four tokens. From the second time on, the prompt's cache is used."""
    return server.ask("/generate", request(4))["meta_info"]["output_token_logprobs"]


class Running:
    """A request that has begun to generate, and goes on until it is ended."""

    def __init__(self, server):
        self._server, self._stream = server, server.open("/generate", request(1900, stream=True, rid="running"))
        next(self._stream)

    def end(self):
        """Return its last report."""
        self._server.ask("/abort_request", {"rid": "running"})
        with self._stream:
            reports = [line.removeprefix(b"data: ") for line in self._stream if line.startswith(b"data: {")]
        return json.loads(reports[-1])["meta_info"]


def check_computed_by(folder, earlier, later):
    """transformers gives the `later` tokens the same log-probabilities, after the `earlier` ones."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = PROMPT + [token for _, token, _ in earlier + later]
    with torch.no_grad():
        expected = model(torch.tensor([tokens[:-1]])).logits[0, -len(later) :].log_softmax(-1)
    errors = [abs(row[token].item() - value) for row, (value, token, _) in zip(expected, later, strict=True)]
    assert sum(errors) / len(errors) < 0.02, errors


@pytest.mark.parametrize("split", SPLITS)
def test_a_running_request_goes_on_as_if_the_new_weights_had_begun_it(split, release, tmp_path):
    training = Trainer(release, tmp_path)
    with Server(release, *OURS, *SPLITS[split]) as server, training.servers(server) as servers:
        before, running = answer_of(server), Running(server)
        training.step()
        servers.update(version=7)
        after, report, served = answer_of(server), running.end(), server.parameters()
        assert server.ask("/model_info")["weight_version"] == "7"
    old, new = report["weight_versions"]
    assert (old["version"], new["version"]) == ("default", "7")
    tokens, folder = report["output_token_logprobs"], training.export()
    check_computed_by(release, [], before)
    check_computed_by(folder, [], after)
    check_computed_by(folder, tokens[: new["start"]], tokens[new["start"] :])
    training.check_served(served, *(SPLITS[split] if split != "replicas" else ()))


def is_healthy(server):
    try:
        server.ask("/health")
    except ServerError:
        return False
    return True


def test_no_request_is_answered_by_a_torn_model(release, tmp_path):
    training = Trainer(release, tmp_path)
    with Server(release, *OURS, *LAYOUTS["tp2"]) as server:
        answer_of(server)
        before, held = answer_of(server), server.parameters()
        training.step()
        norm = training.state["model.norm.weight"]
        kept, norm[3] = norm[3].item(), torch.nan
        with pytest.raises(CheckpointError, match="NaN"):
            training.update(server)
        answer_of(server)
        assert (answer_of(server), server.parameters()) == (before, held)
        assert server.ask("/model_info")["weight_version"] == "default"

        norm[3], running = kept, Running(server)
        training.die_halfway(server)
        with pytest.raises(ServerError, match=TORN):
            answer_of(server)
        assert running.end()["finish_reason"]["status_code"] == 503
        assert server.parameters() != held
        wait_until(lambda: not is_healthy(server))

        norm[3] = torch.nan
        with pytest.raises(CheckpointError, match="NaN"):
            training.update(server)
        with pytest.raises(ServerError, match=TORN):
            answer_of(server)

        norm[3] = kept
        training.update(server)
        assert is_healthy(server)
        check_computed_by(training.export(), [], answer_of(server))

        training.die_halfway(server)
        with pytest.raises(ServerError, match=TORN):
            answer_of(server)
        wait_until(lambda: not is_healthy(server))
        server.ask("/update_weights_from_disk", {"model_path": str(release)})
        assert is_healthy(server)
        answer_of(server)
        assert answer_of(server) == before
        training.update(server)
        served = server.parameters()
    training.check_served(served, *LAYOUTS["tp2"])


def test_an_update_between_a_users_pause_release_and_resume(release, tmp_path):
    training = Trainer(release, tmp_path)
    with Server(release, *OURS) as server, training.servers(server) as servers, ThreadPoolExecutor(1) as pool:
        servers.update()
        training.step()
        server.ask("/release_memory_occupation", {})
        with pytest.raises(RankError, match="/resume_memory_occupation"):
            servers.update()
        server.ask("/resume_memory_occupation", {"tags": ["weights"]})
        servers.update()
        server.ask("/resume_memory_occupation", {})
        check_computed_by(training.export(), [], answer_of(server))

        running = Running(server)
        server.ask("/pause_generation", {"mode": "in_place"})
        waiting = pool.submit(answer_of, server)
        training.step()
        servers.update()
        server.ask("/release_memory_occupation", {"tags": ["cuda_graph"]})  # SGLang allows this only while it is paused
        assert not waiting.done()
        server.ask("/continue_generation", {"torch_empty_cache": False})
        check_computed_by(training.export(), [], waiting.result())
        assert len(running.end()["weight_versions"]) == 2


def test_weights_that_did_not_come_from_the_files_are_refused(release, tmp_path):
    """Recording the loader would put the files' values in their place."""
    training, folder = Trainer(release, tmp_path), copy_of(release, tmp_path / "served")
    with Server(folder, *OURS) as server, training.servers(server) as servers:
        before = server.parameters()
        training.step()
        (training.export() / "model.safetensors").replace(folder / "model.safetensors")
        with pytest.raises(RankError, match="has changed since SGLang loaded it"):
            servers.update()
        assert server.parameters() == before
        server.ask("/update_weights_from_disk", {"model_path": str(release), "load_format": "auto"})
        with pytest.raises(RankError, match="updated in another way"):
            servers.update()
        check_computed_by(release, [], answer_of(server))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--api-key", "another"), "Start SGLang with --load-format shardload"),
        ((*OURS, *LAYOUTS["tp2-ep"], "--enable-eplb"), "--enable-eplb"),
    ],
    ids=["another loader", "moving experts"],
)
def test_a_server_that_cannot_be_updated_says_why(flags, reason, release, tmp_path):
    with Server(release, *flags) as server, pytest.raises(RankError, match=reason):
        Trainer(release, tmp_path).update(server)
