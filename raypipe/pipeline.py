"""The pipeline: a config, and the ways to use it."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pyarrow as pa

from raypipe.batch.families import check_family, find_masks, first_position, shares_lines
from raypipe.batch.masks import read_model_config
from raypipe.batch.spec import BatchSpec
from raypipe.batch.text_bytes import TextBytes
from raypipe.chat.stored import decoded, strings_in
from raypipe.config import BatchConfig, Config, ObjectiveConfig, OrderConfig, PackingConfig, SourceConfig, StorageConfig
from raypipe.config.file import read_config
from raypipe.config.hub import Commits
from raypipe.config.section import anchor
from raypipe.config.source import is_list_of_rows
from raypipe.engine.base import Engine
from raypipe.errors import ConfigError, RaypipeError
from raypipe.formats.registry import check_format
from raypipe.formats.tables.roles import TEXT_LIST
from raypipe.loader.commits import may_depend_on_commit, open_at_commits
from raypipe.loader.context import EngineName, advise_sharing, check_same_files, find_device, find_rank, make_engine
from raypipe.loader.mesh import rank_in_mesh
from raypipe.loader.seeking import StepFinder
from raypipe.loader.state_format import parse_state
from raypipe.objectives.encoders import PLAIN_KINDS
from raypipe.objectives.preference import Preference
from raypipe.plan.base import Plan
from raypipe.sources.counting import Workers
from raypipe.sources.objects import settle_objects
from raypipe.sources.source import has_old_blocklist, source_name
from raypipe.stages.context import TaskContext
from raypipe.stages.guarding import find_held_out_records
from raypipe.stages.metadata import Metadata
from raypipe.stages.open_pieces import LocalReaders
from raypipe.stages.opening import open_sources, read_metadata
from raypipe.stages.reading import read
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.kinds import TokenizerLike, fit_tokenizer, needs_fitting
from raypipe.util.arguments import check_integer
from raypipe.util.threads import Result

if TYPE_CHECKING:
    import ray.data
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    from raypipe.batch.batch import Batch
    from raypipe.export.index import Indexed
    from raypipe.export.prepare import Prepared
    from raypipe.export.writers import ShardFormat
    from raypipe.loader.loader import Loader

_TEXT_ROLES = (
    "text",
    "text_pair",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "system",
    "instruction",
    "input",
    "output",
)

SourceLike = SourceConfig | Mapping[str, Any] | str | os.PathLike[str] | Any
"""Beside settings and paths, a source may be an object that has rows, such as a `datasets.Dataset`."""
Planned = tuple[Metadata, list[Plan]]


class FileInfo(NamedTuple):
    """The path and the counts of one file, as `Pipeline.files` gives them."""

    path: str
    num_samples: int | None
    """The number of samples, or None in a streamed source."""
    num_tokens: int | None
    """The number of tokens, or None if only reading the file would tell."""


class Pipeline:
    """A description of training data, from its files to its batches. `loader` delivers those batches.

    Making a pipeline only checks its settings. The data is first opened when something needs it.
    """

    _planned: Planned | None = None
    _has_commits = False
    """Whether the sources, when they were last opened, included a hub repository or a table that has versions."""
    _has_sound_model = False
    """Whether `check_model` has seen a model keep packed documents apart.

    If so, the pipeline skips the cruder check, which judges the model by the `config.json` beside the tokenizer.
    """
    _model_config: dict[str, Any] | None = None
    """The settings that batches depend on, from the config of the model that `check_model` last saw."""
    _training: "Pipeline | None" = None
    """The pipeline whose holdout this one reads. Its `_model_config` is used if this pipeline has seen no model."""

    def __init__(
        self,
        sources: SourceLike | Sequence[SourceLike] | None = None,
        tokenizer: TokenizerLike | None = None,
        order: OrderConfig | Mapping[str, Any] | None = None,
        packing: PackingConfig | Mapping[str, Any] | None = None,
        batch: BatchConfig | Mapping[str, Any] | None = None,
        storage: StorageConfig | Mapping[str, Any] | None = None,
        objective: ObjectiveConfig | Mapping[str, Any] | str | None = None,
        **unknown: Any,
    ) -> None:
        """Each section is a config object or a dict of its settings. `sources`, `packing` and `batch` are required."""
        sources = {"data": sources} if is_list_of_rows(sources) else sources
        sections = zip(
            Config.model_fields, (sources, tokenizer, order, packing, batch, storage, objective), strict=True
        )
        given: dict[str, Any] = {name: section for name, section in sections if section is not None}
        config = Config.of({"packing": {}, "batch": {}} | given | unknown).anchored(Path.cwd())
        self.config = settle_objects(config)
        for source in self.config.sources:
            check_format(source)
        self._commits: Commits = {}
        """The commits that were first opened, or that a resume went back to. Validation pipelines share this dict."""

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Makes a pipeline from a YAML file with the constructor's keys. Relative paths start at the file's folder."""
        return cls(**dict(read_config(Path(path))))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the opened sources, so that a pickled pipeline is small.

        While Ray is running, a source's in-memory data is pickled as the name of an actor that serves it.
        """
        if any(source.data for source in self.config.sources) and _find_workers():
            from raypipe.engine.ray_data.holder import share_objects_for_good

            share_objects_for_good(self.config)
        return vars(self) | {"_planned": None}

    def loader(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        device: "torch.device | str | int | None" = None,
        engine: EngineName = "auto",
        parallelism: int | None = None,
        read_ahead: int | None = None,
        model: "torch.nn.Module | None" = None,
        mesh: "DeviceMesh | None" = None,
    ) -> "Loader":
        """Makes the loader of one rank. None of the arguments changes which rows a step has.

        `rank`, `world_size` and `device` default to Ray Train's, else to those of `torch.distributed`, else to a single
        rank on the CPU. Ranks that need the same rows, such as tensor-parallel peers, pass the same `rank`. A `mesh`
        gives `rank` and `world_size` from its data-parallel dimensions. A `model` is given to `check_model`.

        The engine `auto` is `ray` if Ray is initialised, and else `local`. Data is prepared in the background, in parts
        called windows. `parallelism` is the most tasks that run at once, and `read_ahead` is the number of windows that
        are prepared beyond the one in use.
        """
        from raypipe.batch.builder import BatchBuilder
        from raypipe.loader.iterator import LoaderContext
        from raypipe.loader.loader import Loader, Opening

        if mesh is not None and (rank, world_size) != (None, None):
            raise ConfigError("The mesh gives rank and world_size. Pass either it or them.")
        usual_rank, usual_size = find_rank() if mesh is None else rank_in_mesh(mesh)
        rank = check_integer("rank", usual_rank if rank is None else rank)
        world_size = check_integer("world_size", usual_size if world_size is None else world_size, least=1)
        if rank >= world_size:
            raise ConfigError(f"rank is {rank}, but ranks count from 0 and world_size is {world_size}.")
        used_device = self._check_device(find_device() if device is None else device)
        self._notice_blocklists()
        running = make_engine(engine, world_size, parallelism, read_ahead)
        unchecked = [] if model is None else [model]

        def context_of(metadata: Metadata, plans: list[Plan]) -> LoaderContext:
            if unchecked:  # After the check, the loader does not keep the model alive.
                self._check_model(unchecked[0], metadata)
                unchecked.clear()
            check_same_files(running, metadata, world_size)
            advise_sharing(running, metadata, world_size)
            builder = BatchBuilder(self._checked_spec(metadata), used_device)
            return LoaderContext(self.config, metadata, plans, running, builder, rank, world_size)

        def open_at(commits: Commits) -> LoaderContext:
            return context_of(*self._open_at(commits, running))

        try:
            first = self._attempt(lambda: context_of(*self._plan(running)), running)
            return Loader(Opening(rank, world_size, used_device, running, self.config, self._commits, first, open_at))
        except BaseException:
            running.close()
            raise

    def check_model(self, model: "torch.nn.Module") -> None:
        """Raises a `ConfigError` that names the remedy if `model(**batch)` would learn the wrong thing.

        It runs a few tiny forward passes, and leaves the model, its gradients and the random state as they were. All
        ranks must call it together, because the forward pass of a sharded model involves them all.
        """
        self._check_model(model, self._plan()[0])

    @property
    def source_names(self) -> list[str]:
        """The name of each source, in the config's order. A source with no `name` is named after its path."""
        return list(map(source_name, self.config.sources))

    @property
    def files(self) -> list[FileInfo]:
        """The path and the counts of each file, in the order in which the files' samples are numbered."""
        return [FileInfo(shard.file.url, shard.num_samples, shard.num_tokens) for shard in self._plan()[0].shards]

    @property
    def num_samples(self) -> int | None:
        """The number of samples that the sources store, before any is left out. It is None if a source is streamed.

        For a pipeline that `validation` made, it is the number of held-out samples.
        """
        counts = [source.num_samples for source in self._plan()[0].sources]
        return None if None in counts else sum(count or 0 for count in counts)

    @property
    def num_tokens(self) -> int | None:
        """The number of tokens that the sources store, or None if only reading all the data would tell."""
        if any(source.selects for source in self.config.sources):
            return None
        counts = [file.num_tokens for file in self.files if file.num_samples != 0 or file.num_tokens]
        return None if None in counts else sum(count or 0 for count in counts)

    @property
    def vocab_size(self) -> int | None:
        """The size of the tokenizer's vocabulary. With no tokenizer it is what the files' headers state, or None."""
        return self._plan()[0].vocab_size

    @property
    def has_pairs(self) -> bool:
        """Whether the samples are preference pairs, each with a chosen and a rejected side."""
        return isinstance(self._plan()[0].objective, Preference)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the config describes, or None if the config has none."""
        return self._plan()[0].tokenizer

    def num_steps(self, epoch: int = 0, exact: bool = False) -> int:
        """Returns the number of steps in an epoch.

        If the files' counts do not tell that number, it is estimated from a small part of the data. With `exact`, the
        whole epoch is read instead.
        """
        with closing(make_engine("auto", find_rank()[1])) as engine:
            return StepFinder(self.config, *self._plan(engine), engine).count_steps(
                check_integer("epoch", epoch), exact
            )

    def texts(self) -> Iterator[str]:
        """Yields the texts that are trained on, in stored order and without loading them all, for `fit_tokenizer`."""
        config = self.config.at_commits(self._commits)
        metadata = Metadata(config, open_sources(config, _find_workers()), tokenizer=None, chat=None)
        metadata = replace(metadata, held_out=find_held_out_records(metadata))
        for number, source in enumerate(metadata.sources):
            if source.kind in PLAIN_KINDS:
                plan = metadata.stored_order(number, self.config.order)
                for window in plan.windows(0, readers=LocalReaders(metadata.shards)):
                    for task in window.tasks:
                        if isinstance(table := read(TaskContext(metadata, task), None)[number].content, pa.Table):
                            yield from _texts_in(table)

    def validation(self, source: str | None = None) -> "Pipeline":
        """Returns a pipeline of the samples that `holdout` sets aside, from all sources or from the one named."""
        held = [one for one in self.config.sources if one.holdout]
        if not held:
            raise ConfigError("No source sets samples aside. Give one a holdout, as in `holdout: 1000`.")
        if not (chosen := [one for one in held if source in (None, source_name(one))]):
            raise ConfigError(
                f"No source called {source!r} has a holdout. Those that do: {list(map(source_name, held))}."
            )
        validation = Pipeline(**dict(self.config.validation(chosen)))
        validation._commits, validation._training = self._commits, self
        return validation

    def dataset(self, epochs: Iterable[int] = range(1)) -> "ray.data.Dataset":
        """Returns the packed rows of these epochs as a Ray dataset, for `TorchTrainer(datasets=…)`.

        Ray then decides which rank gets which rows. Use `loader` for a fixed order and an exact resume.
        """
        from raypipe.export.rows import rows_dataset

        if self.config.is_mixture:
            raise ConfigError("A mixture is dealt step by step, so it has no dataset. Use pipeline.loader().")
        if len(set(self.config.packing.lengths)) > 1:
            raise ConfigError("A dataset has no steps, so packing.seq_len cannot be a schedule. Use pipeline.loader().")
        if any(source.kept_names for source in self.config.sources):
            raise ConfigError("A dataset's rows have no kept columns. Use pipeline.loader(), or keep no columns.")
        self._notice_blocklists()
        metadata, (plan,) = self._plan()
        if held := metadata.objective.holds:
            raise ConfigError(f"A dataset's rows cannot hold {held}. Use pipeline.loader().")
        numbers = [check_integer("epoch", epoch) for epoch in epochs]
        return rows_dataset(metadata, plan, numbers, self._checked_spec(metadata))

    def collate_fn(self) -> "Callable[[Mapping[str, Any]], Batch]":
        """Returns the function with which `iter_torch_batches` makes a `Batch` of the rows of `dataset`."""
        from raypipe.export.rows import RowCollator

        if self.config.batch.shape == "static":
            raise ConfigError("Ray decides the rows of these batches, so they cannot be static. Use pipeline.loader().")
        return RowCollator(self._checked_spec(self._plan()[0]))

    def prepare(
        self, out: str | os.PathLike[str], format: "ShardFormat | None" = None, parallelism: int | None = None
    ) -> "Prepared":
        """Tokenizes every source once into shards under `out`. Run it again to go on after a failure.

        It runs as a Ray Data job. Up to 256 MiB of data are prepared on threads instead, unless Ray is initialised or
        `RAY_ADDRESS` is set. A `bpe` or `char` tokenizer with no vocabulary yet is fitted first. `format` is by default
        `megatron`, or `parquet` where there are loss masks or columns to keep.
        """
        from raypipe.export.prepare import prepare_shards

        if self.config.tokenizer and needs_fitting(self.config.tokenizer):
            if self.config.sources[0].is_validation:
                raise ConfigError(
                    "The tokenizer is not fitted yet. Prepare the training pipeline first, which fits it."
                )
            fit_tokenizer(self.config.tokenizer, self.texts())
        metadata = read_metadata(self.config.at_commits(self._commits), _find_workers(), count_all=True)
        return prepare_shards(metadata, self.config.order, os.fspath(out), format, parallelism)

    def index(self, parallelism: int | None = None) -> "Indexed":
        """Writes the manifests that sources name, as a Ray Data job. Run it again to go on, or to add new files.

        Loaders that exist keep the files that they have.
        """
        from raypipe.export.index import index_sources

        def start_job() -> Workers:
            from raypipe.engine.ray_data.counting_job import CountingJob

            return CountingJob(parallelism)

        if parallelism is not None:
            check_integer("parallelism", parallelism, least=1)
        self._planned = None
        return index_sources(self.config, start_job)

    def pinned(self, folder: str | os.PathLike[str]) -> "Pipeline":
        """Returns a copy of the pipeline whose lists of files are fixed by manifests in a folder.

        Manifests that the folder lacks are written first, so call this in one process only. A file that is damaged or
        lost later can then be put on a blocklist, on any machine. A data set on the hub is pinned to a commit instead.
        A source with a signed link is not pinned, because its manifest would hold the signature.
        """
        from raypipe.export.commit_pins import CommitPins
        from raypipe.export.index import pin_sources

        url = anchor(os.fspath(folder), Path.cwd())
        pinned = Pipeline(**dict(pin_sources(self.config, url, _find_workers())))
        if (pins := CommitPins(pinned.config, url)).repositories:
            pinned._commits.update(pins.read())
            if isinstance(pinned._attempt(pinned._plan), RaypipeError):
                # The pinned commits cannot be read, so the newest are pinned in their place. `load_state_dict` decides
                # later whether a state may go on with those.
                pinned._commits.clear()
            pins.write(pinned._plan()[0].commits)
        return pinned

    def _notice_blocklists(self) -> None:
        """Forgets the opened sources if a blocklist's file was edited after they were opened."""
        if self._planned and any(has_old_blocklist(source, self.config.storage) for source in self._planned[0].sources):
            self._planned = None

    def _plan(self, engine: Engine | None = None) -> Planned:
        """Gives the metadata and the plans, and opens the sources first if that is needed."""
        commits = dict(self._commits)
        try:
            self._planned = self._open_at(commits, engine)
        finally:
            self._has_commits = bool(commits)
        self._commits.update(self._planned[0].commits)
        return self._planned

    def _open_at(self, commits: Commits, engine: Engine | None = None) -> Planned:
        """Opens the sources at these commits, unless they are open at them already.

        A repository that `commits` lacks is opened at its newest commit, which is written into `commits` even if
        opening then fails.
        """
        if self._planned and self._planned[0].commits.items() <= commits.items():
            return self._planned
        if engine is None and (world_size := find_rank()[1]) > 1:
            with closing(make_engine("auto", world_size)) as own:
                return self._open_at(commits, own)
        config = self.config.at_commits(commits)
        try:
            metadata = engine.read_metadata(config) if engine else read_metadata(config, _find_workers())
        finally:
            commits.update(config.storage.commits)
        commits.update(metadata.commits)
        return metadata, metadata.plans(self.config.order)

    def _attempt(self, work: Callable[[], Result], engine: Engine | None = None) -> Result | RaypipeError:
        """Opens the sources and does some work that needs them, before it is known whether a state will be loaded.

        An error that might not occur at a state's commits is returned and not raised. If no state is loaded, the caller
        must see to it that the error is raised before the first step.
        """
        try:
            self._plan(engine)
            return work()
        except RaypipeError as error:
            if self._has_commits and may_depend_on_commit(error):
                return error
            raise

    def _go_to_commits(self, state: Any, allow_source_changes: bool) -> None:
        """Opens the sources at a state's commits, for a trainer that checks them before it makes its loader."""
        known = self._planned[0].commits if self._planned else {}
        self._planned = open_at_commits(parse_state(state), known, self._open_at, allow_source_changes)
        self._commits.update(self._planned[0].commits)

    def _check_model(self, model: "torch.nn.Module", metadata: Metadata) -> None:
        from raypipe.batch.agreement import check_agreement

        self._model_config = read_model_config(model)
        self._has_sound_model = check_agreement(model, metadata, self._batch_spec(metadata))

    def _check_device(self, device: "torch.device | str | int") -> Any:
        from raypipe.batch.builder import check_device

        return check_device(device)

    def _checked_spec(self, metadata: Metadata) -> BatchSpec:
        if not self._has_sound_model:
            check_family(metadata)
        return self._batch_spec(metadata)

    def _batch_spec(self, metadata: Metadata) -> BatchSpec:
        batch = self.config.batch
        width = None if self.config.is_tight else self.config.packing.first_len
        is_bert = bool(metadata.tokenizer and metadata.tokenizer.is_bert)
        is_one_a_row = not shares_lines(metadata) and len(set(self.config.packing.lengths)) == 1
        return BatchSpec(
            self.config.layout,
            width,
            batch.labels,
            batch.ignore_index,
            metadata.pad_id,
            batch.padding_side,
            is_bert,
            metadata.kept,
            metadata.objective,
            first_position(metadata),
            is_static=batch.shape == "static",
            row_segments=batch.row_segments or (1 if is_one_a_row else None),
            masks=find_masks(metadata, self._model_config or (self._training or self)._model_config),
            text_bytes=TextBytes(metadata.tokenizer) if metadata.tokenizer else None,
        )


def _find_workers() -> Workers | None:
    """Gives Ray workers for counting files, if Ray is running. It makes no `Engine`, as Ray Data is slow to import."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        from raypipe.engine.ray_data.counting import RayTasks

        return RayTasks()
    return None


def _texts_in(table: pa.Table) -> Iterator[str]:
    for batch in table.to_batches():
        roles = [role for role in _TEXT_ROLES if role in batch.column_names]
        columns = [batch[role].to_pylist() for role in roles + [its for its in batch.column_names if "texts[" in its]]
        if TEXT_LIST in batch.column_names:
            columns.append(["\n".join(strings_in(decoded(texts))) for texts in batch[TEXT_LIST].to_pylist()])
        yield from (text for record in zip(*columns) for text in record if text)
