"""The loader's state: a position, and enough about the data and settings to refuse a different stream."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from raypipe.config import Config
from raypipe.deal.dealer import Position
from raypipe.deal.schedule import Schedule, weight_schedules
from raypipe.errors import ConfigError
from raypipe.formats.records import ReadSettings
from raypipe.loader import differences
from raypipe.loader.commits import store_commits
from raypipe.loader.matching import is_surely_renamed, match_sources, refuse_doubt
from raypipe.loader.moving import Continued, Mover
from raypipe.loader.positions import check_distance, check_order, check_position
from raypipe.loader.recounting import recount, store_columns
from raypipe.loader.state_format import (
    VERSION,
    State,
    StoredPosition,
    StoredSource,
    count_tokens,
    digest_items,
    digest_rules,
    parse_state,
    restore_position,
    store_position,
    without_bookmarks,
)
from raypipe.loader.upgrade import upgrade
from raypipe.loader.weights import NewWeights, in_force, restore_weights, store_weights
from raypipe.plan.base import Plan
from raypipe.sources.cataloguing import remembered_catalogs
from raypipe.sources.remembered import describe_changes
from raypipe.sources.source import Generation, Source
from raypipe.stages.metadata import MEANING, Metadata
from raypipe.util.digest import digest

logger = logging.getLogger(__name__)

_NAME_LENGTH, _MOST_CHANGES = 40, 4
_CORRECTIONS = {"holdout_copies": "remove", "empty_replies": "mask"}
"""The settings that an upgraded run inherits, each with the value by which a config ends that."""


@dataclass(frozen=True)
class Course:
    """What a run has been through, as far as that still decides its stream. No config tells it."""

    sources: list[StoredSource]
    held: Mapping[int, StoredSource] = field(default_factory=dict)
    """The sources, by number, that are without their newest files for now."""
    weights: list[NewWeights] = field(default_factory=list)
    """The calls of `set_weights`. Batches share this list, so a state after one of them has later calls too."""


class Resumed(NamedTuple):
    position: Position
    origin: Position
    course: Course
    metadata: Metadata
    plans: list[Plan]
    may_differ: bool
    """Whether its open windows may now have other rows than when the state was saved."""


class StateCodec:
    def __init__(self, config: Config, metadata: Metadata, plans: list[Plan]) -> None:
        self._config, self._is_mixture = config, config.is_mixture
        self._metadata, self._plans, order = metadata, plans, config.order
        is_seeded = order.sampler == "shuffle" or any(source.transform for source in config.sources)
        is_seeded |= metadata.objective.is_seeded
        self._settings = {
            "tokenizer": metadata.tokenizer_name,
            **{f"packing.{key}": value for key, value in metadata.packing.items()},
            "order.seed": order.seed if is_seeded else None,
            "order.splits": order.splits,
            "order.window_bytes": None if self._is_mixture else order.window_bytes,
            "mixture": self._is_mixture,
        }
        self._sources, self._meanings = list[StoredSource](), list[dict[str, Any]]()
        for number, source in enumerate(metadata.sources):
            rules, meaning = _divide_rules(metadata, source)
            rules |= {"window_bytes": plans[number].order.window_bytes} if self._is_mixture else {}
            stored = StoredSource(
                name=source.name if len(source.name) <= _NAME_LENGTH else f"{source.name[:20]}~{digest(source.name)}",
                data=source.fingerprint,
                contents=source.contents,
                samples=source.num_samples,
                rules=rules,
                rules_digest=digest_rules(rules),
                meaning={name: digest_items(setting) for name, setting in meaning.items()},
                blocked=list(filter(None, [source.catalog.blocked_digest])),
                held_out=[digest(held.starts.tolist(), held.counts.tolist())[:4]] if (held := source.held_out) else [],
                guarded=[metadata.held_out.fingerprint] if metadata.held_out.concerns(number) else [],
                columns=store_columns(source.config),
                commits=store_commits(source),
                shuffle=plans[config.stream_of(number)].shuffle,
            )
            self._sources.append(stored)
            self._meanings.append(meaning)
        names = [source.name for source in self._sources]
        if self._is_mixture and (repeated := [name for name in names if names.count(name) > 1]):
            raise ConfigError(f"Two sources of the mixture are called {repeated[0]!r}. Give each a name of its own.")
        schedules = [Schedule(config.batch.global_size), *(weight_schedules(config) if self._is_mixture else [])]
        limits = [source.max_passes for source in config.sources]
        self._dealing = digest(
            list(map(vars, schedules)), config.batch.last, order.epoch_steps, *(limits if any(limits) else ())
        )
        self._has_own_streams = config.sources_a_stream == 1
        self._lengths, self._has_written = Schedule(config.packing.seq_len), False

    def start(self) -> Course:
        """Gives the course of a new run."""
        return Course(self._sources)

    def write(self, position: Position, origin: Position, course: Course) -> dict[str, Any]:
        if position.step and not self._has_written:
            self._has_written = True
            for source in self._metadata.sources:
                remembered_catalogs(source.config).prefer(source.fingerprint)
        sources = self._sources_at(position, course)
        if sources != self._sources_at(origin, course):
            origin = position  # A state knows one list of files, so steps that had another cannot be worked out.
        if any(cursor.bookmark for cursor in origin.cursors):
            origin = position  # Nor has it room for two sets of bookmarks.
        calls = in_force(course.weights, origin.step)
        state = State(
            version=VERSION,
            settings=self._settings_at(position),
            sources=[
                source.model_copy(update=self._standing(number, position, origin, calls))
                for number, source in enumerate(sources)
            ],
            dealing=" ".join(
                [self._dealing, *("-" if at.tokens is None else str(at.tokens) for at in (position, origin))]
            ),
            position=store_position(position),
            origin=without_bookmarks(origin),
        )
        return state.model_dump(mode="json")

    def _standing(self, number: int, position: Position, origin: Position, calls: list[NewWeights]) -> dict[str, Any]:
        """Gives the fields of a source that change as the run goes on."""
        stream = self._config.stream_of(number)
        return {
            "weights": store_weights(self._config, number, calls),
            "tokens": [at.source_tokens[number] if at.source_tokens else 0 for at in (position, origin)],
            "open": list(position.open_tokens[stream : stream + 1]) if position.cursors[stream].row else [],
        }

    def read(self, state: Any, allow_source_changes: bool) -> Resumed:
        saved, config = parse_state(state), self._config
        matches = match_sources(saved, self._sources, config.is_mixture, self._find_earlier, allow_source_changes)
        was_mixture = bool(saved.settings.get("mixture"))
        # A mixture's windows are compared for each source, and its epochs are not cut from passes.
        free = {
            "mixture": True,
            "order.window_bytes": was_mixture or config.is_mixture,
            "order.splits": config.is_mixture,
        }
        differences.check_settings(saved.settings, self._settings_at(saved.position), list(filter(free.get, free)))
        tokens, is_old = count_tokens(saved), saved.version < VERSION
        if is_old:
            upgrade(saved, {match: its for match, its in zip(matches, self._meanings) if match is not None})
        continued: dict[int, Continued] = {}
        for number, match in enumerate(matches):
            if match is not None and (found := self._continue(saved, match, number, allow_source_changes, is_old)):
                continued[number] = found
        matches = [match if number in continued else None for number, match in enumerate(matches)]

        streams = matches if self._has_own_streams else [0]
        stood, origin = map(restore_position, (saved.position, saved.origin), (streams, streams), tokens)
        check_order(origin, stood)
        stood = stood._replace(open_tokens=tuple(0 if n is None else sum(saved.sources[n].open) for n in streams))
        if not self._has_own_streams:
            now, then = zip(*((*source.tokens, 0, 0)[:2] for source in saved.sources))
            stood, origin = stood._replace(source_tokens=now), origin._replace(source_tokens=then)
        position, plans = Mover(config, self._metadata, self._plans, continued).move(saved, stood)
        changes = saved.sources[0].changes
        is_changed = (
            position != stood or was_mixture != config.is_mixture or any(its.restarts for its in continued.values())
        )
        if is_changed:
            changes = [digest(changes, stood.step, stood.cursors)[:8]]
        course = self._course(continued, plans, changes, restore_weights(config, saved, matches))

        has_new_meaning = any(
            (one.old.meaning, one.old.rules.get("where")) != (one.stored.meaning, one.stored.rules.get("where"))
            for one in continued.values()
            if not one.restarts
        )
        if saved.dealing.split()[0] != self._dealing or matches != list(range(len(saved.sources))):
            logger.warning("Sources, weights or step sizes differ from the state's, as of step %d.", position.step)
            is_changed = True
        is_changed |= any(one.earlier and not one.until_epoch for one in continued.values())
        is_changed |= self._changes_length_now(position) or (has_new_meaning and not is_old)
        check_position(position, config, plans, bool(changes))
        if is_changed or store_position(origin) == without_bookmarks(position):
            origin = position
        else:
            check_position(origin, config, plans, bool(changes))
            check_distance(origin, position, config, plans)
        metadata = self._metadata.inheriting([source.inherited for source in course.sources])
        metadata = replace(metadata, changes=tuple(changes)) if changes else metadata
        has_other_guard = any(one.old.guarded != one.stored.guarded for one in continued.values())
        return Resumed(position, origin, course, metadata, plans, is_old or has_new_meaning or has_other_guard)

    def _continue(self, saved: State, match: int, number: int, allow_changes: bool, is_old: bool) -> Continued | None:
        """Compares a source with its match in the state. It gives None if the source is to start from its beginning."""
        old, source, config = saved.sources[match], self._sources[number], self._config.sources[number]
        found = Continued(old, source, self._metadata.sources[number].catalog, self._find_earlier(old, number))
        if found.earlier:
            source = source.model_copy(update={"data": old.data, "contents": found.earlier.contents})
        elif old.data != source.data:
            differences.check_counting(old, source, config, allow_changes)
            settings = ReadSettings.of(self._config, config)
            source, found.catalog = recount(old, source, found.catalog, settings, knows_columns=not is_old)
            found.stored = source
        if not old.has_data_of(source):
            cause = describe_changes(config, old.data, found.catalog)
            cause = cause or differences.describe_other_data(old, source, config)
            if not (allow_changes and self._has_own_streams):
                raise differences.refuse_other_data(source.name, config, cause, is_old, self._has_own_streams)
            logger.warning("Source %r is a new source, and starts from its beginning, as %s.", source.name, cause)
            return None
        if old.name != source.name and not is_surely_renamed(old, source):
            cause = "its files are only known to have the same names and sizes, as their bytes cannot be compared"
            if not (allow_changes and self._has_own_streams):
                other = (
                    "pass allow_source_changes=True to start it anew" if self._has_own_streams else "start a new run"
                )
                raise refuse_doubt([old.name], source.name, cause, f" If it is other data, {other}.")
            logger.warning("Source %r has a new name, and starts from its beginning, as %s.", source.name, cause)
            return None

        before = old.rules.get("window_bytes", saved.settings.get("order.window_bytes"))
        if before != (now := config.window_bytes or self._config.order.window_bytes):
            name = "window_bytes" if config.window_bytes else "order.window_bytes"
            raise differences.differs(f"{name} of source {source.name!r}", before, now)
        found.restarts = differences.check_rules(old, source, config, allow_changes)
        if old.name != source.name:
            logger.warning("Source %r goes on from where %.99r was, as their data is the same.", source.name, old.name)
        if found.restarts:
            logger.warning("Source %r selects other records now, so its open window starts again.", source.name)
        return found

    def _find_earlier(self, old: StoredSource, number: int) -> Generation | None:
        is_newest = old.data == self._sources[number].data
        return None if is_newest else self._metadata.sources[number].find_earlier(old.data, old.samples)

    def _course(
        self, continued: Mapping[int, Continued], plans: list[Plan], changes: list[str], weights: list[NewWeights]
    ) -> Course:
        uncorrected = sorted(
            name
            for name, corrected in _CORRECTIONS.items()
            if not any(getattr(source, name) == corrected for source in self._config.sources)
        )
        sources, held = [], {}
        for number, new in enumerate(self._sources):
            one = continued.get(number)
            past = {
                "inherited": [name for name in uncorrected if one and name in one.old.inherited],
                "changes": changes,
                "shuffle": plans[self._config.stream_of(number)].shuffle,
            }
            sources.append((one.stored if one else new).model_copy(update=past))
            if one and one.earlier and one.until_epoch:
                then = {"data": one.earlier.fingerprint, "contents": one.earlier.contents, "samples": one.old.samples}
                held[number] = sources[-1].model_copy(update=then | {"until_epoch": one.until_epoch})
        return Course(sources, held, weights)

    def _sources_at(self, position: Position, course: Course) -> list[StoredSource]:
        epochs = {number: position.cursors[self._config.stream_of(number)].epoch for number in course.held}
        held = {number: source for number, source in course.held.items() if epochs[number] < (source.until_epoch or 0)}
        return [held.get(number, source) for number, source in enumerate(course.sources)]

    def _settings_at(self, position: Position | StoredPosition) -> dict[str, Any]:
        """A user's sampler is known by the epoch under way. Between epochs by its first, as there may be no next."""
        epoch = position.epoch if position.epoch_step else 0
        past = {"packing.seq_len": self._lengths_before(position.step)}
        return {"order.sampler": self._plans[0].sampler_name(epoch)} | self._settings | past

    def _lengths_before(self, step: int) -> int | str:
        """The past of `seq_len`. Its future is free to change."""
        starts, (first, *_) = self._lengths.starts, self._lengths.values
        stages = zip(starts[1:], pairwise(self._lengths.values))
        changes = [
            f"{length} from step {start}" for start, (before, length) in stages if start < step and length != before
        ]
        if len(changes) > _MOST_CHANGES:
            changes = [f"{len(changes) - 1} changes ({digest(changes)})", changes[-1]]
        return ", ".join([str(first), *changes]) if changes else first

    def _changes_length_now(self, position: Position) -> bool:
        """The step before looked ahead at another length, so dealing it again might end its epoch elsewhere."""
        seq_len, *_ = position.cursors[0].repacking or self._lengths.values
        return not self._is_mixture and seq_len != self._lengths.at(position.step)


def _divide_rules(metadata: Metadata, source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives a source's rules that must stay as they are, and those that say what is meant and so may be added."""
    rules, where, names = metadata.rules(source), source.config.where, set(MEANING)
    if where and differences.reads_only_marks(where):
        names.add("where")
    if source.config.chat and source.kind in ("completions", "pairs"):
        names |= {"chat_template", "chat_template_kwargs"}
    meaning = {name: rules.pop(name) for name in list(rules) if name in names}
    return rules, meaning
