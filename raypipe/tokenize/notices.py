"""What encoding finds out about single records, before their file is known."""


class UnusableError(Exception):
    """Why one record cannot be encoded. The message goes on from "record 7"."""


class Notices:
    """For each topic, the first record of a batch that it applies to, and a message that goes on from "record 7"."""

    def __init__(self) -> None:
        self.found: dict[str, tuple[int, str]] = {}
        self.index = 0
        """The record that is being encoded."""

    def add(self, topic: str, message: str, index: int | None = None) -> None:
        self.found.setdefault(topic, (self.index if index is None else index, message))
