"""Every public name has a docstring of its own."""

import ast
import inspect
from pathlib import Path

import pytest

import raypipe

PACKAGE = Path(raypipe.__file__).parent


def definitions(path):
    tree = ast.parse(Path(path).read_bytes())
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def undocumented(node):
    """Yields the name of a definition, and those of its public members, unless its docstring is whole sentences."""
    text = ast.get_docstring(node) or ""
    if len(text.split()) < 4 or not text.endswith("."):
        yield node.name
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(member, ast.ClassDef | ast.FunctionDef) and not member.name.startswith("_"):
            yield from (f"{node.name}.{name}" for name in undocumented(member))


@pytest.mark.parametrize("name", raypipe.__all__)
def test_a_public_name_and_its_members_have_docstrings(name):
    found = getattr(raypipe, name)
    own = [one for one in getattr(found, "__mro__", [found]) if one.__module__.startswith("raypipe.")]
    assert [name for one in own for name in undocumented(definitions(inspect.getfile(one))[one.__name__])] == []


def test_the_integrations_and_their_members_have_docstrings():
    """They are read and not imported, because each needs its trainer's package."""
    found = [node for path in PACKAGE.glob("integrations/**/*.py") for node in definitions(path).values()]
    public = [node for node in found if node.name.startswith("Pipeline")]
    assert len(public) == 5
    assert [name for node in public for name in undocumented(node)] == []
