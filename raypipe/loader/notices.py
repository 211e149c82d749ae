"""Telling the user what tasks noticed in the data, each topic once."""

import logging

from raypipe.util.documents import CORRECTED_IDS, CORRECTED_LABELS

logger = logging.getLogger(__name__)


class NoticeLog:
    def __init__(self) -> None:
        self.is_from_release_1 = False
        """Whether the run goes on from a state of release 1. Only then are corrections news."""
        self._told: set[str] = set()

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
                self._told.add(topic)
                logger.warning("%s", notice)


def warnings_among(notices: dict[str, str]) -> dict[str, str]:
    return {topic: notice for topic, notice in notices.items() if topic not in (CORRECTED_IDS, CORRECTED_LABELS)}
