"""The code blocks of the README and the manual."""

import re
import shlex

from tests.support.making import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def blocks_of(page, heading=""):
    """The code of a page's blocks, or of those between a heading and the next."""
    text = (ROOT / page).read_text()
    if heading:
        text = re.split(r"\n##+ ", text.split(f"# {heading}\n")[1])[0]
    return [code for _, code in FENCED.findall(text)]


def commands_in(code):
    """The words of each command in a block of bash."""
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines())
    return [line for line in lines if line]
