"""What programs are written against. Names and arguments may be added, and none may change or go."""

import inspect
import re

import shardload
from shardload.cli.arguments import parser
from tests.support.making import ROOT

PINNED = ROOT / "tests" / "public.txt"


def signature_of(function):
    parameters = (
        parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(function).parameters.values()
    )
    return str(inspect.Signature(list(parameters)))


def surface():
    for name in shardload.__all__:
        value = getattr(shardload, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name}({value.__base__.__name__})"
        elif name in ("Checkpoint", "Plan", "Report", "Shard"):  # made by the library alone
            members = {*vars(value), *getattr(value, "__dataclass_fields__", ())}
            for member in sorted(key for key in members if not key.startswith("_")):
                method = vars(value).get(member)
                yield f"{name}.{member}{signature_of(method) if inspect.isfunction(method) else ''}"
        else:
            yield name + signature_of(value)
    yield f"WeightSync.run{signature_of(shardload.WeightSync.run)}"
    for method in ("update", "add", "remove", "close"):
        yield f"Servers.{method}{signature_of(getattr(shardload.Servers, method))}"
    yield " ".join(["shardload", *re.findall(r"--[a-z-]+", parser().format_usage())])
    for command, own in parser()._subparsers._group_actions[0].choices.items():
        yield " ".join(["shardload", command, *sorted(set(re.findall(r"--[a-z-]+", own.format_usage())))])


def test_the_public_names_signatures_and_flags_are_as_pinned():
    assert list(surface()) == PINNED.read_text().splitlines()
