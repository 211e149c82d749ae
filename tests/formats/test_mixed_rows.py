"""Tables with a schema whose rows hold their content under differing columns."""

import pyarrow as pa
import pytest

from raypipe import DataError
from tests import writers
from tests.support import documents

BYTES = {"type": "byte"}


def stored(path, rows):
    rows = [dict.fromkeys(writers.flat(rows)) | row for row in rows]
    if path.suffix != ".lance":
        return {"path": writers.table(path, rows)}
    import lance

    lance.write_dataset(pa.Table.from_pylist(rows), path)
    return {"path": path}


@pytest.mark.parametrize("form", ["parquet", "arrow", pytest.param("lance", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("usual", "other", "named"),
    [
        (
            {"prompt": "a", "completion": "b"},
            {"instruction": "c", "output": "d"},
            {"prompt": "prompt", "ignore": ["instruction"]},
        ),
        ({"input_ids": [1, 2]}, {"text": "a"}, {"tokens": "input_ids"}),
    ],
)
def test_a_row_with_other_columns_is_not_taken_for_an_empty_one(tmp_path, form, stream, usual, other, named):
    rows = [row | {"id": number} for number, row in enumerate([usual] * 20 + [{}, other, usual])]
    source = stored(tmp_path / f"a.{form}", rows) | {"stream": stream}
    with pytest.raises(DataError, match=r"record 21, has \['.* where others have .* Name the column"):
        documents(source, BYTES)
    for settings in named, {"where": "id != 21"}:
        assert len(documents(source | settings, BYTES)) == 21
