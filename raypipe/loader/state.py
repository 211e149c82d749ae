"""The loader's state: a position, and enough about the data and settings to refuse a different stream."""

import logging
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from raypipe.config import Config
from raypipe.config.condition import paths_of
from raypipe.config.section import brief
from raypipe.deal.dealer import Position
from raypipe.deal.schedule import Schedule, weight_schedules
from raypipe.errors import ConfigError, StateError
from raypipe.loader.commits import store_commits
from raypipe.loader.positions import check_distance, check_order, check_position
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
from raypipe.plan.growth import grow
from raypipe.plan.orders import Plan
from raypipe.plan.shuffle import Shuffle
from raypipe.sources.discovery import EVERY_FILE
from raypipe.sources.source import Generation, Source
from raypipe.stages.metadata import MEANING, Metadata
from raypipe.util.digest import digest, shortened

logger = logging.getLogger(__name__)

_NAME_LENGTH, _MOST_CHANGES = 40, 4
_CORRECTIONS = {"holdout_copies": "remove", "empty_replies": "mask"}
"""The settings that an upgraded run inherits, each with the value by which a config ends that."""
_MARKING_COLUMNS = {"split", "label", "kto_tag"}
"""A `where` that reads only these columns answers a refusal of records that are marked as held out or as bad."""
_NARROWED = re.compile(r"(?is)\((?P<first>.*)\) and (?P<after>[^()]*)|(?P<before>[^()]*) and \((?P<last>.*)\)")
_OLD_FILES = (
    f"The state is from an earlier release. If that read other splits, configs, links or copies too, set {EVERY_FILE} "
    "on the source. If it passed over JSON or CSV files that are now read, exclude them."
)

Held = Mapping[int, StoredSource]
"""The sources, by number, that are without their newest files for now."""


class Resumed(NamedTuple):
    position: Position
    origin: Position
    held: Held
    plans: list[Plan]
    inherited: frozenset[str]
    """The settings for which the run keeps the way of the earlier release in which it began."""
    may_differ: bool
    """Whether its open windows may now have other rows than when the state was saved."""


class StateCodec:
    def __init__(self, config: Config, metadata: Metadata, plans: list[Plan]) -> None:
        self._config, self._is_mixture = config, config.is_mixture
        self._metadata, self._plans, self._order, order = metadata, plans, config.order, config.order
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
                commits=store_commits(source),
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
        self._lengths = Schedule(config.packing.seq_len)

    def write(
        self, position: Position, origin: Position, held: Held, inherited: frozenset[str], shuffles: list[Shuffle]
    ) -> dict[str, Any]:
        sources = self._sources_at(position, held)
        if sources != self._sources_at(origin, held):
            origin = position  # A state knows one list of files, so steps that had another cannot be worked out.
        if any(cursor.bookmark for cursor in origin.cursors):
            origin = position  # Nor has it room for two sets of bookmarks.
        state = State(
            version=VERSION,
            settings=self._settings_at(position),
            sources=[
                one.model_copy(update={"inherited": sorted(inherited), "shuffle": shuffles[self._stream_of(number)]})
                for number, one in enumerate(sources)
            ],
            dealing=" ".join(
                [self._dealing, *("-" if at.tokens is None else str(at.tokens) for at in (position, origin))]
            ),
            position=store_position(position),
            origin=without_bookmarks(origin),
        )
        return state.model_dump(mode="json")

    def read(self, state: Any, allow_source_changes: bool) -> Resumed:
        saved = parse_state(state)
        for name, before, now in _differences(saved.settings, self._settings_at(saved.position)):
            if not _may_differ(name, before, now):
                raise _differs(name, before, now)
        matches = self._match_mixture(saved, allow_source_changes) if self._is_mixture else self._match_list(saved)
        tokens, is_old = count_tokens(saved), saved.version < VERSION
        if is_old:
            upgrade(saved, {match: its for match, its in zip(matches, self._meanings) if match is not None})
        matched = {number: saved.sources[match] for number, match in enumerate(matches) if match is not None}
        narrowed = [
            _accept_narrowing(old, self._sources[n], self._config.sources[n].where) for n, old in matched.items()
        ]
        earlier: dict[int, Generation] = {}
        for number, (source, match) in enumerate(zip(self._sources, matches)):
            if match is not None:
                if generation := self._find_earlier(old := saved.sources[match], number):
                    earlier[number] = generation
                    source = source.model_copy(update={"data": old.data, "contents": generation.contents})
                _check_source(old, source, is_old)
        for source, match in zip(self._sources, matches):
            if match is not None and (old := saved.sources[match]).name != source.name:
                doubt = (
                    ""
                    if old.contents
                    else " Make sure that it is the same data: this state has no sample of its bytes."
                )
                logger.warning(
                    "Source %r goes on from where %.99r was, as their files are alike.%s", source.name, old.name, doubt
                )
        streams = matches if self._is_mixture else [0]
        position, origin = map(restore_position, (saved.position, saved.origin), (streams, streams), tokens)
        check_order(origin, position)
        origin = position if store_position(origin) == without_bookmarks(position) else origin
        held, plans = self._hold(earlier, matched, position, self._plans_after(matched))
        inherited = frozenset(
            name
            for name, corrected in _CORRECTIONS.items()
            if any(name in old.inherited for old in matched.values())
            and not any(getattr(source, name) == corrected for source in self._config.sources)
        )
        has_new_meaning = any(narrowed) or any(old.meaning != self._sources[n].meaning for n, old in matched.items())
        if saved.dealing.split()[0] != self._dealing or matches != list(range(len(saved.sources))):
            logger.warning("Sources, weights or step sizes differ from the state's, as of step %d.", position.step)
            origin = position
        elif held.keys() != earlier.keys() or self._changes_length_now(position) or (has_new_meaning and not is_old):
            origin = position
        check_position(position, self._config, plans)
        if origin is not position:
            check_position(origin, self._config, plans)
            check_distance(origin, position, self._config, plans)
        return Resumed(position, origin, held, plans, inherited, is_old or has_new_meaning)

    def _find_earlier(self, old: StoredSource, number: int) -> Generation | None:
        is_newest = old.data == self._sources[number].data
        return None if is_newest else self._metadata.sources[number].find_earlier(old.data, old.samples)

    def _plans_after(self, matched: Held) -> list[Plan]:
        """A source keeps the shuffle with which it joined the run, whatever the config would give it now."""
        kept = {self._stream_of(number): old.shuffle for number, old in matched.items()}
        return [
            plan if plan.shuffle == shuffle else self._metadata.plan(self._order, stream, {}, shuffle)
            for stream, (plan, shuffle) in enumerate(zip(self._plans, self._metadata.shuffles(self._order, kept)))
        ]

    def _hold(
        self, earlier: dict[int, Generation], saved: Held, position: Position, plans: list[Plan]
    ) -> tuple[Held, list[Plan]]:
        """A pass that is under way keeps its files. One that has not begun takes the new ones at once."""
        held = {}
        for stream, cursor in enumerate(position.cursors):
            grown = {number: found for number, found in earlier.items() if self._stream_of(number) == stream}
            splits, begun = plans[stream].order.splits, cursor.epoch + cursor.has_begun
            until = max([-(-begun // splits) * splits, *(saved[number].until_epoch or 0 for number in grown)])
            if grown and cursor.epoch < until:
                before = self._metadata.plan(self._order, stream, grown, plans[stream].shuffle)
                plans[stream] = grow(before, plans[stream], until)
                for number, generation in grown.items():
                    then = {"data": generation.fingerprint, "contents": generation.contents, "until_epoch": until}
                    held[number] = self._sources[number].model_copy(update=then | {"samples": saved[number].samples})
        return held, plans

    def _sources_at(self, position: Position, held: Held) -> list[StoredSource]:
        epochs = {number: position.cursors[self._stream_of(number)].epoch for number in held}
        return [
            held[number] if number in held and epochs[number] < (held[number].until_epoch or 0) else source
            for number, source in enumerate(self._sources)
        ]

    def _stream_of(self, source: int) -> int:
        return source if self._is_mixture else 0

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

    def _match_list(self, saved: State) -> list[int | None]:
        if len(saved.sources) != len(self._sources):
            raise StateError(
                f"The state was saved with the sources {[source.name for source in saved.sources]!s:.999}, not "
                f"{[source.name for source in self._sources]}. Only a mixture, with weights, can gain or lose a source."
            )
        return list(range(len(self._sources)))

    def _match_mixture(self, saved: State, allow_changes: bool) -> list[int | None]:
        """For each source, its number in the state. A name may have come from a mount point, so data counts too."""
        unmatched = dict(enumerate(saved.sources))
        matches: list[int | None] = [None] * len(self._sources)
        for is_match in (
            lambda old, new: old.name == new.name and _is_same_data(old, new),
            _is_same_data,
            lambda old, new: old.name == new.name,
            lambda old, new: self._find_earlier(old, self._sources.index(new)),
        ):
            for number, source in enumerate(self._sources):
                if matches[number] is None and (alike := [n for n, old in unmatched.items() if is_match(old, source)]):
                    matches[number] = alike[0]
                    del unmatched[alike[0]]
        added = [source.name for source, match in zip(self._sources, matches) if match is None]
        if added or unmatched:
            removed = [source.name for source in unmatched.values()]
            change = f"Sources added: {added}. Sources removed: {removed!s:.999}."
            if not allow_changes:
                raise StateError(
                    f"The mixture differs from the state's. {change} Pass allow_source_changes=True to go on."
                )
            logger.warning("%s The others go on from where they were.", change)
        return matches


def _divide_rules(metadata: Metadata, source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives a source's rules that must stay as they are, and those that say what is meant and so may be added."""
    rules, where, names = metadata.rules(source), source.config.where, set(MEANING)
    if where and _reads_only_marks(where):
        names.add("where")
    if source.config.chat and source.kind in ("completions", "pairs"):
        names |= {"chat_template", "chat_template_kwargs"}
    meaning = {name: rules.pop(name) for name in list(rules) if name in names}
    return rules, meaning


def _reads_only_marks(where: str) -> bool:
    return {path[0] for path in paths_of(where)} <= _MARKING_COLUMNS


def _accept_narrowing(saved: StoredSource, source: StoredSource, where: str | None) -> bool:
    """Makes the state agree with a `where` that is the saved one joined to a condition on marks, as remedies are."""
    found = _NARROWED.fullmatch(where or "")
    if not (found and "where" in source.rules and _reads_only_marks(found["after"] or found["before"])):
        return False
    if saved.rules.get("where") != shortened(found["first"] or found["last"]):
        return False
    was_whole = saved.rules_digest == digest_rules(saved.rules)
    saved.rules["where"] = source.rules["where"]
    saved.rules_digest = digest_rules(saved.rules) if was_whole else saved.rules_digest
    return True


def _may_differ(name: str, before: Any, now: Any) -> bool:
    """A mixture that gains its first text, or loses its last, has no tokenizer to compare, or only some of its parts.

    Likewise, a mixture in stored order has a seed only while it has a transform.
    """
    if name == "tokenizer" and isinstance(before, str) and isinstance(now, str):
        return all(then == part for then, part in zip(before.split("."), now.split(".")))
    return name in ("tokenizer", "order.seed") and None in (before, now)


def _check_source(saved: StoredSource, source: StoredSource, is_old: bool) -> None:
    if saved.data != source.data:
        # Counts depend on these rules, so a change of one is the better explanation.
        if saved.rules.get("stream") != source.rules.get("stream"):
            raise _differs(f"stream of source {source.name!r}", "stream" in saved.rules, "stream" in source.rules)
        if saved.rules.get("transform") != source.rules.get("transform"):
            raise _differs(f"transform of source {source.name!r}", *(s.rules.get("transform") for s in (saved, source)))
        if saved.rules.get("tail") != source.rules.get("tail") and "tail" in saved.rules.keys() & source.rules.keys():
            raise _differs("tail", saved.rules["tail"], source.rules["tail"])
        counts = f" ({saved.samples} samples then, {source.samples} now)" if source.samples else ""
        raise StateError(
            f"The data of source {source.name!r} is not what the state was saved with: its files' names, sizes, counts "
            f"or columns differ{counts}. "
            + (_OLD_FILES if is_old else "Restore it, with its split, config and exclude, or start a new run.")
        )
    if not _is_same_data(saved, source):
        raise StateError(
            f"The data of source {source.name!r} is not what the state was saved with: its files have the same names "
            "and sizes, but other contents. Restore it, or start a new run."
        )
    for name, before, now in _differences(saved.rules, source.rules):
        section = {"overlong": "packing.", "chat_template": "tokenizer.", "chat_template_kwargs": "tokenizer."}.get(
            name, ""
        )
        raise _differs(f"{section}{name} of source {source.name!r}", before, now)
    for name, items in saved.meaning.items():
        if not set(items) <= set(source.meaning.get(name, ())):
            raise StateError(
                f"{name:.200} of source {source.name!r} has lost or changed a value that it had when the state was "
                "saved. That would give another stream. Set it back, or start a new run."
            )
    if saved.rules_digest not in (None, source.rules_digest):
        raise StateError(
            f"Source {source.name!r} had a setting when the state was saved that it lacks now, and that the state lost "
            "in being loaded. That would give another stream. Set it back, or start a new run."
        )


def _is_same_data(saved: StoredSource, source: StoredSource) -> bool:
    return saved.data == source.data and saved.contents in (None, source.contents)


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Names with both their values. A setting that only one side has counts as None on the other."""
    return [(name, before.get(name), now.get(name)) for name in now | before if before.get(name) != now.get(name)]


def _differs(name: str, before: object, now: object) -> StateError:
    return StateError(
        f"{name:.200} was {brief(before)} when the state was saved, and is {brief(now)} now. "
        "That would give another stream. Set it back, or start a new run."
    )
