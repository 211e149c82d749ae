"""What an error tells the user to set, run or install exists, and cures the fault."""

import ast
import inspect
import re
import tomllib
from typing import get_args

import numpy as np
import pytest
import typer

import raypipe
from raypipe.cli.main import app
from raypipe.config import Config
from tests import command, writers
from tests.command import BYTES
from tests.support import ROOT, pipeline

SECTIONS = {
    name: set((get_args(field.annotation) or [field.annotation])[0].model_fields)
    for name, field in Config.model_fields.items()
}
PYTHON_NAMES = {"batch": raypipe.Batch, "loader": raypipe.Loader, "pipeline": raypipe.Pipeline, "raypipe": raypipe}
COMMANDS = typer.main.get_command(app).commands
OPTIONS = {option for one in COMMANDS.values() for parameter in one.params for option in parameter.opts}
EXTRAS = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
FOREIGN = {"weight: 0", "enable_thinking: true", "--repo-type", "--revision"}
"""These are a message's key, a template's variable and options of `hf download`."""


def messages(path):
    """Yields the sentences of a module that are no docstrings. A value that is filled in becomes a dot."""
    tree = ast.parse(path.read_bytes())
    skipped = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            skipped.update(node.values)
            text = "".join(part.value if isinstance(part, ast.Constant) else "·" for part in node.values)
        else:
            text = node.value if isinstance(node, ast.Constant) and node not in skipped else None
        if isinstance(text, str) and " " in text and not text.startswith(("<!doctype", "from ")):
            yield text


def unknown_names(text, options=OPTIONS):
    """Yields each setting, attribute, command, option, extra or page that a message names and raypipe lacks."""
    for owner, name in re.findall(r"(?<![\w./-])([a-z]+)\.([a-z_]+)\b(?!·)", text):
        attributes = PYTHON_NAMES.get(owner, object)
        known = {*SECTIONS.get(owner, ()), *dir(attributes), *inspect.get_annotations(attributes), "integrations"}
        if owner in SECTIONS | PYTHON_NAMES and name not in {*known, "json"}:
            yield f"{owner}.{name}"
    for setting, name in re.findall(r"`(([a-z_]+): [^`]*)`", text):
        if name not in set().union(SECTIONS, *SECTIONS.values()) and setting not in FOREIGN:
            yield name
    yield from set(re.findall(r"`raypipe ([a-z]+)", text)) - COMMANDS.keys()
    yield from set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)) - options - FOREIGN
    yield from {"".join(found) for found in re.findall(r"`(\w+)` extra|raypipe\[(\w+)]", text)} - EXTRAS
    yield from (page for page in re.findall(r"\bdocs/[\w/]+\.md|CHANGELOG\.md", text) if not (ROOT / page).exists())


def test_every_name_in_a_message_exists():
    found = []
    for path in [*ROOT.glob("raypipe/**/*.py"), *ROOT.glob("jobs/*.py")]:
        is_job = path.parent.name == "jobs"
        arguments = [node.arg for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.arg)]
        options = {f"--{name.replace('_', '-')}" for name in arguments} if is_job else OPTIONS
        found += [(path.name, name) for text in messages(path) for name in unknown_names(text, options)]
    assert found == []


def test_a_misspelt_name_is_noticed():
    text = "Set batch.size or `skip: true`, run `raypipe mend --all`, add the `gpu` extra, or read docs/none.md."
    assert list(unknown_names(text)) == ["batch.size", "skip", "mend", "--all", "gpu", "docs/none.md"]


def test_each_integration_has_an_extra():
    sources = "".join(path.read_text() for path in ROOT.glob("raypipe/integrations/**/*.py"))
    packages = set(re.findall(r'^require\(".*", "(\w+)"\)', sources, re.MULTILINE))
    assert len(packages) == 4
    assert packages <= EXTRAS


def error_of(source, tokenizer=BYTES, **settings):
    with pytest.raises(raypipe.RaypipeError) as caught:
        list(pipeline(source, tokenizer, **settings).loader(engine="local"))
    return str(caught.value)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("suffix", "sound", "bad"), [("txt", b"a", b"caf\xe9"), ("jsonl", b'{"text": "a"}', b"")])
def test_skipping_is_not_advised_if_every_file_is_one_bad_record(tmp_path, stream, suffix, sound, bad):
    for number in range(5):
        (tmp_path / f"{number}.{suffix}").write_bytes(bad or b'{"text": 3}')
    assert "on_error" not in error_of({"path": tmp_path, "stream": stream})
    for number in range(4):
        (tmp_path / f"{number}.{suffix}").write_bytes(sound)
    assert "`on_error: skip`" in error_of({"path": tmp_path, "stream": stream})


@pytest.mark.parametrize(("bad", "is_advised"), [(1, True), (6, False)])
def test_check_advises_skipping_only_where_a_run_would_skip(tmp_path, capsys, bad, is_advised):
    data = writers.jsonl(tmp_path / "a.jsonl", [{"text": "a"}] * (6 - bad) + [{"text": 1}] * bad)
    command.text("check", command.config(tmp_path, data, BYTES), status=1)
    assert ("on_error: skip" in capsys.readouterr().err) == is_advised


def test_a_transform_is_not_advised_for_files_that_cannot_have_one(tmp_path):
    np.arange(99, dtype="uint16").tofile(tmp_path / "a.bin")
    assert error_of({"path": tmp_path / "a.bin", "dtype": "uint16", "where": "a"}, None).endswith("Remove it.")


@pytest.mark.parametrize("setting", [{"stream": True}, {"where": "true"}])
def test_the_dtype_that_mds_shards_ask_for_goes_with_the_settings_of_tables(setting):
    source = {"path": ROOT / "tests/formats/mosaic/ids-bytes"} | setting
    assert "`dtype: int64`" in error_of(source, None)
    assert list(pipeline(source | {"dtype": "int64"}).loader(engine="local"))
