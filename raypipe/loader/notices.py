"""Telling the user what tasks noticed in the data, each topic once."""

import logging

from raypipe.util.documents import MOST_LOGGED, SKIPPED

logger = logging.getLogger(__name__)

_TOO_MANY = (
    "More bad records are left out, and are only counted, as `bad_records` or `doubtful_records`. "
    "`raypipe check` lists them all."
)


class NoticeLog:
    def __init__(self) -> None:
        self._told: set[str] = set()
        self._skipped = 0

    def tell(self, notices: dict[str, str]) -> None:
        for topic, notice in notices.items():
            if topic not in self._told:
                if topic.startswith(SKIPPED):
                    if (skipped := self._skipped) > MOST_LOGGED:
                        continue
                    self._skipped += 1
                    notice = notice if skipped < MOST_LOGGED else _TOO_MANY
                self._told.add(topic)
                logger.warning("%s", notice)
