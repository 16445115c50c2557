"""The rules of the house: imports go one way, names have one meaning, and devices have one seam."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter

from tests.mutations import MUTATIONS
from tests.support.making import ROOT

PATHS = {".".join(path.relative_to(ROOT).with_suffix("").parts[1:]): path for path in ROOT.glob("shardload/**/*.py")}
TREES = {module: ast.parse(path.read_text()) for module, path in PATHS.items()}


def imports_of(module):
    """The package's modules that a module imports anywhere: at its top, in a function, or for annotations."""
    names = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, module
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    found = set()
    for name in names:
        package, _, inner = name.partition(".")
        parent = inner.rpartition(".")[0]
        candidates = [inner, parent, f"{parent}.__init__"] if package == "shardload" else []
        found.update([candidate for candidate in candidates if candidate in TREES][:1])
    return found - {module}


def nodes_of(*kinds):
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, kinds):
                yield module, node


def test_each_layer_imports_only_from_those_above_it_in_the_architecture():
    table = (ROOT / "docs/architecture.md").read_text().partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)(?:\.py)?`", cell) for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)]
    level = {name: number for number, names in enumerate(rows) for name in names}
    assert level.keys() == {module.partition(".")[0] for module in TREES}
    for module in TREES:
        upward = [
            name for name in imports_of(module) if level[name.partition(".")[0]] > level[module.partition(".")[0]]
        ]
        assert not upward, module


def test_no_files_import_each_other():
    order = list(TopologicalSorter({module: imports_of(module) for module in TREES}).static_order())
    assert len(order) == len(TREES)


def test_no_two_types_share_a_name():
    homes = defaultdict(list)
    for module, node in nodes_of(ast.ClassDef):
        homes[node.name.lstrip("_")].append(module)
    for module, tree in TREES.items():
        for node in tree.body:
            targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
            if re.fullmatch(r"_?[A-Z][a-z]\w*", name := getattr(targets[0], "id", "")):
                homes[name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_no_loop_stands_in_for_an_if():
    found = []
    for module, loop in nodes_of(ast.For, ast.comprehension):
        branches = [loop.iter.body, loop.iter.orelse] if isinstance(loop.iter, ast.IfExp) else []
        is_optional = any(ast.unparse(branch) in ("()", "[]", "{}") for branch in branches)
        runs_once = isinstance(loop, ast.For) and isinstance(loop.body[-1], ast.Raise | ast.Return)
        if is_optional or runs_once:
            found.append(f"{module}:{loop.iter.lineno}")
    assert found == []


def test_no_variable_is_called_each():
    assert [f"{module}:{name.lineno}" for module, name in nodes_of(ast.Name) if name.id == "each"] == []


def test_only_devices_py_speaks_to_devices():
    calls = re.compile(r"torch\.(cuda|accelerator|Event|Stream|get_device_module)\b|pin_memory")
    assert [module for module, path in PATHS.items() if calls.search(path.read_text())] == ["devices"]


def test_every_mutation_still_finds_its_line():
    stale = [name for name, file, old, *_ in MUTATIONS if (ROOT / "shardload" / file).read_text().count(old) != 1]
    assert not stale
