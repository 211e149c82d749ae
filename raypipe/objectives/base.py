"""The interface of an objective. Its methods are listed in the order in which a record meets them."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from raypipe.config import Alignment, Config, Overlong
from raypipe.objectives.encoders import RecordEncoder
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer
from raypipe.util.documents import Columns, Documents


class LaidOut(NamedTuple):
    """One batch's tokens as tensors, before they become the model's arguments."""

    inputs: dict[str, Any]
    """The ids, and whatever else the layout needs, such as positions and masks."""
    labels: Any
    """Each token's label, aligned as `alignment` says. It is None if that is `none`."""
    alignment: Alignment
    columns: Columns
    """The segment columns of the batch's block."""
    segments: slice
    """This batch's segments among those of the block."""


class Objective(ABC):
    sides: ClassVar[int] = 1
    """How many segments make one example. `pack/sides.py` keeps them in one row, and so in one batch."""

    @abstractmethod
    def choose_encoder(self, source: Source, tokenizer: Tokenizer | None) -> type[RecordEncoder]:
        """Gives the kind of encoder that turns this source's records into documents."""

    @abstractmethod
    def check(self, config: Config, encoder: RecordEncoder, overlong: Overlong) -> None:
        """Raises a `ConfigError` for settings that cannot work with this objective and the encoder's source."""

    @abstractmethod
    def examples(self, documents: Documents, encoder: RecordEncoder) -> Documents:
        """Gives the examples that one source's documents hold, whatever their lengths."""

    @abstractmethod
    def truncate(self, examples: Documents, encoder: RecordEncoder, seq_len: int, is_padded: bool) -> Documents:
        """Cuts the examples that do not fit a row, for `overlong: truncate`."""

    @abstractmethod
    def trainable(self, examples: Documents, encoder: RecordEncoder) -> Documents:
        """Leaves out and counts the examples that would teach nothing. The others go into rows."""

    @abstractmethod
    def arguments(self, batch: LaidOut) -> dict[str, Any]:
        """Gives what a batch holds as a mapping, which is what the model is called with."""
