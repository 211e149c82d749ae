"""The section on how many pieces the default order mixes, beside the order that `shuffle_bytes: 0` gives."""

from collections.abc import Iterator

from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import LINKED_FORMS, Data
from benchmarks.process import named

_STEPS, _SOURCES = 600, 30
_ORDERS: list[tuple[str, Role, dict[str, int]]] = [
    ("raypipe", "raypipe", {}),
    ("shuffle_bytes: 0", "reference", {"shuffle_bytes": 0}),
]


def pieces(data: Data) -> Iterator[Contest]:
    cases = [(form, 1, 1) for form in LINKED_FORMS] + [("parquet", 10, 1), ("parquet", 1, _SOURCES)]
    for form, times, sources in cases:
        folder = data.linked_form(form, times)
        contenders = [
            Contender(name, role, named("probes.pieces.run", folder, order, _STEPS, sources), folder=folder)
            for name, role, order in _ORDERS
        ]
        title = f"Pieces in eight steps: {form}, {times} times the files, from {sources} sources"
        yield Contest(f"pieces-{form}-{times}-{sources}", title, contenders, "pieces")
