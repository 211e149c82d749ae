"""The reference's commands that need Ray."""

import re

from tests import command, docs, writers


def test_index_and_prepare_run_as_shown_and_the_page_names_their_json_keys(tmp_path, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    writers.write(tmp_path / "pipeline.yaml", docs.CONFIG.replace("data/", "[{path: data/, manifest: data.manifest}]"))
    for name in "index", "prepare":
        (line,) = docs.examples("commands", name, language="sh")
        keys = re.findall(r'(?m)^ +"(\w+)":', command.text(*line.split()[1:], "--json"))
        assert [key for key in keys if f"`{key}`" not in docs.sections("commands")[name]] == []
    assert (tmp_path / "data.manifest").exists()
    assert list(tmp_path.glob("prepared/**/*.idx"))
