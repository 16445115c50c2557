"""The commands, as users run them."""

import json
import re
import tomllib

import pytest

from shardload.cli.main import main
from shardload.core.run import Runner
from tests.support.commands import call
from tests.support.making import COMMITTED, DOWN, ROOT, edited_tensors
from tests.support.models import dense_model, tiny_model
from tests.support.running import output_of, run


def test_the_main_job(demo_moe):
    flags = ["--tp", 2, "--ep", 2, "--device", "cpu", "--verify", "--generate", "Hi", "--max-new-tokens", 2]
    flags += ["--verbose"]
    result = run("launch/one_node.sh", 2, demo_moe, *flags)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"^(?:Loading|Verifying): .* in 0:", result.stderr, re.MULTILINE)) == 2
    assert re.search(r"shardload load\(.*\) on rank 1: reading and decoding took", result.stderr)
    assert re.search(
        r"rank +tp rank +ep rank +experts .* shapes read *\n.*\n +0 +0 +0 +0-3 .* 28 *\n +1 +1 +1 +4-7 .* 28",
        result.stdout,
    )
    assert re.search(
        r"kernel native-.*Verified: all 90 tensors.*64 against compressed-tensors", result.stdout, re.DOTALL
    )
    assert re.search("^Generated: Hi..", result.stdout, re.MULTILINE)


def test_perplexity_and_generation_match_transformers(demo_moe, tmp_path, capsys):
    from transformers import AutoTokenizer

    text = "the quick brown fox jumps over the lazy dog"
    (tmp_path / "text").write_text(text, encoding="utf-8-sig")
    flags = [
        "--dtype=float32",
        "--device=cpu",
        "--perplexity",
        tmp_path / "text",
        "--max-tokens=30",
        "--generate",
        text,
    ]
    report = json.loads(call(capsys, "load", demo_moe, *flags, "--max-new-tokens=4", "--json")[1])
    tokenizer, model = AutoTokenizer.from_pretrained(demo_moe), dense_model(demo_moe, tmp_path / "dense")
    tokens = tokenizer(text, return_tensors="pt").input_ids
    assert report["perplexity"] == pytest.approx(model(tokens[:, :30], labels=tokens[:, :30]).loss.exp().item(), 1e-4)
    assert report["generated"] == tokenizer.decode(model.generate(tokens, max_new_tokens=4)[0, -4:])


def test_the_granite_example(tmp_path, capsys):
    tiny_model("granitemoe").save_pretrained(tmp_path / "source")
    output_of("env", f"MODEL={tmp_path}/source", "examples/quantize_granite.sh", tmp_path / "w3", "--group-size=8")
    status, printed, _ = call(capsys, "load", tmp_path / "w3", "--tp=2", "--ep=2", "--rank=1", "--verify", "--json")
    report = json.loads(printed)
    assert (status, report["verified"]) == (0, True)
    assert report["ranks"][0]["experts"]["model.layers.1.block_sparse_moe.experts"] == [2, 3]


@pytest.mark.slow
def test_under_torchrun_an_error_is_said_once_and_every_rank_exits_with_2(moe):
    result = run("launch/one_node.sh", 3, moe, "--tp", 3)
    assert result.stderr.count("shardload: error:") == 1
    assert not re.search(r'File ".*shardload/\w+(/\w+)?\.py"', result.stderr)
    assert set(re.findall(r"exitcode *: (-?\d+)", result.stderr)) == {"2"}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["load", "--tp=2"], "needs 2 ranks or a multiple, but this job has 1. Run `torchrun --nproc-per-node 2"),
        (["load", "--dtype=int8"], "--dtype must be"),
        (["load", "--device=abacus"], "The device 'abacus' cannot be used"),
        (["load", "--generate=Hi"], "has no tokenizer"),
        (["plan", "--tp=3"], "tp can be 1, 2, 4"),
        (["plan", "--tp=x"], "argument --tp: must be a whole number"),
        (["plan", "--memroy=80GB"], "--memroy (did you mean --memory?). See `shardload plan --help`"),
        (["plan", "--bogus"], "--bogus. See `shardload plan --help`"),
        (["plan", "--ep=2", "--expert-map=[[0,1],"], "not valid JSON"),
        (["plan", "--ep=2", "--expert-map=nowhere.json"], "nowhere.json is neither"),
    ],
    ids=str,
)
def test_a_users_error_is_one_line_and_status_2(moe, capsys, argv, message):
    status, printed, complaint = call(capsys, *argv, moe)
    assert (status, printed) == (2, "")
    assert complaint.count("shardload: error: ") == 1
    assert message in complaint.splitlines()[-1]


BAD_ARGUMENTS = {
    "inspect": "--storage-option=x --config=nowhere.json --deep",
    "check": "--deep=1 --config=nowhere.json",
    "diff": "--tolerance=-1 --tolerance=nan --tolerance=x --rule=x --config-b=nowhere.json",
    "plan": "--tp=0 --ep=-1 --pp=1.5 --etp=0 --align=x --vocab-multiple=0 --stage-layers=1,x --stage-layers=1,1 "
    "--expert-map=[[0],[1]] --rule=x=y --dtype=x --regrid --ranks=0 --ranks=99999 --memory=80 --memory=0GB --memory=x",
    "plan --ranks=2": "--tp=4 --stage-layers=2 --expert-map=[[0,1,2,3]]",
    "load": "--rank=-1 --device=x --exchange=x --timeout=0 --max-new-tokens=0 --max-tokens=x --perplexity=nowhere",
    "export --format=w4a16": "--group-size=0 --max-file-mb=0 --rule=x --like=x --format=w9a16",
}


@pytest.mark.parametrize(
    ("command", "flag"), [(command, flag) for command, flags in BAD_ARGUMENTS.items() for flag in flags.split()]
)
def test_a_bad_argument_gets_one_line_that_names_the_flag(command, flag, moe, tmp_path, capsys):
    name, *others = command.split()
    second = {"diff": [moe], "export": [tmp_path]}.get(name, [])
    status, printed, complaint = call(capsys, name, moe, *second, *others, flag)
    assert (status, printed, complaint.count("\n")) == (2, "", 1)
    assert flag.partition("=")[0] in complaint


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"shardload {version}\n"


def test_verify_finds_a_single_wrong_element(moe, capsys, monkeypatch):
    original = Runner.run

    def corrupting(runner, after_batch):
        original(runner, after_batch)
        runner.program.destinations[0][3, 5] += 1

    monkeypatch.setattr(Runner, "run", corrupting)
    status, printed, _ = call(capsys, "load", moe, "--verify", "--device=cpu")
    assert status == 1
    assert re.search(r"FAILED.* 1 tensors differ: lm_head\.weight on rank 0 \(1 elements\)", printed)


@pytest.mark.parametrize("name", ["ct-qwen3_moe-w3a16-g32-asym-aligned-old", "modelopt-gptoss-fp8_pc_pt"])
def test_verify_names_the_plain_decoder_where_compressed_tensors_cannot_read(name, capsys):
    flags = ["--tp=2", "--rank=1", "--vocab-multiple=100", "--dtype=fp32", "--verify"]
    status, printed, _ = call(capsys, "load", COMMITTED / name, *flags)
    assert status == 0
    assert re.search("Verified.*against the plain decoder", printed)


def test_the_verifier_shares_no_code_with_the_loader():
    shared = {"verify", "errors", "versions"}  # the last two only word a refusal
    for path in (ROOT / "shardload" / "verify").glob("*.py"):
        assert set(re.findall(r"(?:from|import) shardload\.?(\w*)", path.read_text())) <= shared


def test_inspect(own_moe, capsys):
    with edited_tensors(own_moe) as tensors:
        tensors["[red]\x1b[2J"] = tensors["model.norm.weight"].clone()
    status, printed, _ = call(capsys, "inspect", own_moe)
    assert status == 0
    assert re.search(r"experts\.\*\.down_proj\.weight +\(128, 96\) +weight_shape +\S+int3-g32-asym +8", printed)
    assert r"[red]\x1b[2J" in printed
    assert json.loads(call(capsys, "inspect", own_moe, "--json")[1])["weights"][DOWN]["shape"] == [128, 96]


def test_plan(moe, capsys, tmp_path):
    (tmp_path / "map.json").write_text("[[3, 0, 1], [2]]")
    flags = ["--ep=2", "--pp=2", "--expert-map", tmp_path / "map.json"]
    rows = re.findall(r"\d +\d +(\d) +(\d) +([\d,-]+) .*iB +(█+)", call(capsys, "plan", moe, *flags)[1])
    assert [row[1:3] for row in rows] == [("0", "3,0-1"), ("0", "2"), ("1", "3,0-1"), ("1", "2")]
    assert len(rows[0][3]) > len(rows[1][3])
    assert json.loads(call(capsys, "plan", moe, *flags, "--json")[1])["ranks"][3]["layers"] == [1]


def test_help_does_not_import_torch():
    result = run("python", "-X", "importtime", "-m", "shardload.load", "--help")
    assert "--expert-map" in result.stdout
    assert "torch" not in result.stderr
