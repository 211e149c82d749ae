"""A tokenizer must not be fitted on held-out text."""

import pytest

from tests import writers
from tests.support import pipeline, run, segments_of


@pytest.mark.parametrize("stream", [False, True])
def test_texts_leaves_out_what_another_source_holds_out_and_copies_of_it(tmp_path, stream):
    records = [{"text": f"Text {number}"} for number in range(40)]
    first, copy = (writers.jsonl(tmp_path / name, records) for name in ("a.jsonl", "b.jsonl"))
    sources = [
        source | {"stream": stream} for source in ({"path": first, "holdout": 5}, {"path": first}, {"path": copy})
    ]
    made = pipeline(sources, {"type": "byte", "add_eos": False})
    held = {bytes(ids).decode() for batch in run(made.validation()) for ids in segments_of(batch)}
    assert len(held) == 5
    assert list(made.texts()) == 3 * [record["text"] for record in records if record["text"] not in held]
