"""The stored form of a loader's state, in every version."""

from collections.abc import Sequence
from itertools import starmap
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_serializer,
    model_validator,
)

from raypipe.config.section import brief
from raypipe.deal.dealer import Account, Position
from raypipe.errors import StateError
from raypipe.plan.shuffle import Shuffle
from raypipe.plan.tasks import Cursor, Repacking
from raypipe.sources.catalog import UNSAMPLED
from raypipe.util.digest import digest

VERSION = 3
"""What a version adds is optional, so that one model reads them all.

It also adds no key to the states of earlier settings, but extends a value. `torch.distributed.checkpoint` loads exactly
the keys that a new loader's state has: it fails on one that was not saved, and drops any other in silence.
"""
_DATA_WORDS = "data", "contents", "rules_digest", "until_epoch"
_NAMED_WORDS = (
    *("inherited", "shuffle", "commits", "blocked", "held_out", "guarded"),
    *("tokens", "open", "changes", "counted_as", "columns", "weights"),
)
"""The fields that are lists of words without spaces or commas. A new one needs only its field and its name here."""


def _refuse_lookalikes(value: object) -> object:
    if isinstance(value, bool | str | bytes):
        raise ValueError("it should be a number")
    return value


def _check_shuffle(shuffle: Shuffle) -> Shuffle:
    if not all(0 <= number < 2**63 for number in shuffle):
        raise ValueError("it is out of range")
    return shuffle


Count = Annotated[int, Field(ge=0, le=2**64), BeforeValidator(_refuse_lookalikes)]
"""More than `check_position` allows, so that a run can count on from any state that it was given."""
_Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_refuse_lookalikes)]
_Word = Annotated[int, Field(ge=0, le=2**62)]
"""A count that is stored as text."""
_Bookmark = Annotated[str, Field(max_length=2**20)]
_Used = Annotated[tuple[Count, ...], Field(min_length=2)]
_Repacking = tuple[Count, Annotated[tuple[_Used, ...], Field(max_length=10_000)], Count]


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StoredSource(_Stored):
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
    # These are since version 3. They follow the other words of `data`, with their names, as in `chat=1f3a`.
    meaning: dict[str, list[str]] = {}
    """For each setting that says what the records mean, a digest of each of its items. A resume may add to them."""
    inherited: list[str] = []
    """The settings for which the source keeps its behaviour from a state of version 1 or 2."""
    shuffle: Annotated[Shuffle, AfterValidator(_check_shuffle)] = Shuffle()
    """That of its stream, as it was worked out when the source joined the run."""
    commits: list[str] = []
    """For each repository on the hub, what `store_commits` gives."""
    blocked: list[str] = []
    """A digest of the files and records that are blocked."""
    held_out: list[str] = []
    """A digest of the runs that are held out."""
    guarded: list[str] = []
    """A digest of what all sources hold out, if this one may lose samples to that."""
    tokens: Annotated[list[_Word], Field(max_length=2)] = []
    """Where it shares its stream: its tokens before the position, and before the origin."""
    open: Annotated[list[_Word], Field(max_length=1)] = []
    """The tokens of its stream's open window."""
    changes: list[str] = []
    """A digest of the changes for which the run has started a window again or moved a source."""
    counted_as: list[str] = []
    """`plain` or `transformed`, as it was when its order was settled, if it has since gained or lost a transform."""
    columns: list[str] = []
    """The columns that it named then, as `store_columns` gives them."""
    weights: list[str] = []
    """After `set_weights`: a digest of the config's weight, and then `step:weight` for each call that still matters."""

    def has_bytes_of(self, other: "StoredSource") -> bool:
        """Tells whether the samples of their files' bytes agree, as far as both have such."""
        return self.contents == other.contents or not {self.contents, other.contents}.isdisjoint((None, UNSAMPLED))

    def has_data_of(self, other: "StoredSource") -> bool:
        return self.data == other.data and self.has_bytes_of(other)

    @model_validator(mode="before")
    @classmethod
    def _split_data(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(fields.get("data"), str)):
            return fields
        words = fields["data"].split()
        named = {name: items.split(",") for name, _, items in (word.partition("=") for word in words if "=" in word)}
        more: dict[str, Any] = {name: named.pop(name) for name in _NAMED_WORDS if name in named}
        more |= {"meaning": named} if named else {}
        return fields | dict(zip(_DATA_WORDS, (word for word in words if "=" not in word))) | more

    @model_serializer
    def _join_data(self) -> dict[str, Any]:
        words = [str(word) for name in _DATA_WORDS if (word := getattr(self, name)) is not None]
        words += [f"{name}={','.join(items)}" for name, items in self.meaning.items()]
        named = {name: getattr(self, name) for name in _NAMED_WORDS}
        words += [f"{name}={','.join(map(str, items))}" for name, items in named.items() if any(items)]
        return {"name": self.name, "data": " ".join(words), "samples": self.samples, "rules": dict(self.rules)}


class StoredPosition(_Stored):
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


class State(_Stored):
    version: Annotated[Count, Field(ge=1, le=VERSION)]
    settings: dict[str, Any]
    sources: Annotated[list[StoredSource], Field(min_length=1)]
    dealing: Annotated[str, Field(pattern=r"^\w+( (\d{1,19}|-)){0,2}$")]
    """Stands for the settings that may change on resume and that move the steps.

    Since version 2, two further words are the tokens before the position and before the origin, or "-" if unknown.
    """
    position: StoredPosition
    origin: StoredPosition
    """Where the stream was last changed or jumped. Steps from there on can be worked out again."""


def digest_rules(rules: dict[str, Any]) -> str:
    return digest(rules)[:4]


def digest_items(setting: Any) -> list[str]:
    """Gives a digest for each name of a list, for each entry of a mapping, or for any other value as a whole."""
    items = setting.items() if isinstance(setting, dict) else setting if isinstance(setting, list) else [setting]
    return sorted({digest(item)[:4] for item in items})


def parse_state(state: Any) -> State:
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
        saved = State.model_validate(state)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))[:99]
        raise StateError(f"This is not a state from `loader.state_dict()`. At {where!r}: {fault['msg']}.") from None
    streams = len(saved.sources) if saved.settings.get("mixture") else 1
    if {len(saved.position.streams), len(saved.origin.streams)} != {streams}:
        raise StateError("The state is damaged: it does not have one cursor for each stream.")
    return saved


def count_tokens(saved: State) -> list[int | None]:
    """Before its position and its origin. Version 1 tells them only by the accounts of a mixture that never changed."""
    if len(words := saved.dealing.split()[1:]) == 2 and saved.version > 1:
        return [None if word == "-" else int(word) for word in words]
    has_accounts = saved.settings.get("mixture") and not (saved.origin.step or saved.origin.epoch)
    return [
        sum(stream[3] for stream in at.streams) if has_accounts else None if at.step else 0
        for at in (saved.position, saved.origin)
    ]


def store_position(position: Position) -> StoredPosition:
    step, epoch, epoch_step, progress, cursors, accounts, *_ = position
    streams: list[Any] = [
        (*cursor[:3], *account, *(cursor[3:] if cursor.repacking else filter(None, [cursor.bookmark])))
        for cursor, account in zip(cursors, accounts)
    ]
    return StoredPosition(step=step, epoch=epoch, epoch_step=epoch_step, progress=progress, streams=streams)


def without_bookmarks(position: Position) -> StoredPosition:
    return store_position(position._replace(cursors=tuple(cursor._replace(bookmark="") for cursor in position.cursors)))


def restore_position(stored: StoredPosition, streams: Sequence[int | None], tokens: int | None) -> Position:
    saved: list[Any] = [() if n is None else stored.streams[n] for n in streams]
    cursors = tuple(Cursor(*stream[:3], *stream[5:6], *starmap(Repacking, stream[6:])) for stream in saved)
    accounts = tuple(Account(*stream[3:5]) for stream in saved)
    return Position(stored.step, stored.epoch, stored.epoch_step, stored.progress, cursors, accounts, tokens)
