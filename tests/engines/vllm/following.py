"""A model that trains, servers that follow it, and what vLLM's own loader makes of its exports."""

import itertools
import threading
from contextlib import contextmanager

from tests.engines.vllm.rig import engine, forked
from tests.engines.vllm.serving import BACKEND, Server, ServerError
from tests.engines.vllm.updating import SIZES, stepped
from tests.support.syncing import exported, trainer


class Training:
    """`states[n]` is the model after n steps. `release(form)` is what the servers start from."""

    def __init__(self, root, family="qwen3_moe"):
        self._root, self._numbers = root, itertools.count()
        state, self.config = trainer(family, **SIZES)
        self.states = [state, stepped(state, 1), stepped(stepped(state, 1), 2)]
        self._expected = {}

    def release(self, form, step=0):
        """After a step, it is the export like the release."""
        folder = self._root / f"{form}-{step}"
        if not folder.exists():
            exported(self.states[step], self.config, folder, self.release(form) if step else form)
        return folder

    def server(self, form, *flags, step=0, **options):
        log = self._root / f"{next(self._numbers)}.log"
        return Server(self.release(form, step), log, "--skip-tokenizer-init", *BACKEND, *flags, **options)

    def checksums(self, form, step, **layout):
        """Those of each worker, when vLLM's default loader has loaded the export."""
        key = form, step, str(layout)
        if key not in self._expected:
            self._expected[key], _ = forked(_checksums, self.release(form, step), layout)
        return self._expected[key]

    def live_state(self, step=0):
        return {name: tensor.clone() for name, tensor in self.states[step].items()}

    def go_to(self, state, step):
        for name, tensor in state.items():
            tensor.copy_(self.states[step][name])


def _checksums(folder, layout):
    with engine(folder, **layout) as llm:
        return llm.collective_rpc("compute_weight_checksums")


def answer_of(server):
    """The prompt fills blocks of the prefix cache, so the answer shows a stale cache too."""
    sampling = {"max_tokens": 1, "temperature": 0, "logprobs": 1, "return_tokens_as_token_ids": True}
    reply = server.ask("/v1/completions", prompt=list(range(50)), **sampling)
    return round(reply["choices"][0]["logprobs"]["token_logprobs"][0], 2)


@contextmanager
def asked_all_along(server):
    """Yield a list that gets the answer to one request after another, or its error."""
    answers, has_ended = [], threading.Event()

    def keep_asking():
        while not has_ended.wait(0.05):
            try:
                answers.append(answer_of(server))
            except (ServerError, OSError) as error:
                answers.append(error)

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        yield answers
    finally:
        has_ended.set()
        thread.join()
