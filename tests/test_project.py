"""Imports flow one way, and the mutations fit the code."""

import re

from tests.mutations import MUTATIONS
from tests.support.making import ROOT


def test_each_folder_imports_only_from_those_above_it_in_the_architecture():
    order = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert set(order) == {path.parent.name for path in ROOT.glob("shardload/*/__init__.py")}
    for at, folder in enumerate(order):
        for path in ROOT.glob(f"shardload/{folder}/**/*.py"):
            text = path.read_text()
            if folder == "families":  # its blocks name weights and layouts in annotations only
                text = re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "", text)
            imported = set(re.findall(r"^\s*(?:from|import) shardload\.?(\w*)", text, re.MULTILINE))
            assert imported <= {"allow", "boxes", "errors", "versions", *order[: at + 1]}, path


def test_every_mutation_still_finds_its_line():
    stale = [name for name, file, old, *_ in MUTATIONS if (ROOT / "shardload" / file).read_text().count(old) != 1]
    assert not stale
