"""A format is one class and one registration."""

import pytest

from raypipe import ConfigError
from raypipe.formats import registry
from raypipe.formats.reader import Reader, Totals
from raypipe.formats.tables.dicts import DictTable
from tests import command, writers
from tests.indexing import index
from tests.support import pipeline, plain, refusal, run, texts

BYTES = {"type": "byte"}
WORDS = [f"word{number}" for number in range(60)]


class ToyReader(Reader, DictTable):
    """The file is the word TOY, and then one word for each record."""

    names, suffixes, magics = ("toy",), (".toy",), (b"TOY ",)

    def count(self, scanner):
        self.words = self.file.head(self.file.size).decode().split()[1:]
        self.use_columns({"text": "scalar"}, has_records=True)
        return Totals.of_groups([(10, 60)] * (len(self.words) // 10))

    def read(self, start, stop):
        return [{"text": word} for word in self.words[start:stop]]


@pytest.fixture
def toys(tmp_path):
    registry.READERS.append(ToyReader)
    for number in range(2):
        writers.write(tmp_path / f"data/{number}.toy", " ".join(["TOY", *WORDS[30 * number :][:30]]))
    writers.write(tmp_path / "data/notes.txt", "These are no data.")
    yield tmp_path / "data"
    registry.READERS.remove(ToyReader)


@pytest.mark.parametrize("stream", [False, True])
def test_a_new_format_is_found_selected_from_indexed_and_resumed(toys, stream):
    source = {"path": toys, "stream": stream}
    assert texts(source) == texts(source | {"format": "toy"}) == WORDS
    assert texts(source | {"where": "text LIKE '%7'"}) == WORDS[7::10]
    index(pinned := source | {"manifest": toys.parent / "manifest"})
    shuffled = pipeline(pinned, BYTES, window_bytes=100)
    with shuffled.loader(engine="local") as loader:
        batches = list(loader)
        state = loader.state_dict(after=batches[6])
    assert sum(len(batch.segments()) for batch in batches) == len(WORDS)
    assert list(map(plain, run(shuffled, state=state))) == list(map(plain, batches[7:]))


def test_its_magic_and_its_columns_are_known_to_the_commands(toys):
    found = command.data("inspect", (toys / "0.toy").rename(toys / "renamed"))
    assert (found["formats"], found["documents"]) == (["toy"], 30)
    assert found["columns"] == [{"name": "text", "type": "string", "read_as": "text"}]
    assert refusal(writers.write(toys / "a.xyz", "?")).endswith("megatron, toy.")


def test_an_unknown_format_is_refused_at_once():
    with pytest.raises(ConfigError, match="sources.format is 'toy', but it should be auto or one of parquet, arrow"):
        pipeline({"path": "nowhere", "format": "toy"})
