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
        folder, key = data.linked_form(form, times), f"{form}-{times}-{sources}"
        runs, resumes = [], []
        for name, role, order in _ORDERS:
            shared = folder, order, sources, folder.with_name(f"state-{key}-{role}.json")
            runs.append(Contender(name, role, named("probes.pieces.run", *shared, _STEPS), folder=folder))
            resumes.append(Contender(name, role, named("probes.pieces.resume", *shared), folder=folder))
        data_name = f"{form}, {times} times the files, as {sources} sources"
        yield Contest(f"pieces-{key}", f"Pieces in eight steps: {data_name}", runs, "pieces")
        yield Contest(f"pieces-resume-{key}", f"The first batch after a resume: {data_name}", resumes, "seconds")
