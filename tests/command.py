"""Running the `raypipe` command in this process."""

import io
import json
from contextlib import redirect_stdout

import pytest
import yaml

from raypipe.cli.main import main
from tests import writers
from tests.support import pipeline

BYTES = {"type": "byte"}
HOSTILE = "[red]a[/red] :smile: \x1b[2J\x9b31m\u202e\r\x07 <script>x</script> $\\bad{$"
ESCAPED = r"[red]a[/red] :smile: \x1b[2J\x9b31m\u202e\r\x07 <script>x</script> $\bad{$"


def text(*arguments, status=0):
    """What it printed, or else its error."""
    with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    code = ended.value.code
    assert (1 if isinstance(code, str) else code) == status, code
    return code if isinstance(code, str) else output.getvalue()


def data(*arguments, status=0):
    return json.loads(text(*arguments, "--json", status=status))


def config(folder, sources, tokenizer=None, **settings):
    """A file with flat settings, as `support.pipeline` takes them."""
    dumped = pipeline(sources, tokenizer, **settings).config.model_dump(exclude_defaults=True)
    return writers.write(folder / "config.yaml", yaml.safe_dump(dumped))


def exactly(value):
    return {"value": value, "estimated": False}


def about(value, rel=0.1):
    return {"value": pytest.approx(value, rel=rel), "estimated": True}
