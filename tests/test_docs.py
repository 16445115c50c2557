"""Every code block of the manual runs here, or its first line says what it needs.

The README's recipes on a real model run in tests/engines/vllm/test_manual.py.
"""

import logging
import re
import shutil

import pytest

from shardload.cli.main import main
from tests.support.making import ROOT
from tests.support.manual import FENCED, PAGES, blocks_of, commands_in
from tests.support.running import TORCHRUN, output_of

BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(FENCED.findall(page.read_text()), start=1)
}
NEEDS = re.compile(r"# Needs \w.{5,}\n")
ON_THE_REAL_MODEL = [
    code
    for heading in ("Five jobs", "Fine-tune and release", "Publish versions")
    for code in blocks_of("README.md", heading)
]
TINY = "build/tiny-w3a16"
PLACEHOLDERS = {"CKPT": TINY, "SOURCE": TINY, "RELEASE": TINY}


def runnable(language):
    return [
        name
        for name, (own, code) in BLOCKS.items()
        if own == language and not NEEDS.match(code) and code not in ON_THE_REAL_MODEL
    ]


def commands_of(name, program):
    lines = commands_in(BLOCKS[name][1])
    places = PLACEHOLDERS | {"DEST": f"build/{program}-dest"}
    return [[places.get(word, word) for word in line[1:]] for line in lines if line[0] == program]


@pytest.fixture
def after_the_demo(demo_moe, tmp_path, monkeypatch):
    """Each block starts as a reader's would, in a clone with the demo's model."""
    shutil.copytree(demo_moe, tmp_path / TINY)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    yield
    logging.getLogger("shardload").setLevel(logging.NOTSET)


def test_every_block_is_run_below_or_says_what_it_needs_or_is_no_code():
    assert sum(page.read_text().count("```") for page in PAGES) == 2 * len(BLOCKS)
    for name, (language, code) in BLOCKS.items():
        assert language in ("python", "bash", "text"), name
        if language == "python":
            compile(code, name, "exec")
        elif name in runnable("bash"):
            programs = {line.split()[0] for line in code.replace("\\\n", "").splitlines() if line}
            assert programs <= {"shardload", "torchrun", "#"}, f"{name} must begin with '# Needs ...'"


@pytest.mark.parametrize("name", runnable("python"))
def test_python(name, after_the_demo):
    assert "assert" in BLOCKS[name][1]
    exec(BLOCKS[name][1], {})


@pytest.mark.parametrize("name", [name for name in runnable("bash") if commands_of(name, "shardload")])
def test_commands(name, after_the_demo):
    for argv in commands_of(name, "shardload"):
        assert main(argv) == 0, argv


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in runnable("bash") if commands_of(name, "torchrun")])
def test_commands_under_torchrun(name, after_the_demo, tmp_path):
    for flag, ranks, *argv in commands_of(name, "torchrun"):
        output_of(*TORCHRUN, flag, min(int(ranks), 2), *argv, cwd=tmp_path)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_has_its_target_and_the_readme_lists_every_page():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text())):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert not [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()]


def test_the_manual_is_short():
    pages = [page for page in PAGES if page.name not in ("architecture.md", "families.md")]
    assert sum(len(page.read_text().split()) for page in pages) <= 22_000
