"""Following a page of the guide as a reader would, and comparing what it prints with what the page shows.

A block whose first line names a file, as `# run.yaml` does, is saved as that file. The other Python blocks of a page
run in one session, and its shell blocks run in the same folder. A `text` block shows what the block before it prints,
where a line that is `…` stands for any lines.

`python -m tests.guide PAGE` writes the real output into the blocks that differ from it.
"""

import io
import math
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

from tests import command, writers
from tests.support import ROOT, SMOL, tiny_llama

SHOWN_FOLDER = "/home/user/guide"
"""It is as long as a temporary folder's path, so tables stay aligned."""
BLOCK = re.compile(r"(?s)```(\w+)\n(.*?)```")
DECIMAL = re.compile(r"\d+\.\d+")


def run_command(line):
    """Gives what a command printed. Commands that install or test the project are only checked."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "raypipe":
        return command.text(*arguments)
    if program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        own = re.fullmatch(r"\.(?:\[(.*)])?", arguments[1])
        assert set(own[1].split(",") if own[1] else ()) <= extras.keys()
        assert set(arguments[2:]) <= set(extras["dev"])
        return ""
    if program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, capture_output=True, check=True)
        return ""
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def run_block(kind, block, names):
    if saved := re.match(r"# (\w+\.\w+)\n", block):
        writers.write(Path(saved[1]), block)
    elif kind == "sh":
        return "".join(map(run_command, block.replace("\\\n", "").splitlines()))
    else:
        assert kind == "python", f"Nothing would run this block:\n{block}"
        with redirect_stdout(io.StringIO()) as output:
            exec(block, names)
        return output.getvalue()
    return ""


def agrees(shown, printed):
    """Spaces may differ, and so may decimals by a little, as a loss does between processors."""
    parts = [re.escape(" ".join(part.split())) for part in DECIMAL.sub("DECIMAL", shown).split("…\n")]
    pattern = ".*".join(parts).replace("DECIMAL", f"({DECIMAL.pattern})")
    found = re.fullmatch(pattern, " ".join(printed.split()))
    return bool(found) and all(
        math.isclose(float(one), float(other), rel_tol=0.03, abs_tol=0.011)
        for one, other in zip(DECIMAL.findall(shown), found.groups())
    )


def with_real_output(page, names):
    """Runs a page's blocks in the current folder, and gives the page with the real output wherever it shows another."""
    printed = ""

    def replace(found):
        nonlocal printed
        kind, block = found.groups()
        if kind != "text":
            printed = run_block(kind, block, names).replace(str(Path.cwd()), SHOWN_FOLDER)
        return found[0] if kind != "text" or agrees(block, printed) else f"```text\n{printed}```"

    return BLOCK.sub(replace, page)


def follow(page):
    """Runs the text of a page, checks its output, and gives the names that its Python blocks defined."""
    names = {}
    assert with_real_output(page, names) == page
    return names


def read(name):
    return (ROOT / f"docs/guide/{name}.md").read_text()


@contextmanager
def tiny_chat_model():
    """Puts a tiny Llama in place of the chat model's weights. The tokenizer and its template stay the real ones."""
    from transformers import AutoModelForCausalLM

    load = AutoModelForCausalLM.from_pretrained

    def load_tiny(name, **options):
        return tiny_llama(49152, max_position_embeddings=2048) if name == SMOL else load(name, **options)

    with mock.patch.object(AutoModelForCausalLM, "from_pretrained", load_tiny):
        yield


if __name__ == "__main__":
    for path in [Path(name).absolute() for name in sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as folder, chdir(folder), tiny_chat_model():
            path.write_text(with_real_output(path.read_text(), {}))
