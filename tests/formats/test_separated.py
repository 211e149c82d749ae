"""Text files that hold many documents."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import DataError, StateError
from raypipe.formats import text
from tests import writers
from tests.support import GPT2, documents, left_out, pipeline, plain, refusal, remedy, run, texts

BYTES = {"type": "byte"}
LINES = st.lists(st.text("ab é", min_size=1, max_size=5).filter(str.strip), min_size=1, max_size=3)


@given(
    st.lists(LINES.map("\n".join), min_size=1, max_size=9),
    st.sampled_from([("\n\n", "\n\n"), ("\n\n", "\n\n\n"), ("<|end|>", "\n<|end|>\n"), ("<|end|>", "<|end|>")]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["a.txt", "a.txt.gz", "wiki.raw"]),
    st.booleans(),
)
def test_documents_are_the_same_however_the_file_is_saved(folder, found, marks, line_end, name, stream):
    separator, stored = marks
    data = f"\ufeff{stored.join(found)}{stored}".replace("\n", line_end).encode()
    path = writers.write(folder() / name, writers.CODECS["gz"](data) if name.endswith("gz") else data)
    assert texts({"path": path.parent, "separator": separator, "stream": stream}, seq_len=64) == found


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("separator", "stored"),
    [("\n\n", "é\n\n"), ("\n\n", "é\r\r"), ("\n\n", "\r\né\r\n\r\n\r\n"), ("<e>", "é\r\n<e>\r\n")],
)
def test_a_read_may_end_anywhere_in_a_separator_or_a_line_end(tmp_path, separator, stored, stream):
    """A file is read 256 KiB at a time. A line of spaces before each document moves another of its bytes there."""
    data, stored = b"", stored.encode()
    for cut in range(len(stored) + 1):
        data = data.ljust((cut + 1) * 2**18 - cut - 2) + stored[-1:] + b"a" + stored
    expected = ["a\né" if stored.startswith(b"\r") else "aé"] * (len(stored) + 1)
    source = {"path": writers.write(tmp_path / "a.txt", data), "separator": separator, "stream": stream}
    assert texts(source, seq_len=64) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_of_many_pieces_resumes_exactly_and_only_with_its_separator(tmp_path, stream):
    path = writers.write(tmp_path / "a.txt", "".join(f"{n} {'word ' * 2000}\r\n\r\n" for n in range(300)))
    source = {"path": path, "separator": "\n\n", "stream": stream}
    settings = {"seq_len": 16, "overlong": "truncate", "window_bytes": 2**19}
    with pipeline(source, BYTES, **settings).loader(engine="local") as loader:
        batches = list(loader)
        state = loader.state_dict(after=batches[60])
    assert sorted(segment.record for batch in batches for segment in batch.segments()) == list(range(300))
    assert list(map(plain, run(pipeline(source, BYTES, **settings), state=state))) == list(map(plain, batches[61:]))
    with pytest.raises(StateError):
        run(pipeline(source | {"separator": "\n"}, BYTES, **settings), state=state)


def test_a_bad_document_is_named_by_its_line_and_can_be_skipped(tmp_path):
    source = {"path": writers.write(tmp_path / "a.txt", b"one\ntwo\n\n\nthr\xffee\n\nfour"), "separator": "\n\n"}
    with pytest.raises(DataError, match="a.txt, line 5, starts a document that .*UTF-8"):
        texts(source)
    assert texts(source | {"on_error": "skip"}) == ["one\ntwo", "four"]
    assert left_out(pipeline(source | {"on_error": "skip"}, BYTES)) == {"bad_records": 1}


def test_a_file_too_large_for_one_record_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "RECORD_LIMIT", 5)
    path = writers.write(tmp_path / "a.txt", "one\n\ntwo")
    assert texts({"path": path} | remedy(refusal(path), "separator")) == ["one", "two"]


def test_a_separator_is_refused_for_other_files(tmp_path):
    writers.jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    assert "separator applies to text files" in refusal({"path": tmp_path, "separator": "\n"})


@pytest.mark.model
@pytest.mark.parametrize("between", ["\n<|endoftext|>\n", "<|endoftext|>"])
def test_files_that_spell_eos_between_documents_are_refused_until_a_setting_says_what_is_meant(tmp_path, gpt2, between):
    path = writers.write(tmp_path / "a.txt", between.join(["A fox ran.", "A duck swam."]))
    found = documents({"path": path} | remedy(refusal(path, GPT2), "separator"), GPT2)
    assert found == [gpt2.encode(story, add_eos=True) for story in ("A fox ran.", "A duck swam.")]
    assert len(documents({"path": path, "special_tokens": "text"}, GPT2)) == 1


@pytest.mark.parametrize(
    "prose", ["The token <|endoftext|> ends a text.", "Use `<|endoftext|>`, then `<|endoftext|>`."]
)
def test_prose_may_mention_eos(tmp_path, prose):
    assert texts(writers.write(tmp_path / "a.md", prose)) == [prose]


@pytest.mark.parametrize("stream", [False, True])
def test_a_blank_line_may_hold_spaces_as_in_wikitext(tmp_path, stream):
    path = writers.write(tmp_path / "wiki.txt", " \n = Rain = \n \n It falls . \n It stops . \n \n\t\n = Sun = \n \n")
    expected = [" = Rain = ", " It falls . \n It stops . ", " = Sun = "]
    assert texts({"path": path, "separator": "\n\n", "stream": stream}) == expected
