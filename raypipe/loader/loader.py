"""The loader that a training loop iterates."""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from raypipe.batch.batch import Batch
from raypipe.config import Config
from raypipe.config.hub import Commits
from raypipe.deal.dealer import Position
from raypipe.deal.schedule import may_run_out
from raypipe.deal.windows import WindowRows
from raypipe.engine.base import Engine
from raypipe.errors import ConfigError, DataError, RaypipeError, StateError
from raypipe.loader.commits import open_at_commits
from raypipe.loader.context import check_outside_workers, refuse_lightning
from raypipe.loader.iterator import BatchIterator, LoaderContext, Progress
from raypipe.loader.metrics import Counters, source_metrics
from raypipe.loader.notices import NoticeLog
from raypipe.loader.seeking import StepFinder
from raypipe.loader.state import Course, StateCodec
from raypipe.loader.state_format import parse_state
from raypipe.loader.weights import in_force, read_call
from raypipe.pack.slabs import SlabLostError
from raypipe.plan.base import Plan
from raypipe.plan.tasks import Cursor
from raypipe.util.arguments import check_integer

if TYPE_CHECKING:
    import torch

_MOST_LOSSES = 8
"""The loader gives up when slabs were lost this many times with no batch in between."""


class Opening(NamedTuple):
    """What a pipeline gives a new loader."""

    rank: int
    world_size: int
    device: "torch.device"
    engine: Engine
    config: Config
    commits: Commits
    """The pipeline's own dict of commits. It is shared and not copied, so that a resume updates the pipeline too."""
    first: LoaderContext | RaypipeError
    """The pipeline as it was opened at its present commits, or the error that opening it raised."""
    open_at: Callable[[Commits], LoaderContext]
    """Opens the pipeline at other commits, as `open_at_commits` needs it."""


class _UntilOpened:
    """Stands in for the attributes that a loader lacks if its pipeline could not be opened.

    Reading one of them raises the error of that opening.
    """

    def __get__(self, loader: "Loader | None", owner: type) -> Any:
        if loader and isinstance(error := loader._opening.first, RaypipeError):
            raise error
        return self


class Loader:
    """Delivers one rank's batches, and saves and restores its place in the data. Make one with `Pipeline.loader`.

    Iterating gives the rest of the current epoch. After a `break`, iterating again goes on with the next batch.
    """

    _UNOPENED: Any = _UntilOpened()
    _context: LoaderContext = _UNOPENED
    _codec: StateCodec = _UNOPENED
    _finder: StepFinder = _UNOPENED
    _course: Course = _UNOPENED

    def __init__(self, opening: Opening) -> None:
        self.rank, self.world_size, self.device, self._engine = opening[:4]
        self._opening = opening
        self._opened: LoaderContext | None = None
        """The context as the pipeline gave it, before any state was applied."""
        self._position = self._origin = Position.first(len(opening.config.sources) // opening.config.sources_a_stream)
        if isinstance(opening.first, LoaderContext):
            self._start(opening.first)
        self._handed_out = 0
        """How many batches of the current step were handed out."""
        self._iterator: BatchIterator | None = None
        self._dealt: Iterator[Progress] = iter(())
        self._is_intact = False
        """Whether the iterator is at the position. It is false while the iterator works, and after any error."""
        self._in_use_by: object = None
        """A token that identifies the `for` loop that last asked for a batch. It is None after a call of `__next__`."""
        self._tally = Counters()
        self._log = NoticeLog()
        weakref.finalize(self, _pause, self._engine).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        self._follow_training()
        refuse_lightning()
        with self._using_iterator() as iterator:
            if iterator:
                iterator.resume()
        epoch, token = self.epoch, object()
        try:
            while self._position.epoch == epoch:
                self._in_use_by = token
                if (batch := self._next()) is not None:
                    yield batch
        except GeneratorExit:
            # An iterator that was dropped halfway may be collected long after, while a newer one is running.
            if self._in_use_by is token and not self._engine.is_inherited:
                with self._using_iterator() as iterator:
                    if iterator:
                        iterator.pause()
                self._engine.pause()
            raise

    def __next__(self) -> Batch:
        """Returns the next batch, and goes on into the next epoch. It stops only when a mixture has run out."""
        self._follow_training()
        if self._in_use_by is not None:
            with self._using_iterator() as iterator:
                if iterator:
                    iterator.resume()
            self._in_use_by = None
        while (batch := self._next()) is None:
            if self._iterator and self._iterator.has_run_out:
                raise StopIteration
        return batch

    def close(self) -> None:
        """Releases threads, actors and memory. The position is kept, and iterating again starts the work again."""
        if not self._engine.is_inherited:
            self._drop_iterator()
            self._engine.close()

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """The step of the next batch, counted from 0 across epochs."""
        return self._position.step

    @property
    def tokens_seen(self) -> int | None:
        """The number of tokens in all steps before `step`, over all ranks and without padding.

        It is None after a resume from a state of version 1 that did not hold this number.
        """
        return self._position.tokens

    @property
    def progress(self) -> float:
        """The fraction of the epoch that is done, from 0 to 1. It is equal on all ranks.

        It counts samples, or stored bytes if the data is streamed.
        """
        return self._position.progress

    def has_next(self, n: int = 1) -> bool:
        """Returns whether the epoch has `n` more steps, the current one included. It may wait for data to be read."""
        position, left = self._position, check_integer("n", n)
        if (epoch_steps := self._context.config.order.epoch_steps) and not may_run_out(self._context.reweighted):
            return position.epoch_step + left <= epoch_steps or not left
        with self._using_iterator() as iterator:
            known = self._loaded if epoch_steps or not iterator else iterator.look_ahead()
            with self._finder.dealer(position, known) as dealer:
                while left and dealer.position.epoch == position.epoch:
                    step = dealer.position.step
                    dealer.skip(left)
                    left -= dealer.position.step - step
        return not left

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Returns the loader's place in the data, as plain JSON values that are equal on all ranks.

        A resume starts at the first step whose batches were not all handed out. If your framework fetches batches ahead
        of training, pass the last batch that it trained on as `after`.
        """
        if not self._opened:
            raise StateError(
                f"The loader has no state, as its sources cannot be opened: {self._opening.first} A resume can still "
                "read an earlier commit. Call load_state_dict first, or for torch.distributed.checkpoint, which asks "
                "for a state before it loads one, set sources.revision to that commit."
            )
        if after is None:
            return self._codec.write(self._position, self._origin, self._course)
        if getattr(after, "_resume_at", None) is None:
            raise StateError("`after` must be a batch as a loader gave it, not a copy in a plain dict.")
        return self._codec.write(*after._resume_at)

    def load_state_dict(self, state: dict[str, Any], allow_source_changes: bool = False) -> None:
        """Resumes from what `state_dict` returned, with any number of ranks.

        A state that was saved with other data or settings raises a `StateError`, and the loader stays as it was.
        `allow_source_changes` accepts sources that were added, removed or replaced, or that select other records.
        """
        known = self._opened.metadata.commits if self._opened else {}
        opened = open_at_commits(parse_state(state), known, self._open_at, allow_source_changes)
        codec = self._codec if opened is self._opened else StateCodec(opened.config, opened.metadata, opened.plans)
        position, self._origin, self._course, metadata, plans, may_differ = codec.read(state, allow_source_changes)
        self._opened, self._codec = opened, codec
        self._opening.commits.update(opened.metadata.commits)
        self._use(replace(opened, metadata=metadata, plans=plans))
        # The check below may wait for a window and be interrupted. So the loader moves first, and corrects its position
        # afterwards.
        self._move_to(position)
        if (
            may_differ
            and (cursors := tuple(map(self._within_window, plans, position.cursors, position.open_tokens)))
            != position.cursors
        ):
            self._position = self._origin = position._replace(cursors=cursors)

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of an epoch, without changing `step`. Nothing happens if it is the current epoch."""
        epoch = check_integer("epoch", epoch)
        if epoch == self.epoch:
            return
        first = Position.first(len(self._context.plans))
        if self._context.config.is_mixture:
            earlier = (
                known for known in (self._position, self._origin) if (known.epoch, known.epoch_step) <= (epoch, 0)
            )
            start = next(earlier, first)
            target = self._finder.advance(start, "epoch", epoch, self._loaded, shown=self.rank == 0)
        else:
            target = first._replace(epoch=epoch, cursors=(Cursor(epoch),))
        self._origin = target._replace(
            step=self.step, tokens=self.tokens_seen, source_tokens=self._position.source_tokens
        )
        self._move_to(self._origin)

    def seek(self, step: int) -> None:
        """Moves forwards or backwards to a step. The batches from there on are those that iterating would give."""
        step = check_integer("step", step)
        if step < self._origin.step:
            raise StateError(
                f"Cannot seek to step {step}: the run is known only from step {self._origin.step} on. At that step it "
                "was changed by a resume, set_weights, set_epoch or skip, or resumed from a state that cannot describe "
                "earlier steps, as when a source is streamed or has gained files. Load a state from before then, with "
                "the settings of that time."
            )
        self._move_to(self._find(step))

    def skip(self, n: int) -> None:
        """Passes over `n` steps, the current one included. Unlike `seek`, it does not count their tokens as seen."""
        if check_integer("n", n):
            before, found = self._position, self._find(self.step + n)
            accounts = tuple(now._replace(tokens=then.tokens) for now, then in zip(found.accounts, before.accounts))
            self._origin = found._replace(tokens=before.tokens, source_tokens=before.source_tokens, accounts=accounts)
            self._move_to(self._origin)

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Changes a mixture's weights from the next step on. Every rank must call it at the same step.

        A source that is not named keeps its weight. The weights hold until the next call, or until the next entry of a
        schedule of weights in the config. A state keeps them.
        """
        calls, step = self._course.weights, self.step + bool(self._handed_out)
        call = read_call(self._context.reweighted, step, weights)
        with self._using_iterator() as iterator:
            calls[:] = [*(earlier for earlier in calls if earlier.step < step), call]
            self._origin = self._position
            self._use(self._context)
            if iterator and not self._handed_out and iterator.redeal(self._context.reweighted, self._position):
                self._dealt = iterator.run()
            else:
                self._drop_iterator()

    def stats(self) -> dict[str, Any]:
        """Returns counts of what this loader has done since it was made.

        `batches`, `tokens`, `padding` and `wait_seconds` are for this rank. `left_out` is for all ranks together, and
        counts a record again in each pass. A mixture also has `sources`, with each source's tokens and completed passes
        since the start of the run. In `metrics`, the passes include the fraction of the current one.
        """
        stats, position = self._tally.stats(), self._position
        if self._context.config.is_mixture:
            standings = zip(self._context.metadata.sources, position.cursors, position.accounts)
            stats["sources"] = {source.name: {"tokens": a.tokens, "passes": c.epoch} for source, c, a in standings}
        return stats

    def metrics(self) -> dict[str, float]:
        """Returns a flat dict of numbers to log, without waiting. Rates and times count from the first batch."""
        context, position, iterator = self._context, self._position, self._iterator
        metrics: dict[str, float] = {"step": position.step, "epoch": position.epoch, "progress": position.progress}
        metrics |= {} if position.tokens is None else {"tokens_seen": position.tokens}
        metrics |= self._tally.metrics() | {"windows_ready": iterator.windows_ready if iterator else 0}
        names = [source.name for source in context.metadata.sources]
        return metrics | source_metrics(names, context.plans, position, self._tally, context.config.is_mixture)

    @property
    def _loaded(self) -> list[WindowRows]:
        return self._iterator.loaded if self._iterator else []

    def _use(self, context: LoaderContext) -> None:
        self._context = context = replace(context, weights=in_force(self._course.weights, self._origin.step))
        self._finder = StepFinder(context.reweighted, context.metadata, context.plans, context.engine)

    def _find(self, step: int) -> Position:
        start = self._position if self.step <= step else self._origin
        found = self._finder.advance(start, "step", step, self._loaded, shown=self.rank == 0)
        if found.step < step:
            raise StateError(f"Cannot reach step {step}: every source has reached max_passes by step {found.step}.")
        return found

    @contextmanager
    def _using_iterator(self) -> Iterator[BatchIterator | None]:
        """Yields the iterator, if there is one. After an error or an interrupt inside, the next step replaces it."""
        was_intact, self._is_intact = self._is_intact, False
        yield self._iterator if was_intact and not self._engine.is_inherited else None
        self._is_intact = was_intact

    def _start(self, opened: LoaderContext) -> None:
        self._opened, self._codec = opened, StateCodec(opened.config, opened.metadata, opened.plans)
        self._course = self._codec.start()
        self._opening.commits.update(opened.metadata.commits)
        self._use(opened)

    def _open_at(self, commits: Commits) -> LoaderContext:
        if self._opened and self._opened.metadata.commits.items() <= commits.items():
            return self._opened
        return self._opening.open_at(commits)

    def _follow_training(self) -> None:
        """Opens a validation loader again, between its passes, if a resume has moved training to other commits.

        Another commit has another holdout, which may overlap the data that was trained on.
        """
        is_between_passes = self._opening.config.sources[0].is_validation and not self._position.epoch_step
        if is_between_passes and (opened := self._open_at(dict(self._opening.commits))) is not self._opened:
            self._start(opened)
            self._move_to(self._position)

    def _next(self) -> Batch | None:
        """Moves on by one batch. After an error, or an interrupt at any point, the loader stays where it was.

        Python runs signal handlers only at calls and at the ends of loops. So the loader moves last, and nothing may be
        called from then until the caller has the batch.
        """
        tally, since = self._tally, time.perf_counter()
        tally.since = tally.since or since
        if not self._is_intact or self._engine.is_inherited:
            self._drop_iterator()
        self._is_intact = False
        try:
            batch, after, left_out, step_tokens = self._deal()
        except BaseException:
            self._drop_iterator()
            _pause(self._engine)
            raise
        position, tokens, padding, all_left_out = after or self._position, 0, 0, tally.left_out
        if left_out:
            (all_left_out := all_left_out.copy()).update(left_out)
        if batch is not None:
            batch._resume_at = position, self._origin, self._course
            tokens, padding = batch._num_tokens, batch._num_padding
        tally.waited += time.perf_counter() - since

        self._position, self._handed_out, self._is_intact = position, 0 if after else self._handed_out + 1, True
        tally.left_out = all_left_out
        if batch is not None:
            tally.batches += 1
            tally.tokens += tokens
            tally.padding += padding
            tally.steps += after is not None
            tally.all_tokens += step_tokens
        return batch

    def _deal(self, losses: int = 0) -> Progress:
        """Gives the iterator's next result. If a slab is lost, work starts again from the position, as on a resume."""
        try:
            if self._iterator is None:
                check_outside_workers()
                self._engine.claim()
                self._iterator = BatchIterator(self._context, self._position, self._log, self._tally)
                self._dealt = self._iterator.run()
                for _ in range(self._handed_out):
                    next(self._dealt)
            return next(self._dealt)
        except MemoryError as error:
            raise ConfigError(
                f"Step {self.step} takes more memory than there is. Lower batch.global_size or packing.seq_len if a "
                "step is very large, and else order.window_bytes or the loader's parallelism."
            ) from error
        except SlabLostError as error:
            if losses + 1 == _MOST_LOSSES:
                raise DataError(
                    f"The rows of step {self.step} were lost {_MOST_LOSSES} times in a row, with the Ray worker or "
                    "node that held them. Ray's logs tell why those die."
                ) from error
        self._engine.note_loss()
        self._drop_iterator()
        return self._deal(losses + 1)

    def _within_window(self, plan: Plan, cursor: Cursor, tokens: int) -> Cursor:
        """Gives a state's cursor, or the start of its window if that window has changed, so that no sample is lost.

        The window has changed if its number of tokens differs from `tokens`. A state of version 1 or 2 lacks that count
        and has 0. A change is then detected only if the cursor's row lies past the window's end.
        """
        if not cursor.row or (plan.is_chunked and not tokens):
            return cursor
        # Iterating will raise a fault in the data, as it does after any other state.
        context = self._context
        with suppress(DataError), closing(context.engine.prefetch(context.metadata, plan.onwards(cursor))) as windows:
            windows.read_ahead = 0
            rows = WindowRows(*next(windows))
            if cursor.row >= rows.num_rows or tokens not in (0, rows.num_tokens):
                return cursor._replace(row=0)
        return cursor

    def _move_to(self, position: Position) -> None:
        self._drop_iterator()
        self._position, self._handed_out = position, 0

    def _drop_iterator(self) -> None:
        iterator, self._iterator, self._dealt = self._iterator, None, iter(())
        if iterator and not self._engine.is_inherited:
            iterator.close()


def _pause(engine: Engine) -> None:
    if not engine.is_inherited:  # The work belongs to the parent process, which goes on with it.
        engine.pause()
