"""The interface of an objective. Its methods are listed in the order in which a record meets them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

from raypipe.config import Alignment, Config, Overlong
from raypipe.errors import ConfigError
from raypipe.formats.records import KIND_NAMES
from raypipe.objectives.encoders import RecordEncoder
from raypipe.pack.block import Block
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer
from raypipe.util.arrays import Array
from raypipe.util.documents import Columns, Documents

ModelKind = Literal["causal", "masked", "classifier", "embedder"]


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
    line_tokens: list[int]
    """The number of real tokens in each line of the tensors.

    A line is one index of a tensor's first dimension. It is usually a row, but a padded pair is one row and two lines.
    """
    source: int
    """The number of the source that gave this step, if each step comes from one source. Otherwise it is 0."""
    to_tensor: Callable[[Array], Any]


class Objective(ABC):
    """Decides what a record becomes, and what the record's batch holds.

    Every batch refers to its objective, so an objective holds only a few settings, and no tokenizer or source.
    """

    model: ClassVar[ModelKind] = "causal"
    """The kind of model that its batches are for."""
    holds: ClassVar[str | None] = None
    """A phrase for error messages that names what the examples hold beyond tokens and their labels.

    If it is set, `Pipeline.dataset` and `prepare` refuse the objective, since their output could not hold that.
    """
    sides: ClassVar[int] = 1
    """How many of a block's segments make one example. `pack/sides.py` keeps them in one row, and so in one batch."""
    is_seeded: ClassVar[bool] = False
    """Whether the objective draws random numbers, so that `perturb` must be called."""
    pad_id: int | None = None
    """The id that pads the batches if neither the config nor the tokenizer names one."""

    @classmethod
    def of(cls, config: Config, sources: Sequence[Source], tokenizer: Tokenizer | None) -> Self:
        """Builds the objective. The settings are checked later, by `check`, as some callers have no tokenizer yet."""
        return cls()

    @property
    def most_lines(self) -> int:
        """The most lines that one example takes in a padded batch."""
        return self.sides

    @property
    def takes_blank_lines(self) -> bool:
        """Whether the objective's loss ignores the blank lines that fill up a static batch."""
        return True

    @abstractmethod
    def choose_encoder(self, source: Source, tokenizer: Tokenizer | None) -> type[RecordEncoder]:
        """Gives the kind of encoder that turns this source's records into documents."""

    @abstractmethod
    def check(self, config: Config, encoder: RecordEncoder, overlong: Overlong) -> None:
        """Raises a `ConfigError` for settings that cannot work with this objective and the encoder's source."""

    def perturb(self, documents: Documents, seeds: Array) -> Documents:
        """Makes random changes to whole documents, such as hiding tokens.

        Each document's seed depends only on the run's seed, the pass and the record.
        """
        return documents

    def examples(self, documents: Documents, encoder: RecordEncoder) -> Documents:
        """Gives the examples that one source's documents hold, whatever their lengths."""
        return documents

    def widths(self, examples: Documents, is_padded: bool) -> Array:
        """Gives the `seq_len` that each example needs."""
        return examples.lengths

    @abstractmethod
    def truncate(self, examples: Documents, encoder: RecordEncoder, seq_len: int, is_padded: bool) -> Documents:
        """Cuts the examples that do not fit a row, for `overlong: truncate`."""

    def trainable(self, examples: Documents, encoder: RecordEncoder) -> Documents:
        """Leaves out and counts the examples that would teach nothing. The others go into rows."""
        return examples

    def arrange(self, examples: Documents, seq_len: int) -> Documents:
        """Changes the examples, or the keys that they are sorted by, as the last thing before they are packed.

        Unlike the methods above, this one gets the examples of all of a task's sources together.
        """
        return examples

    def as_lines(self, block: Block, batch_offsets: Array) -> tuple[Block, Array]:
        """Turns a rank's rows into the lines of padded batches. Also gives the line at which each batch starts."""
        return block, batch_offsets

    @abstractmethod
    def arguments(self, batch: LaidOut) -> dict[str, Any]:
        """Gives what a batch holds as a mapping, which is what the model is called with."""

    def count_examples(self, columns: Columns, segments: slice) -> int:
        """Counts the examples among these segments of a batch's block."""
        return (segments.stop - segments.start) // self.sides

    def check_outputs(self, count: int) -> None:  # noqa: B027
        """Raises a `ConfigError` if a model with `count` outputs for each example cannot learn the labels."""


def unsuited(source: Source, name: str, needs: str) -> ConfigError:
    """Makes the error for a source whose records the objective of this name cannot read."""
    return ConfigError(f"Source {source.name!r} holds {KIND_NAMES[source.kind]}, but objective {name} needs {needs}.")


def check_whole_examples(objective: Objective, config: Config, encoder: RecordEncoder, overlong: Overlong) -> None:
    """Refuses the settings that have no meaning if each example is a whole record and no token is a target."""
    source, name = encoder.source, config.objective.type
    if config.batch.shape == "static" and config.batch.last == "pad" and not objective.takes_blank_lines:
        raise ConfigError(
            "batch.shape static would fill the last step with blank examples, which this objective's loss would "
            "count. Set batch.last to drop, or shape to fixed."
        )
    idle = {
        "overlong to split": overlong == "split" or config.packing.overlong == "split",
        "train_on": source.config.train_on != "replies",
        "empty_replies": source.config.empty_replies,
    }
    for setting in filter(idle.get, idle):
        raise ConfigError(
            f"Source {source.name!r} sets {setting}, which does not apply to objective {name}. Remove it."
        )
