"""What a fault in the data, or a doubt about its meaning, leads to: an error, or a count and a notice."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from raypipe.config import SourceConfig
from raypipe.errors import SKIP_ADVICE, DataError, RecordError, UnavailableError, advise_skipping, find_doubt, printable
from raypipe.plan.tasks import Task
from raypipe.util.arrays import Array
from raypipe.util.documents import Documents
from raypipe.util.report import MOST_LOGGED, Fault, Report

Result = TypeVar("Result")

_REMEDY = " To go on, set on the source "
_MOST_DAMAGED = 4
"""A damaged streamed file counts as one record. Where a window has more than this, they are weighed as files too."""
_RECORDS_A_DOUBT = 1000
"""One doubtful record in so many is left out. More of them stop the run."""
_PARTS = 16
"""Records that fail together are tried again in this many parts, so even many faults cost only a few tries each."""


@dataclass
class Faults:
    """Collects the faults that one stage meets in one source, and raises those that may not be passed."""

    settings: SourceConfig
    skipped: list[Fault] = field(default_factory=list)
    task: Task | None = None
    """If it is given, too many doubts stop the work at once, and not only when the task is packed."""

    @property
    def skips(self) -> bool:
        return self.settings.on_error == "skip"

    def meet(self, error: DataError, shard: int, count: int = 1) -> None:
        """Raises the error, unless it is to be skipped. `count` records are lost to it."""
        if isinstance(error, UnavailableError):
            raise error
        if not (doubt := find_doubt(error)) and not self.skips:
            raise advise_skipping(error)
        record = error.record if isinstance(error, RecordError) else None
        message = with_remedy(str(error), doubt.remedy, self.settings) if doubt else str(error)
        self.skipped.append(Fault(int(shard), record, message, count, doubt.remedy if doubt else None))
        if self.task and not self.skips and len(self.skipped) & (len(self.skipped) - 1) == 0:
            _limit_doubts(self.task, self.skipped)  # That counts the task's records, so it is done at powers of two.

    def around(self, work: Callable[[Array], Result], items: Array, shard_of: Callable[[int], int]) -> list[Result]:
        """Calls `work` on runs of the items that leave out the bad ones. Where none is bad, that is one call."""
        try:
            return [work(items)] if len(items) else []
        except DataError as error:
            is_passed = self.skips or find_doubt(error)
            if isinstance(error, RecordError) and not is_passed and _all_fail(work, items):
                raise  # Skipping would leave nothing, so it is not advised.
            if len(items) == 1 or not (is_passed and isinstance(error, RecordError)):
                self.meet(error, shard_of(int(items[0])), len(items))
                return []
        parts = np.array_split(items, min(_PARTS, len(items)))
        return [result for part in parts for result in self.around(work, part, shard_of)]

    def added_to(self, documents: Documents) -> Documents:
        if not self.skipped:
            return documents
        lost = Counter({"bad_records" if self.skips else "doubtful_records": sum(one.lost for one in self.skipped)})
        return replace(documents, report=documents.report + Report(lost, tuple(self.skipped)))


def _all_fail(work: Callable[[Array], object], items: Array) -> bool:
    """Tells whether there are several items, and each of some that are spread over them fails alone."""
    for part in np.array_split(items, min(_PARTS, len(items))):
        with suppress(RecordError):
            work(part[:1])
            return False
    return len(items) > 1


@contextmanager
def checking_advice(source: SourceConfig, read: Callable[[int, Faults], object], pieces: list[int]) -> Iterator[None]:
    """Takes back the advice to skip if none of several pieces gives a record, as when all text files are UTF-16."""
    try:
        yield
    except DataError as error:
        if len(pieces) > 1 and str(error).endswith(SKIP_ADVICE):
            faults = Faults(source.model_copy(update={"on_error": "skip"}))
            if not any(read(piece, faults) for piece in pieces[:: max(len(pieces) // _PARTS, 1)]):
                error.args = str(error).removesuffix(SKIP_ADVICE), *error.args[1:]
        raise


def limit_skipping(task: Task, documents: Documents) -> Documents:
    """Raise if more of a task's records were bad or doubtful than an accident explains. Else keep the first few."""
    if not (skipped := documents.report.faults):
        return documents
    if doubtful := documents.report.left_out["doubtful_records"]:
        _limit_doubts(task, [one for one in skipped if one.remedy is not None][:doubtful])
    bad, damaged = documents.report.left_out["bad_records"], int((task.pieces.counts == 0).sum())
    total = len(task.wanted.resolve(task.pieces.counts).samples) + damaged
    # Among the few that a selection keeps, several bad ones may meet by chance.
    if bad > MOST_LOGGED:
        reasons = "blocked", "held_out", "unsampled", "filtered"
        total -= sum(documents.report.left_out[f"{reason}_records"] for reason in reasons)
    unit = "records"
    if damaged > _MOST_DAMAGED and 2 * damaged > (files := len(set(task.pieces.shards.tolist()))):
        bad, total, unit = damaged, files, "files"
    if bad > 1 and 2 * bad > total:
        raise DataError(
            f"{bad} of a window's {total} {unit} are bad. That is more than half, so on_error does not skip them. "
            f"Mend the data, or the transform or setting that fails on it. The first: {skipped[0].message}"
        )
    return replace(documents, report=replace(documents.report, faults=skipped[: MOST_LOGGED + 1]))


def _limit_doubts(task: Task, doubts: list[Fault]) -> None:
    total = len(task.wanted.resolve(task.pieces.counts).samples)
    if len(doubts) > max(total // _RECORDS_A_DOUBT, 1):
        raise DataError(
            f"The meaning of at least {len(doubts)} of a window's {total} records is in doubt, which is too many to "
            f"leave out. The first: {doubts[0].message}"
        )


def merged(added: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Merges source settings. Lists and mappings are joined, and otherwise the value in `settings` stays."""
    both = {**added, **settings}
    for name in added.keys() & settings.keys():
        if isinstance(added[name], dict):
            both[name] = added[name] | settings[name]
        elif isinstance(added[name], list):
            both[name] = list(dict.fromkeys([*settings[name], *added[name]]))
    return both


def with_remedy(message: str, remedy: Mapping[str, Any], source: SourceConfig) -> str:
    """Ends the message with the settings as YAML. They include those that the source has, and so replace them."""
    message = message.partition(_REMEDY)[0]
    settings = merged(remedy, source.model_dump(include=remedy.keys() & {"ignore", "roles"}))
    lines = " and ".join(f"`{name}: {_as_yaml(value)}`" for name, value in settings.items())
    return f"{message}{_REMEDY}{lines}." if remedy else message


def _as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(key)}: {_as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    is_word = isinstance(value, str) and re.fullmatch(r"(?i)(?!(true|false|null|yes|no|on|off)$)[a-z_]\w*", value)
    return value if is_word else printable(json.dumps(value, ensure_ascii=False))
