"""The guide to a run that goes wrong. Its blocks run in order, and each output that it shows is the real one."""

import io
import re
import shlex
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests import command, docs, writers
from tests.support import ROOT

pytestmark = pytest.mark.slow

WORDS = ["river", "stone", "lantern", "harbour", "meadow", "winter", "copper"]


def lay_out(folder):
    for part in range(4):
        texts = [f"The {WORDS[n % 7]} and the {WORDS[(n // 7 + part) % 7]}, page {50 * part + n}." for n in range(50)]
        writers.jsonl(
            folder / f"web/part-{part}.jsonl", [{"text": text, "score": n % 5} for n, text in enumerate(texts)]
        )
    writers.jsonl(folder / "curated/a.jsonl", [{"text": f"{n} and {n} make {2 * n}."} for n in range(200)])


def run_block(kind, block, names):
    if kind == "yaml":
        writers.write(Path(block.split()[1]), block)
    elif kind == "python":
        exec(block, names)
    for line in block.splitlines() if kind == "sh" else ():
        is_ours = line.startswith("raypipe ")
        print(command.text(*shlex.split(line)[1:]) if is_ours else subprocess.getoutput(line), end="")


def test_the_guide_runs_and_shows_what_it_prints(tmp_path, monkeypatch):
    lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    names, printed = docs.given_names(), ""
    for kind, block in re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/incidents.md").read_text()):
        if kind == "text":
            assert printed.replace(str(tmp_path), "/run").split() == block.split()
        with redirect_stdout(io.StringIO()) as output:
            run_block(kind, block, names)
        printed = output.getvalue()
