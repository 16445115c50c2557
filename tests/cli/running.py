"""Running a command in this process, and reading what it printed."""

import json

from shardload.cli.main import main


def reports_of(capsys, source, ranks, *flags):
    """Each rank's report of a verified load."""
    reports = []
    for rank in range(ranks):
        status = main(["load", str(source), f"--rank={rank}", "--verify", "--json", "--device=cpu", *flags])
        printed, complaint = capsys.readouterr()
        assert status == 0, complaint
        assert json.loads(printed)["verified"]
        reports += json.loads(printed)["ranks"]
    return reports


def refusal_of(capsys, *argv):
    assert main(list(map(str, argv))) == 2
    return capsys.readouterr().err
