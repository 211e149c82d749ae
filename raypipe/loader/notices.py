"""Telling the user about faults in the data and about the course of a run, each thing once."""

import logging
from collections.abc import Iterable, Mapping

from raypipe.util.report import MOST_LOGGED, Fault

logger = logging.getLogger(__name__)

_TOO_MANY = (
    "More bad records are left out, and are only counted, as `bad_records` or `doubtful_records`. "
    "`raypipe check` lists them all."
)


class NoticeLog:
    def __init__(self) -> None:
        self._topics: set[str] = set()
        self._places: set[tuple[int, int | None]] = set()

    def tell(self, notices: Mapping[str, str]) -> None:
        """Logs each notice whose topic, which is its key, has not come up before."""
        for topic, notice in notices.items():
            if topic not in self._topics:
                self._topics.add(topic)
                logger.warning("%s", notice)

    def tell_faults(self, faults: Iterable[Fault]) -> None:
        """Logs the first faults of a run, and then says once that there are more."""
        for fault in faults:
            if len(self._places) <= MOST_LOGGED and (fault.file, fault.record) not in self._places:
                logger.warning("%s", f"Left out: {fault.message}" if len(self._places) < MOST_LOGGED else _TOO_MANY)
                self._places.add((fault.file, fault.record))
