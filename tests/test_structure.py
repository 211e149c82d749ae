"""Rules for the package's shape that import-linter, which keeps the layers apart, does not check."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "raypipe"


@pytest.fixture(scope="module")
def modules():
    """Each module's syntax tree by the parts of its name, such as ("raypipe", "plan", "__init__")."""
    paths = sorted(PACKAGE.rglob("*.py"))
    return {path.relative_to(PACKAGE.parent).with_suffix("").parts: ast.parse(path.read_bytes()) for path in paths}


def imported_by(module, modules):
    """Yields the package's modules that one imports anywhere, also in a function or for type checking alone."""
    for node in ast.walk(modules[module]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = [*module[: -getattr(node, "level", 0)], *(getattr(node, "module", None) or "").split(".")]
            for alias in node.names:
                name = (*filter(None, base), *alias.name.split("."))
                candidates = name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__")
                yield from [found for found in candidates if found in modules][:1]


def circles(modules):
    """Yields one circle of each folder that has any. Among its siblings, a subfolder counts as one module."""
    folders = defaultdict(lambda: defaultdict(set))
    for module in modules.keys() - {("raypipe", "__init__")}:  # It imports the public names only when they are used.
        for other in set(imported_by(module, modules)) - {module}:
            depth = next(depth for depth, (mine, its) in enumerate(zip(module, other)) if mine != its)
            folders[module[:depth]][other[depth]].add(module[depth])
    for folder, importers in folders.items():
        try:
            TopologicalSorter(importers).prepare()
        except CycleError as error:
            yield f"{'/'.join(folder)}: {' imports '.join(error.args[1])}"


def test_no_modules_of_a_folder_import_each_other_in_a_circle(modules):
    assert list(circles(modules)) == []


@pytest.mark.parametrize(
    "line", ["import raypipe.x.a", "from raypipe.x import a", "from ..a import A", "def f(): from raypipe.x.a import A"]
)
def test_a_circle_is_found_however_its_import_is_written(line):
    sources = {("raypipe", "x", "a"): "from raypipe.x.b.c import C", ("raypipe", "x", "b", "c"): line}
    (found,) = circles({name: ast.parse(source) for name, source in sources.items()})
    assert "a imports b" in found


def test_no_two_classes_share_a_name(modules):
    """A class within a class is known by both names, as `PipelineDataLoader.Config` is."""
    places = defaultdict(list)
    for module, tree in modules.items():
        classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        for node in classes:
            if not any(node in outer.body for outer in classes):
                places[node.name.lstrip("_")].append("/".join(module))
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_each_folder_says_what_belongs_there(modules):
    openings = {(*module[:-1], "__init__") for module in modules}
    assert [name for name in openings if name not in modules or not ast.get_docstring(modules[name])] == []


def test_one_module_outside_the_plan_and_the_config_asks_whether_a_source_is_streamed(modules):
    def asks(tree):
        called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
        return any(
            isinstance(node, ast.Attribute) and node.attr == "stream" and node not in called for node in ast.walk(tree)
        )

    # The formats have streams of bytes under the same name.
    others = {name: tree for name, tree in modules.items() if name[1] not in ("plan", "config", "formats")}
    assert [name for name, tree in others.items() if asks(tree)] == [("raypipe", "sources", "cataloguing")]
