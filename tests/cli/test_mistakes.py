"""A mistyped word is answered with a suggestion, before torch is imported."""

import re

import pytest

from shardload.cli.arguments import parser
from tests.cli.running import refusal_of
from tests.support.running import TORCHRUN, run

MISTAKES = {
    "laod model": "load",
    "convert in out": "export",
    "help": "--help",
    "--verison": "--version",
    "inspect model --jsno": "--json",
    "check model --allow incomplete": "incomplete_model",
    "plan model --dtype BFlaot16": "bfloat16",
    "plan model -tp 2": "--tp",
    "plan model --tensor-parallel-size=2": "--tp",
    "diff a --tolerence 0.1": "--tolerance",
    "load model --exchange alwys": "always",
    "load model --rule *.q_proj=colwize": "colwise",
    "load model --device gpu:1": "cuda:1",
    "export in out --fromat bf16": "--format",
    "export in out --format int4": "w4a16",
    "export in out --like release --rounding neerest": "nearest",
}
LOGGING_IMPORTS = ("env", "PYTHONPROFILEIMPORTTIME=1")


def imports_of_torch(stderr):
    return len(re.findall(r"^import time:.*\| +torch$", stderr, re.MULTILINE))


def suggests(meant, complaint):
    return complaint.count("shardload: error: ") == 1 and f"id you mean {meant}?" in complaint


def test_no_mistake_imports_torch():
    script = (
        "import sys; from shardload.cli.main import main\n"
        "print(*[main(words.split()) for words in sys.argv[1:]], 'torch' in sys.modules)"
    )
    result = run("python", "-c", script, *MISTAKES)
    assert result.stdout.split() == ["2"] * len(MISTAKES) + ["False"]
    for meant, complaint in zip(MISTAKES.values(), result.stderr.splitlines(), strict=True):
        assert suggests(meant, complaint), complaint


@pytest.mark.parametrize(
    "command",
    ["shardload load", "python -m shardload load", "python -m shardload.load", "launch/nodes.sh 2 1 127.0.0.1:1 1"],
)
def test_every_way_to_start_a_command(command):
    result = run(*LOGGING_IMPORTS, *command.split(), "model", "--dtype=flaot32")
    assert (result.returncode, result.stdout, imports_of_torch(result.stderr)) == (2, "", 0)
    assert "import time:" in result.stderr
    assert suggests("float32", result.stderr)


def test_under_torchrun_one_rank_answers_and_only_torchrun_imports_torch():
    command = [*TORCHRUN, "--nproc-per-node=2", "-m", "shardload.export", "in", "out", "--format=mxpf4"]
    result = run(*LOGGING_IMPORTS, *command)
    assert len(re.findall(r"\| +shardload\.cli\.main$", result.stderr, re.MULTILINE)) == 2
    assert imports_of_torch(result.stderr) == 1
    assert suggests("mxfp4", result.stderr)
    assert set(re.findall(r"exitcode *: (-?\d+)", result.stderr)) == {"2"}


@pytest.mark.parametrize("words", ["", "abacus", "plan model --dtype=int8", "load model --allow=everything"])
def test_a_word_that_is_near_no_name_gets_the_list(words, capsys):
    complaint = refusal_of(capsys, *words.split())
    assert re.search(r"one of( the commands)? \w+, \w+, ", complaint)
    assert "you mean" not in complaint


def test_values_that_look_like_mistakes_are_taken():
    args = parser().parse_args(["load", "--device=npu:0", "--generate", "--a b", "--dtype=torch.Half", "--", "-model"])
    assert (args.device, args.generate, args.dtype, args.checkpoint) == ("npu:0", "--a b", "half", "-model")
    assert parser().parse_args(["export", "in", "out", "--format=W4A16", "--group-size", "-1"]).group_size == -1
