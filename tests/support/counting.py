"""Counting calls, which guards speed without a clock."""

import re
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def counted_calls():
    """Yields how often this thread enters each file of the package, apart from those that make the system's reads."""
    calls = Counter()

    def count(frame, event, result):
        if event == "call" and re.search("/shardload/(?!storage)", frame.f_code.co_filename):
            calls[Path(frame.f_code.co_filename).name] += 1

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


@contextmanager
def all_calls():
    """Yields a list that gets an entry for each call that this thread's Python code makes, to C or to Python."""
    calls = []
    sys.setprofile(lambda frame, event, result: event in ("call", "c_call") and calls.append(None))
    try:
        yield calls
    finally:
        sys.setprofile(None)
