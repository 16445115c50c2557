"""Calling the commands in this process."""

import json

from shardload.cli.main import main


def problems_of(capsys, folder, *flags):
    status = main(["check", str(folder), "--json", *flags])
    problems = json.loads(capsys.readouterr().out)["problems"]
    assert status == bool(problems)
    return problems


def call(capsys, *argv):
    status = main(list(map(str, argv)))
    return status, *capsys.readouterr()
