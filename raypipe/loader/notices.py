"""Telling the user what tasks noticed in the data, each topic once."""

import logging

from raypipe.util.documents import CORRECTED_IDS, CORRECTED_LABELS, MOST_LOGGED, SKIPPED

logger = logging.getLogger(__name__)

_TOO_MANY = "More bad records are left out, and are only counted, as `bad_records`. `raypipe check` lists them all."


class NoticeLog:
    def __init__(self) -> None:
        self.is_from_release_1 = False
        """Whether the run goes on from a state of release 1. Only then are corrections news."""
        self._told: set[str] = set()
        self._skipped = 0

    def tell(self, notices: dict[str, str]) -> None:
        for topic, notice in notices.items():
            if topic in (CORRECTED_IDS, CORRECTED_LABELS):
                if not self.is_from_release_1:
                    continue
                topic, notice = (
                    "corrected",
                    f"Some rows differ from those of release 1, which saved the state: {notice}.",
                )
            if topic not in self._told:
                if topic.startswith(SKIPPED):
                    if (skipped := self._skipped) > MOST_LOGGED:
                        continue
                    self._skipped += 1
                    notice = notice if skipped < MOST_LOGGED else _TOO_MANY
                self._told.add(topic)
                logger.warning("%s", notice)


def warnings_among(notices: dict[str, str]) -> dict[str, str]:
    return {topic: notice for topic, notice in notices.items() if topic not in (CORRECTED_IDS, CORRECTED_LABELS)}
