"""A manifest with a right checksum and wrong values, as another program might write."""

import hashlib
import struct
from dataclasses import replace

import pytest

from raypipe import DataError
from raypipe.sources.manifest import Manifest
from tests import writers
from tests.indexing import index
from tests.support import documents, numbered


@pytest.fixture
def source(tmp_path):
    for name in "a.jsonl", "b.arrow":
        writers.table(tmp_path / "data" / name, [{"input_ids": ids} for ids in numbered([2] * 8)])
    index(source := {"path": tmp_path / "data", "manifest": tmp_path / "manifest"})
    return source


def with_entry(number=0, **changes):
    def change(manifest):
        entry = manifest.entries[number]
        own = {name: changes[name] for name in changes.keys() & entry._fields}
        counted = entry.counted._replace(**{name: changes[name] for name in changes.keys() - own.keys()})
        manifest.entries[number] = entry._replace(counted=counted, **own)
        return manifest

    return change


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: replace(manifest, settings={}),
        lambda manifest: replace(manifest, folders=[]),
        lambda manifest: replace(manifest, examples=[]),
        with_entry(path=1),
        with_entry(size=None),
        with_entry(name="x" * 5000),
        with_entry(layout="{}"),
        with_entry(sidecars="[1]"),
        with_entry(samples=9),
        with_entry(groups=b"odd"),
        with_entry(samples=2**40, num_bytes=9, groups=struct.pack("<2q", 2**40, 9)),
        with_entry(scan="[]"),
        with_entry(scan='[{"input_ids":"list"},[[9,1,0,8,99]]]'),
        with_entry(1, scan='{"batches":[[8,[]]]}'),
    ],
)
def test_values_that_cannot_be_right_are_refused(source, change):
    source["manifest"].write_bytes(change(Manifest.decode(source["manifest"].read_bytes(), "")).encode())
    with pytest.raises(DataError, match="manifest .* is damaged|damaged entry in the source's manifest"):
        documents(source)


def test_rows_that_would_decompress_to_gigabytes_are_refused(source):
    _, rest = source["manifest"].read_bytes().split(b"\n", 1)
    rest = rest.replace(struct.pack("<q", 16) + b"\x28\xb5", struct.pack("<q", 2**50) + b"\x28\xb5", 1)
    with pytest.raises(DataError, match="is damaged") as raised:
        Manifest.decode(f"raypipe manifest 2 {hashlib.sha256(rest).hexdigest()}\n".encode() + rest, "")
    assert "values disagree" in str(raised.value.__context__)
