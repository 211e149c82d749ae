"""Reading many pieces at once gives what reading each would."""

import numpy as np
import pytest

from raypipe import DataError
from raypipe.util.documents import Documents
from tests import writers
from tests.support import numbered, pipeline, random_lengths, run, segments_of


def write_tokens(form, path, documents):
    mask = [[token % 3 > 0 for token in document] for document in documents]
    tokens = writers.flat(documents)
    {
        "megatron": lambda: writers.megatron(path.with_suffix(".bin"), documents, sentence=4),
        "datatrove": lambda: writers.datatrove(path.with_suffix(".ds"), documents),
        "datatrove masked": lambda: writers.datatrove(path.with_suffix(".ds"), documents, mask=mask),
        "llmq": lambda: writers.llmq(path.with_suffix(".bin"), tokens),
        "llmq masked": lambda: writers.llmq(path.with_suffix(".bin"), tokens, writers.flat(mask)),
        "llmc": lambda: writers.llmc(path.with_suffix(".bin"), tokens),
        "matrix": lambda: np.save(path, np.resize(tokens, (len(documents), len(documents[0])))),
    }[form]()


@pytest.mark.parametrize("files", [1, 4])
@pytest.mark.parametrize("form", ["megatron", "datatrove", "datatrove masked", "llmq", "llmq masked", "matrix"])
def test_pieces_read_together_are_the_pieces_read_apart(tmp_path, form, files):
    for number in range(files):
        lengths = [*random_lengths(20 - number, 9, number), 0, 0, 3, 0, 0]
        write_tokens(form, tmp_path / str(number), numbered(lengths, first=500 * number))
    generator, shards = np.random.default_rng(0), pipeline(tmp_path, seq_len=5)._plan()[0].shards
    for _ in range(30):
        pieces = []
        for shard in shards:
            edges = np.unique([0, *generator.integers(0, shard.num_samples, 8), shard.num_samples])
            kept = np.unique(generator.integers(0, len(edges) - 1, 5))
            pieces += [(shard, edges[piece], edges[piece + 1]) for piece in kept]
        each, starts, stops = zip(*pieces)
        together = each[0].reader.read_pieces([shard.reader for shard in each], np.array(starts), np.array(stops))
        apart = Documents.join([shard.read(start, stop) for shard, start, stop in pieces])
        assert together.lengths.tolist() == apart.lengths.tolist()
        assert together.segment_column("next_label").tolist() == apart.segment_column("next_label").tolist()
        for name in "input_ids", "labels":
            assert together.token_column(name).tolist() == apart.token_column(name).tolist()


def tokens_read(paths, splits=1):
    """Each token of one pass, with its file, its record, its place in that record and its label."""
    return sorted(
        (segment.file, segment.record, place, token, label)
        for batch in run(pipeline(paths, labels="shifted", splits=splits, global_size=64), splits)
        for segment, ids, labels in zip(batch.segments(), segments_of(batch), segments_of(batch, "labels"))
        for place, (token, label) in enumerate(zip(ids, labels), segment.offset)
    )


@pytest.mark.parametrize(
    "forms", [["llmq", "llmq masked", "llmc", "llmq"], ["megatron", "datatrove", "datatrove masked", "matrix"]]
)
def test_only_files_that_are_stored_alike_are_read_together(tmp_path, forms):
    for number, form in enumerate(2 * sorted(forms)):
        write_tokens(form, tmp_path / str(number), numbered(random_lengths(20, 9, number), first=500 * number))
    alone = [tokens_read(tmp_path / f"{number}.*[nsy]") for number in range(8)]
    for splits in 1, 3:
        assert tokens_read([tmp_path, tmp_path / "0.*[ns]"], splits) == sorted(writers.flat([*alone, alone[0]]))


@pytest.mark.parametrize("form", ["megatron", "datatrove", "llmq", "llmq masked", "matrix"])
@pytest.mark.parametrize("change", [b"", bytes(9999), None], ids=["emptied", "grown", "removed"])
def test_among_files_read_together_the_one_that_changed_is_named(tmp_path, form, change):
    for number in range(3):
        write_tokens(form, tmp_path / str(number), numbered([5] * 9))
    with pipeline(tmp_path).loader(engine="local") as loader:
        changed = min(tmp_path.glob("1.*"))
        changed.unlink() if change is None else changed.write_bytes(change)
        with pytest.raises(DataError, match=f"{changed.name} (changed during|is gone)"):
            list(loader)
