"""The settings of order, packing and batches, and the checks across sections."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator, model_validator

from raypipe.config.hub import SCHEME, Commits, HubAccess, Repository
from raypipe.config.objective import ObjectiveConfig
from raypipe.config.section import Integer, Natural, Overlong, Positive, Section, Weight, check_schedule
from raypipe.config.source import SourceConfig
from raypipe.config.tokenizer import TokenizerConfig
from raypipe.errors import ConfigError
from raypipe.util import order_constants

Strategy = Literal["best_fit", "concat", "none"]
Layout = Literal["packed", "padded"]
Alignment = Literal["next_token", "shifted", "same_position", "none"]
Side = Literal["right", "left"]
RowLength = Annotated[Positive, Field(le=2**30)]

WIDEST_ROW = 2**24
"""The largest `seq_len` to which rows may be padded. Such a row takes 24 bytes a token, however little it holds.

This limit does not apply to tight batches, which are only as wide as their rows need.
"""
_MOST_ROWS = 2**24
"""The largest `global_size` for a mixture, with a `micro_size`, or with a static shape.

In other configs any size is allowed, because a step then holds no more than the rest of its epoch.
"""


def _check_seed(seed: int) -> int:
    if abs(seed) >= 10**1000:
        raise ValueError("it should have at most 1,000 digits")
    return seed


class OrderConfig(Section):
    """The `order` section of a config: how samples are shuffled, and where epochs end."""

    prefix = "order."

    sampler: Any = "shuffle"
    seed: Annotated[int, AfterValidator(_check_seed)] = order_constants.DEFAULT_SEED
    splits: Natural = 1
    window_bytes: Positive = order_constants.DEFAULT_WINDOW_BYTES
    epoch_steps: Positive | None = None
    shuffle_bytes: Annotated[Natural, Field(le=2**50)] = order_constants.DEFAULT_SHUFFLE_BYTES

    @field_validator("sampler")
    @staticmethod
    def _check_sampler(value: Any) -> Any:
        if isinstance(value, type) or not (hasattr(value, "indices") or value in ("shuffle", "sequential")):
            raise ValueError("it should be 'shuffle', 'sequential' or an instance of a Sampler")
        return value

    @field_validator("splits")
    @staticmethod
    def _count_zero_as_one(value: int) -> int:
        return max(value, 1)


class PackingConfig(Section):
    """The `packing` section of a config: how samples become rows of at most `seq_len` tokens.

    A setting that is None takes a default that depends on the other settings.
    """

    prefix = "packing."

    seq_len: RowLength | dict[Natural, RowLength]
    strategy: Strategy | None = None
    overlong: Overlong | None = None

    _length_schedule = field_validator("seq_len")(check_schedule)

    @property
    def lengths(self) -> list[int]:
        """Every value that `seq_len` takes during a run, in the order of its schedule."""
        return list(self.seq_len.values()) if isinstance(self.seq_len, dict) else [self.seq_len]

    @property
    def first_len(self) -> int:
        """The value of `seq_len` at step 0. A token file with no document index is cut into samples of this length."""
        return self.lengths[0]


class BatchConfig(Section):
    """The `batch` section of a config: how many rows a step has, and how they are laid out as tensors.

    `global_size` counts the rows of a step over all ranks, and a packed row may hold many samples. A setting that is
    None takes a default that depends on the other settings.
    """

    prefix = "batch."

    global_size: Positive | dict[Natural, Positive]
    micro_size: Positive | dict[Natural, Positive] | None = None
    layout: Layout | None = None
    shape: Literal["fixed", "tight", "static"] | None = None
    row_segments: Positive | None = None
    labels: Alignment = "next_token"
    ignore_index: Integer = -100
    pad_id: Natural | None = None
    padding_side: Side = "right"
    first_position: Annotated[Natural, Field(lt=2**31)] | None = None
    last: Literal["pad", "drop"] = "pad"
    balance: bool = False

    _size_schedules = field_validator("global_size", "micro_size")(check_schedule)


class StorageConfig(Section):
    """The `storage` section of a config: how remote files are retried and cached. It never changes the batches."""

    prefix = "storage."

    retry_seconds: Weight = 900
    cache_bytes: Natural | None = None
    """The size of the disk cache. With None, only files from the Hugging Face hub are cached."""
    _access: HubAccess | None = PrivateAttr(None)
    _commits: Commits | None = PrivateAttr(None)
    """`Config.at_commits` sets `_access` and `_commits`. They are not settings, so they are never written out."""

    @property
    def hub_access(self) -> HubAccess:
        """The endpoint, token and offline mode with which the Hugging Face hub is reached."""
        return self._access or HubAccess.find()

    @property
    def commits(self) -> Commits:
        """The commit at which each repository of the Hugging Face hub is read."""
        return self._commits or {}

    def note_commit(self, repository: Repository, commit: str) -> None:
        """Records a repository's commit, so that the pipeline's other sources read the same one.

        Only settings that came from `at_commits` record anything.
        """
        if self._commits is not None:
            self._commits[repository] = commit

    def at_commits(self, commits: Commits, access: HubAccess | None) -> Self:
        """Returns a copy that reads repositories and tables at these commits, with the given token and endpoint."""
        pinned = self.model_copy()
        pinned._access, pinned._commits = access, dict(commits)
        return pinned

    def uncached(self) -> Self:
        """Returns a copy of these settings with the disk cache turned off."""
        return self.model_copy(update={"cache_bytes": 0})


class Config(Section):
    """All the settings of a pipeline."""

    sources: Annotated[tuple[SourceConfig, ...], Field(min_length=1)]
    tokenizer: TokenizerConfig | None = None
    order: OrderConfig = OrderConfig()
    packing: PackingConfig
    batch: BatchConfig
    storage: StorageConfig = StorageConfig()
    objective: ObjectiveConfig = ObjectiveConfig()

    @field_validator("sources", mode="before")
    @staticmethod
    def _read_sources(value: Any) -> list[SourceConfig]:
        return [SourceConfig.of(item) for item in (value if isinstance(value, list | tuple) else [value])]

    @field_validator("tokenizer", mode="before")
    @staticmethod
    def _read_tokenizer(value: Any) -> TokenizerConfig | None:
        return None if value is None else TokenizerConfig.of(value)

    @field_validator("order", "packing", "batch", "storage", "objective", mode="before")
    @classmethod
    def _read_section(cls, value: Any, info: Any) -> Any:
        section: Any = cls.model_fields[info.field_name].annotation
        return section.of({} if value is None else value)

    @model_validator(mode="after")
    def _suit_objective(self) -> Self:
        """Applies the objective's defaults. Changing the frozen config is safe here, as no caller has it yet."""
        sections = {name: its for name in ("tokenizer", "packing", "batch") if (its := getattr(self, name))}
        vars(self).update({name: self.objective.suit(section) for name, section in sections.items()})
        vars(self).update(sources=tuple(map(self.objective.suit_source, self.sources)))
        return self

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        order, has_sampler = self.order, not isinstance(self.order.sampler, str)
        padded = self.batch.layout == "padded"
        rules = {
            "batch.layout padded holds one sample a row, so packing.strategy must be none. Remove the strategy.": (
                padded and self.strategy != "none"
            ),
            "sources.eos_id and bos_id put several documents in a row, which needs batch.layout packed.": (
                padded and any(source.eos_id is not None or source.bos_id is not None for source in self.sources)
            ),
            f"packing.seq_len is over {WIDEST_ROW:,}, the most that rows are padded to. Lower it.": (
                not self.is_tight and max(self.packing.lengths) > WIDEST_ROW
            ),
            f"batch.global_size is over {_MOST_ROWS:,}, and so many rows do not fit in memory. Lower it.": (
                max(sizes.values() if isinstance(sizes := self.batch.global_size, dict) else [sizes]) > _MOST_ROWS
                and bool(self.is_mixture or self.batch.micro_size or self.batch.shape == "static")
            ),
            "batch.row_segments applies only with `layout: packed` and `shape: static`. Remove it.": (
                self.batch.row_segments is not None and (padded or self.batch.shape != "static")
            ),
            "batch.padding_side left needs batch.layout padded.": not padded and self.batch.padding_side == "left",
            "order.splits cannot be used with a Sampler, which has its own epochs. Use SplitSampler.": (
                has_sampler and order.splits > 1
            ),
            "A Sampler picks samples by number, and those of a streamed source have none. Remove sources.stream.": (
                has_sampler and any(source.stream for source in self.sources)
            ),
        }
        if self.is_mixture:
            rules |= {
                "Some sources have a weight and some have none. Give every source a weight, or no source.": any(
                    source.weight is None for source in self.sources
                ),
                "order.epoch_steps is required with weights: a mixture has no end of its own.": not order.epoch_steps,
                "order.splits cannot be used with weights. Set order.epoch_steps instead.": order.splits > 1,
                "A Sampler cannot be used with weights. Remove one of them.": has_sampler,
            }
        else:
            rules |= {
                "order.epoch_steps needs sources with weights. For shorter epochs set order.splits.": bool(
                    order.epoch_steps
                ),
                "sources.window_bytes needs sources with weights. Set order.window_bytes instead.": any(
                    source.window_bytes for source in self.sources
                ),
                "sources.max_passes needs sources with weights. Without them, the training loop counts epochs.": any(
                    source.max_passes for source in self.sources
                ),
                "Sources without weights are shuffled together, so all of them set sources.stream or none does.": (
                    len({source.stream for source in self.sources if not source.is_validation}) > 1
                ),
            }
        for message, broken in rules.items():
            if broken:
                raise ConfigError(message)
        return self

    @property
    def is_mixture(self) -> bool:
        """Whether the sources have weights."""
        return any(source.weight is not None for source in self.sources)

    @property
    def sources_a_stream(self) -> int:
        """How many sources share each stream."""
        return 1 if self.is_mixture else len(self.sources)

    def stream_of(self, source: int) -> int:
        """Gives the number of a source's stream. In a mixture each source has its own, and otherwise all share one."""
        return source if self.is_mixture else 0

    @property
    def layout(self) -> Layout:
        """The setting `batch.layout`, with its default applied."""
        return self.batch.layout or "packed"

    @property
    def strategy(self) -> Strategy:
        """The setting `packing.strategy`, with its default applied."""
        return self.packing.strategy or ("none" if self.batch.layout == "padded" else "best_fit")

    @property
    def is_tight(self) -> bool:
        """Whether each batch is only as wide as its rows need, and not padded to `seq_len`."""
        return self.batch.shape == "tight" if self.batch.shape else self.strategy == "none"

    def validation(self, sources: Sequence[SourceConfig]) -> Self:
        """Returns a config that reads all held-out samples of these sources, in stored order.

        Where the batch sizes or `seq_len` have a schedule, the new config uses their values at step 0.
        """
        order = OrderConfig(sampler="sequential", seed=self.order.seed, window_bytes=self.order.window_bytes)
        first_sizes = {name: sizes[0] for name, sizes in self.batch if isinstance(sizes, dict)}
        batch = self.batch.model_copy(update=first_sizes | {"last": "pad"})
        held = tuple(source.validation() for source in sources)
        packing = self.packing.model_copy(update={"seq_len": self.packing.first_len})
        return self.model_copy(update={"sources": held, "order": order, "packing": packing, "batch": batch})

    def at_commits(self, commits: Commits) -> Self:
        """Returns a config that reads hub repositories and versioned tables at these commits.

        It carries this process's token and endpoint for the hub, so another process that opens it reads the same data.
        """
        is_on_hub = any(path.startswith(SCHEME) for source in self.sources for path in source.paths)
        storage = self.storage.at_commits(commits, HubAccess.find() if is_on_hub else None)
        return self.model_copy(update={"storage": storage})

    def anchored(self, base: Path) -> Self:
        """Returns a config whose local paths are absolute, since workers run in other folders."""
        sources = tuple(source.anchored(base) for source in self.sources)
        tokenizer = self.tokenizer and self.tokenizer.anchored(base)
        return self.model_copy(update={"sources": sources, "tokenizer": tokenizer})
