"""What a task tells beside its tokens: what it left out, the faults that it passed, and how long it took."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

MOST_LOGGED = 20
"""A run logs this many faults, and only counts the rest."""


class Fault(NamedTuple):
    """A fault that `on_error: skip` passed, or a doubt about a record's meaning."""

    file: int
    """The file's number among those of the pipeline."""
    record: int | None
    """The record's number in its file, or None for a fault of a whole piece or file."""
    message: str
    lost: int = 1
    """How many records were left out for it. The rest of a file, which nobody can count, is 1."""
    remedy: dict[str, object] | None = None
    """The source settings that answer a doubt. It is None for any other fault."""


@dataclass(frozen=True)
class Report:
    """A task's report travels with its records, its documents and its block. Each stage adds to it."""

    left_out: Counter[str] = field(default_factory=Counter)
    """The records and tokens that were removed, by reason. A negative count corrects an earlier report."""
    faults: tuple[Fault, ...] = ()
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The time that each stage took. The last stage fills it in."""

    def __add__(self, other: "Report") -> "Report":
        if not (other.left_out or other.faults):
            return self
        counts = {
            reason: self.left_out[reason] + other.left_out[reason] for reason in [*self.left_out, *other.left_out]
        }
        left_out = Counter({reason: count for reason, count in counts.items() if count})
        return Report(left_out, self.faults + other.faults, self.seconds)
