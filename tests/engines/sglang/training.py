"""A trainer for a served checkpoint, and what SGLang's own loader makes of its exports."""

import gc
import multiprocessing
import os
import signal
from fnmatch import fnmatchcase

import torch

from shardload import Servers, from_tensors, open_checkpoint
from shardload.families.names import is_activation_scale
from shardload.sync.pipeline import Pipeline
from tests.engines.sglang.rig import LIMIT_SECONDS, differing, parameters, values
from tests.engines.sglang.serving import KEY
from tests.support.checking import read_all
from tests.support.syncing import exported, train


class Trainer:
    def __init__(self, release, folder):
        self._checkpoint, self._folder, self._steps = open_checkpoint(release), folder, 0
        self.config = {key: value for key, value in self._checkpoint.config.items() if key != "quantization_config"}
        self.state = {
            name: tensor for name, tensor in read_all(self._checkpoint).items() if not is_activation_scale(name)
        }

    def step(self, pattern="*"):
        self._steps += 1
        train({name: tensor for name, tensor in self.state.items() if fnmatchcase(name, pattern)}, self._steps)

    def servers(self, server, **options):
        source = from_tensors(self.state, self.config)
        return Servers(source, server.url, api_key=KEY, timeout=60, allow=["stale_scales"], **options)

    def update(self, server, **options):
        """Be a new trainer for one update."""
        with self.servers(server, **options) as servers:
            servers.update()

    def export(self):
        folder = self._folder / f"step-{self._steps}"
        return exported(self.state, self.config, folder, self._checkpoint, allow=["stale_scales"])

    def check_served(self, served, *flags):
        """`served` has each worker's tensors. A forward pass may have added some."""
        expected = values(parameters, self.export(), *flags)
        expected *= len(served) // len(expected)
        served = [{name: ours[name] for name in theirs} for ours, theirs in zip(served, expected, strict=True)]
        names = differing(served, expected)
        assert not names, names

    def die_halfway(self, server):
        """Update from a fork, which is killed when it has sent a part of the weights."""

        def run_and_die(pipeline, links, pool, advance):
            def advance_and_die(*amount):
                done.append(amount)
                if len(done) >= len(pipeline.steps) // 2:
                    os.kill(os.getpid(), signal.SIGKILL)

            done = []
            run(pipeline, links, pool, advance_and_die)

        def update():
            gc.freeze()  # the parent's groups would wait for threads that a fork lacks
            torch.set_num_threads(1)
            Pipeline.run = run_and_die
            self.update(server, staging_bytes=1 << 18)

        run, process = Pipeline.run, multiprocessing.get_context("fork").Process(target=update)
        process.start()
        process.join(LIMIT_SECONDS)
        exitcode = process.exitcode
        process.kill()
        assert exitcode == -signal.SIGKILL
