"""Long work shows its progress: as a bar on a terminal, and as plain lines elsewhere."""

import io
import json
import os
import pty
import re
import select
from contextlib import contextmanager, redirect_stderr

import pytest

from shardload import WeightPublisher, open_checkpoint
from shardload.cli.display import size
from shardload.core import progress
from shardload.core.progress import Meter
from shardload.ranks.communicator import Communicator
from tests.support.commands import call
from tests.support.making import ROOT

STORED = ROOT / "tests" / "stored"


def finished(stderr):
    """The total that each finished step showed."""
    steps = re.findall(r"^(.*): ([\d.]+)/\2 (.iB) in \d:\d\d:\d\d$", stderr, re.MULTILINE)
    return {label: f"{number} {unit}" for label, number, unit in steps}


def test_an_export_shows_the_bytes_that_it_writes_and_a_diff_those_that_it_reads(moe, tmp_path, capsys):
    command = ["export", moe, tmp_path, "--format=bf16", "--overwrite"]
    _, printed, shown = call(capsys, *command, "--json")
    report = json.loads(printed)
    assert shown == ""
    assert finished(call(capsys, *command)[2]) == {"Exporting": size(report["bytes_written"])}
    both = size(report["source_bytes"] + report["bytes_written"])
    assert finished(call(capsys, "diff", moe, tmp_path)[2]) == {"Comparing": both}
    assert call(capsys, "diff", moe, tmp_path, "--json")[2] == ""


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        ("export-1", ["Checking values"]),
        ("snapshot-1", ["Checking shards"]),
        ("store-1", ["Checking checksums", "Checking values"]),
    ],
)
def test_only_a_deep_check_shows_progress(source, steps, capsys):
    assert list(finished(call(capsys, "check", STORED / source, "--deep")[2])) == steps
    assert call(capsys, "check", STORED / source)[2] == ""
    assert call(capsys, "check", STORED / source, "--deep", "--json")[2] == ""


def test_publishing_counts_until_a_whole_version_is_written(moe, tmp_path, capsys):
    publisher, heard = WeightPublisher(moe, tmp_path, moe, full_every=2), []
    publisher.publish(progress=lambda *counts: heard.append((*counts, bool(list(tmp_path.rglob("*.safetensors"))))))
    done, (total, *totals), has_files = zip(*heard, strict=True)
    assert (done[0], done[-1], set(totals), has_files[-1]) == (0, total, {total}, True)
    assert list(done) == sorted(set(done))
    assert capsys.readouterr() == ("", "")
    for _ in range(2):
        publisher.publish(progress=True)
    shown = finished(capsys.readouterr().err)
    assert list(shown) == ["Packing version 2", "Packing version 3", "Writing version 3"]
    assert set(shown.values()) == {size(stored_bytes(tmp_path))}


def stored_bytes(store):
    checkpoint = open_checkpoint(store)
    return sum(tensor.nbytes for _, tensor in checkpoint.stream())


@pytest.mark.filterwarnings("always")
def test_an_export_is_written_though_nobody_reads_its_progress_or_warnings(moe, tmp_path, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as stream, redirect_stderr(stream):
        status, printed, _ = call(capsys, "export", moe, tmp_path, "--format=nvfp4")
    assert (status, printed[:5]) == (0, "Wrote")
    assert open_checkpoint(tmp_path).weights.keys() == open_checkpoint(moe).weights.keys()


@contextmanager
def stderr_on(reader, writer):
    """Yield a function that reads standard error until a pattern appears, and returns all so far."""
    shown = b""

    def read_until(pattern):
        nonlocal shown
        while not re.search(pattern.encode(), re.sub(rb"\x1b\[[\d;?]*\w", b"", shown)):
            assert select.select([reader], [], [], 60)[0], shown
            shown += os.read(reader, 1 << 16)
        return shown.decode(errors="replace")

    with open(reader), open(writer, "w", encoding="utf-8") as stream, redirect_stderr(stream):
        yield read_until


@pytest.mark.parametrize("where", ["terminal", "torchrun", "pipe"])
def test_work_under_way_shows_its_bytes_and_the_time_left(where, monkeypatch):
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "COLUMNS"):
        monkeypatch.delenv(variable, raising=False)
    if where == "torchrun":
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with stderr_on(*(os.pipe() if where == "pipe" else pty.openpty())) as read_until:
        with Meter.among(Communicator(), True).counting(4, "Working", unit_bytes=1 << 30) as advance:
            advance(1)
            read_until(r"Working.* 1\.0/4\.0 GiB,? \d:\d\d:\d\d left")
        shown = read_until(r"Working.* 4\.0/4\.0 GiB in \d:\d\d:\d\d")
    assert ("━" in shown) == ("\x1b" in shown) == (where == "terminal")
