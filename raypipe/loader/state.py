"""The loader's state: a position, and enough about the data and settings to refuse a different stream."""

import logging
from collections.abc import Mapping, Sequence
from itertools import pairwise, starmap
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_serializer, model_validator

from raypipe.config import Config
from raypipe.config.section import brief
from raypipe.deal.dealer import Account, Position
from raypipe.deal.schedule import Schedule, weight_schedules
from raypipe.errors import ConfigError, StateError
from raypipe.loader.positions import check_distance, check_order, check_position
from raypipe.plan.growth import grow
from raypipe.plan.orders import Plan
from raypipe.plan.tasks import Cursor, Repacking
from raypipe.read.source import Generation
from raypipe.stages.metadata import Metadata
from raypipe.util.digest import digest

logger = logging.getLogger(__name__)

VERSION = 3
"""What a version adds is optional, so that one model reads them all.

It also adds no key to the states of earlier settings, but extends a value. `torch.distributed.checkpoint` loads exactly
the keys that a new loader's state has: it fails on one that was not saved, and drops any other in silence.
"""
_NAME_LENGTH, _MOST_CHANGES = 40, 4
_DATA_WORDS = "data", "contents", "rules_digest", "until_epoch"


def _refuse_lookalikes(value: object) -> object:
    if isinstance(value, bool | str | bytes):
        raise ValueError("it should be a number")
    return value


Count = Annotated[int, Field(ge=0, le=2**64), BeforeValidator(_refuse_lookalikes)]
"""More than `check_position` allows, so that a run can count on from any state that it was given."""
_Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_refuse_lookalikes)]
_Bookmark = Annotated[str, Field(max_length=2**20)]
_Used = Annotated[tuple[Count, ...], Field(min_length=2)]
_Repacking = tuple[Count, Annotated[tuple[_Used, ...], Field(max_length=10_000)], Count]


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Source(_Stored):
    name: str
    data: str
    samples: Count | None
    """None for a streamed source."""
    rules: dict[str, Any]
    # These are since version 2, and are stored as further words of `data`.
    contents: str | None = None
    rules_digest: str | None = None
    until_epoch: Annotated[int, Field(ge=0, le=2**63)] | None = None
    """Where its manifest has gained files, the stream's epoch at which they join. The rest leaves them out."""

    @model_validator(mode="before")
    @classmethod
    def _split_data(cls, fields: Any) -> Any:
        has_data = isinstance(fields, dict) and isinstance(fields.get("data"), str)
        return fields | dict(zip(_DATA_WORDS, fields["data"].split())) if has_data else fields

    @model_serializer
    def _join_data(self) -> dict[str, Any]:
        words = (str(word) for name in _DATA_WORDS if (word := getattr(self, name)) is not None)
        return {"name": self.name, "data": " ".join(words), "samples": self.samples, "rules": dict(self.rules)}


class _Position(_Stored):
    step: Count
    epoch: Count
    epoch_step: Count
    progress: Annotated[_Real, Field(ge=0, le=1)]
    streams: list[
        tuple[Count, Count, Count, Count, _Real]
        | tuple[Count, Count, Count, Count, _Real, _Bookmark]
        | tuple[Count, Count, Count, Count, _Real, _Bookmark, _Repacking]
    ]
    """For each stream: its cursor's epoch, window and row, then its account, and then any bookmark and repacking."""


class _State(_Stored):
    version: Annotated[Count, Field(ge=1, le=VERSION)]
    settings: dict[str, Any]
    sources: list[_Source]
    dealing: Annotated[str, Field(pattern=r"^\w+( (\d{1,19}|-)){0,2}$")]
    """Stands for the settings that may change on resume and that move the steps.

    Since version 2, two further words are the tokens before the position and before the origin, or "-" if unknown.
    """
    position: _Position
    origin: _Position
    """Where the stream was last changed or jumped. Steps from there on can be worked out again."""


Held = Mapping[int, _Source]
"""The sources, by number, that are without their newest files for now."""


class Resumed(NamedTuple):
    position: Position
    origin: Position
    held: Held
    plans: list[Plan]


class StateCodec:
    def __init__(self, config: Config, metadata: Metadata, plans: list[Plan]) -> None:
        self._config, self._is_mixture = config, config.is_mixture
        self._metadata, self._plans, self._order, order = metadata, plans, config.order, config.order
        is_seeded = order.sampler == "shuffle" or any(source.transform for source in config.sources)
        self._settings = {
            "tokenizer": metadata.tokenizer_name,
            **{f"packing.{key}": value for key, value in metadata.packing.items()},
            "order.seed": order.seed if is_seeded else None,
            "order.splits": order.splits,
            "order.window_bytes": None if self._is_mixture else order.window_bytes,
            "mixture": self._is_mixture,
        }
        self._sources = [
            _Source(
                name=source.name if len(source.name) <= _NAME_LENGTH else f"{source.name[:20]}~{digest(source.name)}",
                data=source.fingerprint,
                contents=source.contents,
                samples=source.num_samples,
                rules=metadata.rules(source)
                | ({"window_bytes": plans[n].order.window_bytes} if self._is_mixture else {}),
            )
            for n, source in enumerate(metadata.sources)
        ]
        for source in self._sources:
            source.rules_digest = digest(source.rules)[:4]
        names = [source.name for source in self._sources]
        if self._is_mixture and (repeated := [name for name in names if names.count(name) > 1]):
            raise ConfigError(f"Two sources of the mixture are called {repeated[0]!r}. Give each a name of its own.")
        schedules = [Schedule(config.batch.global_size), *(weight_schedules(config) if self._is_mixture else [])]
        limits = [source.max_passes for source in config.sources]
        self._dealing = digest(
            list(map(vars, schedules)), config.batch.last, order.epoch_steps, *(limits if any(limits) else ())
        )
        self._lengths = Schedule(config.packing.seq_len)

    def write(self, position: Position, origin: Position, held: Held) -> dict[str, Any]:
        sources = self._sources_at(position, held)
        if sources != self._sources_at(origin, held):
            origin = position  # A state knows one list of files, so steps that had another cannot be worked out.
        if any(cursor.bookmark for cursor in origin.cursors):
            origin = position  # Nor has it room for two sets of bookmarks.
        state = _State(
            version=VERSION,
            settings=self._settings_at(position),
            sources=sources,
            dealing=" ".join(
                [self._dealing, *("-" if at.tokens is None else str(at.tokens) for at in (position, origin))]
            ),
            position=_store(position),
            origin=_without_bookmarks(origin),
        )
        return state.model_dump(mode="json")

    def read(self, state: Any, allow_source_changes: bool) -> Resumed:
        saved = self._upgrade(_parse(state))
        for name, before, now in _differences(saved.settings, self._settings_at(saved.position)):
            # A mixture that gains its first text, or loses its last, has no tokenizer to compare. So it is with the
            # seed and the transforms of one in stored order.
            if not (name in ("tokenizer", "order.seed") and None in (before, now)):
                raise _differs(name, before, now)
        matches = self._match_mixture(saved, allow_source_changes) if self._is_mixture else self._match_list(saved)
        earlier: dict[int, Generation] = {}
        for number, (source, match) in enumerate(zip(self._sources, matches)):
            if match is not None:
                if generation := self._find_earlier(old := saved.sources[match], number):
                    earlier[number] = generation
                    source = source.model_copy(update={"data": old.data, "contents": generation.contents})
                _check_source(old, source)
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
        position, origin = map(_restore, (saved.position, saved.origin), (streams, streams), _count_tokens(saved))
        check_order(origin, position)
        origin = position if _store(origin) == _without_bookmarks(position) else origin
        held, plans = self._hold(
            earlier, {n: saved.sources[m] for n, m in enumerate(matches) if m is not None}, position
        )
        if saved.dealing.split()[0] != self._dealing or matches != list(range(len(saved.sources))):
            logger.warning("Sources, weights or step sizes differ from the state's, as of step %d.", position.step)
            origin = position
        elif held.keys() != earlier.keys() or self._changes_length_now(position):
            origin = position
        check_position(position, self._config, plans)
        if origin is not position:
            check_position(origin, self._config, plans)
            check_distance(origin, position, self._config, plans)
        return Resumed(position, origin, held, plans)

    def _upgrade(self, saved: _State) -> _State:
        name = self._metadata.tokenizer_name
        if saved.version < VERSION and name and saved.settings.get("tokenizer") == name.partition(".")[0]:
            saved.settings["tokenizer"] = name
        return saved

    def _find_earlier(self, old: _Source, number: int) -> Generation | None:
        is_newest = old.data == self._sources[number].data
        return None if is_newest else self._metadata.sources[number].find_earlier(old.data, old.samples)

    def _hold(self, earlier: dict[int, Generation], saved: Held, position: Position) -> tuple[Held, list[Plan]]:
        """A pass that is under way keeps its files. One that has not begun takes the new ones at once."""
        held, plans = {}, list(self._plans)
        for stream, cursor in enumerate(position.cursors):
            grown = {number: found for number, found in earlier.items() if self._stream_of(number) == stream}
            splits, begun = plans[stream].order.splits, cursor.epoch + cursor.has_begun
            until = max([-(-begun // splits) * splits, *(saved[number].until_epoch or 0 for number in grown)])
            if grown and cursor.epoch < until:
                plans[stream] = grow(self._metadata.plan(self._order, stream, grown), plans[stream], until)
                for number, generation in grown.items():
                    then = {"data": generation.fingerprint, "contents": generation.contents, "until_epoch": until}
                    held[number] = self._sources[number].model_copy(update=then | {"samples": saved[number].samples})
        return held, plans

    def _sources_at(self, position: Position, held: Held) -> list[_Source]:
        epochs = {number: position.cursors[self._stream_of(number)].epoch for number in held}
        return [
            held[number] if number in held and epochs[number] < (held[number].until_epoch or 0) else source
            for number, source in enumerate(self._sources)
        ]

    def _stream_of(self, source: int) -> int:
        return source if self._is_mixture else 0

    def _settings_at(self, position: Position | _Position) -> dict[str, Any]:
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

    def _match_list(self, saved: _State) -> list[int | None]:
        if len(saved.sources) != len(self._sources):
            raise StateError(
                f"The state was saved with the sources {[source.name for source in saved.sources]!s:.999}, not "
                f"{[source.name for source in self._sources]}. Only a mixture, with weights, can gain or lose a source."
            )
        return list(range(len(self._sources)))

    def _match_mixture(self, saved: _State, allow_changes: bool) -> list[int | None]:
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


def _parse(state: Any) -> _State:
    if not isinstance(state, dict):
        raise StateError(
            f"This is not a state from `loader.state_dict()`, which is a dict: it is a {type(state).__name__}."
        )
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise StateError(
            f"The state has version {brief(version)}, and this raypipe reads up to {VERSION}. Upgrade raypipe."
        )
    try:
        saved = _State.model_validate(state)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))[:99]
        raise StateError(f"This is not a state from `loader.state_dict()`. At {where!r}: {fault['msg']}.") from None
    streams = len(saved.sources) if saved.settings.get("mixture") else 1
    if {len(saved.position.streams), len(saved.origin.streams)} != {streams}:
        raise StateError("The state is damaged: it does not have one cursor for each stream.")
    return saved


def _check_source(saved: _Source, source: _Source) -> None:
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
            "Restore it, with its split and exclude, or start a new run."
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
    if saved.rules_digest not in (None, source.rules_digest):
        raise StateError(
            f"Source {source.name!r} had a setting when the state was saved that it lacks now, and that the state lost "
            "in being loaded. That would give another stream. Set it back, or start a new run."
        )


def _is_same_data(saved: _Source, source: _Source) -> bool:
    return saved.data == source.data and saved.contents in (None, source.contents)


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Names with both their values. A setting that only one side has counts as None on the other."""
    return [(name, before.get(name), now.get(name)) for name in now | before if before.get(name) != now.get(name)]


def _differs(name: str, before: object, now: object) -> StateError:
    return StateError(
        f"{name:.200} was {brief(before)} when the state was saved, and is {brief(now)} now. "
        "That would give another stream. Set it back, or start a new run."
    )


def _count_tokens(saved: _State) -> list[int | None]:
    """Before its position and its origin. Version 1 tells them only by the accounts of a mixture that never changed."""
    if len(words := saved.dealing.split()[1:]) == 2 and saved.version > 1:
        return [None if word == "-" else int(word) for word in words]
    has_accounts = saved.settings.get("mixture") and not (saved.origin.step or saved.origin.epoch)
    return [
        sum(stream[3] for stream in at.streams) if has_accounts else None if at.step else 0
        for at in (saved.position, saved.origin)
    ]


def _store(position: Position) -> _Position:
    step, epoch, epoch_step, progress, cursors, accounts, _ = position
    streams: list[Any] = [
        (*cursor[:3], *account, *(cursor[3:] if cursor.repacking else filter(None, [cursor.bookmark])))
        for cursor, account in zip(cursors, accounts)
    ]
    return _Position(step=step, epoch=epoch, epoch_step=epoch_step, progress=progress, streams=streams)


def _without_bookmarks(position: Position) -> _Position:
    return _store(position._replace(cursors=tuple(cursor._replace(bookmark="") for cursor in position.cursors)))


def _restore(stored: _Position, streams: Sequence[int | None], tokens: int | None) -> Position:
    saved: list[Any] = [() if n is None else stored.streams[n] for n in streams]
    cursors = tuple(Cursor(*stream[:3], *stream[5:6], *starmap(Repacking, stream[6:])) for stream in saved)
    accounts = tuple(Account(*stream[3:5]) for stream in saved)
    return Position(stored.step, stored.epoch, stored.epoch_step, stored.progress, cursors, accounts, tokens)
