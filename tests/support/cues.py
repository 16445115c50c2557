"""Cues by which a test and its ranks wait for each other, with no network."""

import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.ranks import LIMIT_SECONDS


def wait_until(condition):
    deadline = time.monotonic() + LIMIT_SECONDS / 4
    while not condition():
        assert time.monotonic() < deadline, "a cue never came"
        time.sleep(0.02)


@dataclass
class Cues:
    folder: Path

    def give(self, name):
        (self.folder / name).touch()

    def wait(self, *names):
        wait_until(lambda: all((self.folder / name).exists() for name in names))
