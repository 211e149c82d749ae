"""What all commands share: quick help, plain errors, and data that stays text."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from types import SimpleNamespace

import pytest

from raypipe.util import progress
from tests import command, docs, writers
from tests.command import BYTES, ESCAPED, HOSTILE
from tests.support import ROOT, python
from tests.tokenize.tiny import TEMPLATE, reply, save_tokenizer, user

# A background job inherits an ignored SIGINT.
INTERRUPTIBLE = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import raypipe.__main__"


def modules_after(*commands):
    script = f"""
import sys
from raypipe.cli.main import main
for command in {[list(map(str, arguments)) for arguments in commands]!r}:
    try:
        main(command)
    except SystemExit as end:
        assert not end.code, end.code
print(*sys.modules)
"""
    return set(python("-c", script).splitlines()[-1].split())


def test_help_loads_nothing_heavy():
    commands = [[name, "--help"] for name in ("inspect", "plan", "show", "check", "report", "index", "prepare")]
    heavy = {"numpy", "pyarrow", "raypipe.config", "rich", "matplotlib", "torch", "ray"}
    assert modules_after(["--help"], *commands) & heavy == set()


@pytest.mark.slow
def test_no_command_loads_ray_or_torch_for_text(tmp_path):
    data = writers.parquet(tmp_path / "a.parquet", text=["a", "b"])
    config = command.config(tmp_path, data, BYTES)
    assert modules_after(["inspect", data], ["plan", config, "--exact"], ["check", config]) & {"torch", "ray"} == set()
    assert (
        modules_after(["show", config], ["report", config, "-o", tmp_path / "a.html"]) & {"torch", "ray", "numba"}
        == set()
    )


@pytest.mark.model
def test_a_few_chats_are_shown_without_the_large_libraries_once_the_tokenizer_is_known(tmp_path):
    data = writers.jsonl(tmp_path / "a.jsonl", [{"messages": [user(f"Q{n}"), reply()]} for n in range(9)])
    (folder := tmp_path / "model").mkdir()
    save_tokenizer(folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "chat_template": TEMPLATE}
    writers.write(folder / "tokenizer_config.json", json.dumps(settings))
    config = command.config(tmp_path, data, str(folder))
    expected = command.text("show", config)
    assert modules_after(["show", config]) & {"torch", "transformers", "ray"} == set()
    assert python("-m", "raypipe", "show", config).strip() == expected.strip()
    writers.write(folder / "tokenizer_config.json", json.dumps(settings | {"extra_special_tokens": ["Q1"]}))
    assert "transformers" in modules_after(["show", config])


@pytest.mark.slow
def test_the_manuals_commands_run_and_it_names_every_json_key(tmp_path, monkeypatch):
    page = docs.reference("commands")
    docs.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, *arguments in map(str.split, re.findall(r"^raypipe (.*)", page, re.MULTILINE)):
        if name in ("index", "prepare"):  # These start Ray, so tests/cluster/test_reference.py runs them.
            continue
        printed = command.text(name, *arguments, *["--json"] * (name != "report"))
        keys = re.findall(r'^ {2,10}"(\w+)":', printed.partition('"config"')[0], re.MULTILINE)
        assert [key for key in keys if f"`{key}`" not in page] == []


def test_the_version():
    assert command.text("--version") == f"raypipe {metadata.version('raypipe')}\n"


def test_errors_are_one_message(tmp_path):
    config = command.config(tmp_path, writers.parquet(tmp_path / "a.parquet", input_ids=[[1]]))
    for message, arguments in {
        "missing does not exist": ["inspect", tmp_path / "missing"],
        "sources.dtype is 'float'": ["inspect", tmp_path, "--dtype", "float"],
        "config.yaml cannot be written: File exists": ["inspect", tmp_path / "a.parquet", "-o", config],
        "missing.yaml cannot be read": ["plan", tmp_path / "missing.yaml"],
        "missing.json cannot be read": ["show", config, "--state", tmp_path / "missing.json"],
        "a.parquet is neither JSON nor": ["show", config, "--state", tmp_path / "a.parquet"],
        "This is not a state": ["show", config, "--state", writers.write(tmp_path / "state", "[1]")],
        "rank is 2": ["show", config, "--rank", 2],
        "there is no folder": ["report", config, "-o", tmp_path / "missing/a.html"],
        "it exists, and is no .html file": ["report", config, "-o", config],
        "is a folder, not a config": ["plan", tmp_path],
    }.items():
        assert message in command.text(*arguments, status=1)


@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.slow
def test_a_closed_pipe_ends_the_command_quietly(tmp_path, options):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "raypipe", "inspect", writers.llmq(tmp_path / "a.bin", [1]), *options]
    done = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.slow
def test_ctrl_c_ends_the_command_quietly(tmp_path):
    os.mkfifo(config := tmp_path / "config.yaml")
    arguments = [sys.executable, "-c", INTERRUPTIBLE, "check", config]
    # Opening the pipe waits until the command reads its config.
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, cwd=ROOT) as process:
        # A signal that lands just before the read does not break it off, and is acted on when the pipe closes.
        with config.open("w"), suppress(subprocess.TimeoutExpired):
            process.send_signal(signal.SIGINT)
            process.wait(10)
        assert (process.stderr.read(), process.wait()) == (b"", 130)


def test_text_from_the_data_stays_text(tmp_path):
    stem = HOSTILE.replace("/", "|")
    data = writers.parquet(tmp_path / "good" / f"{stem}.parquet", **{HOSTILE: [HOSTILE]})
    source = {"path": data, "name": HOSTILE, "text": HOSTILE, "weight": 1}
    config = command.config(tmp_path, source, BYTES, seq_len=128, epoch_steps=1)
    commands = [["inspect", data.parent], ["plan", config], ["show", config]]
    outputs = [command.text(*arguments) for arguments in commands]
    assert all(ESCAPED in output for output in outputs)
    assert f"  trained │{ESCAPED[1:]}<eos>" in outputs[2]
    outputs += [command.text(*arguments, "--json") for arguments in commands]
    assert json.loads(outputs[-1])["rows"][0]["segments"][0]["source"] == HOSTILE

    bad = writers.jsonl(tmp_path / f"{stem}.jsonl", [{"text": [HOSTILE]}])
    outputs += [command.text(name, command.config(tmp_path, bad, BYTES), status=1) for name in ("check", "plan")]
    outputs.append(command.text("plan", tmp_path / stem, status=1))
    assert all(ESCAPED.replace("/", "|") in output for output in outputs[-3:])
    assert all(output.replace("\n", "").isprintable() for output in outputs)


def test_progress_is_an_occasional_plain_line_where_there_is_no_terminal(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: done)
    monkeypatch.setattr(progress, "time", clock)
    for total, lines in (5, []), (25, ["Work: 10 of 25", "Work: 20 of 25", "Work: 25 of 25"]):
        done = 0
        with progress.progress_bar("Work", total) as report:
            for done in range(total):
                report(done)
        assert capsys.readouterr().err.splitlines() == lines
