"""Each function makes a source's settings from a folder and some records, which the source must give back in order."""

import pyarrow as pa

from tests import writers


def dicts(folder, records):
    return {"data": records}


def arrow(folder, records):
    return {"data": pa.Table.from_batches(pa.Table.from_pylist(records).to_batches(7))}


def pandas(folder, records):
    return {"data": pa.Table.from_pylist(records[::-1]).to_pandas().iloc[::-1]}


def polars(folder, records):
    import polars

    return {"data": polars.from_arrow(pa.Table.from_pylist(records))}


def dataset(folder, records):
    """It is backed by files, which hold each record twice and in another order."""
    import datasets

    datasets.Dataset.from_list(records[::-1] * 2).save_to_disk(folder / "saved", num_shards=2)
    stored = datasets.load_from_disk(folder / "saved")
    once = stored.filter(lambda _, number: number >= len(records), with_indices=True)
    return {"data": once.select(range(len(records) - 1, -1, -1))}


def lance(folder, records):
    """The table has several fragments, and a deleted row before each record."""
    import lance

    rows = [record | {"gone": gone} for record in records for gone in (True, False)]
    table = lance.write_dataset(pa.Table.from_pylist(rows), folder / "a.lance", max_rows_per_file=len(records) // 2 + 1)
    table.delete("gone")
    return {"path": folder / "a.lance"}


def mds(folder, records, codec=None):
    kinds = {str: "str", int: "int"}
    columns = {name: kinds.get(type(value), "json") for name, value in records[0].items()}
    columns |= dict.fromkeys(columns.keys() & {"input_ids", "labels"}, "ndarray:int32")
    return {"path": writers.mds(folder, [records], columns, codec)}


def mds_zstd(folder, records):
    return mds(folder, records, "zstd")


OBJECTS = [dicts, arrow, pandas, polars, dataset]
MAKERS = [*OBJECTS, lance, mds, mds_zstd]
