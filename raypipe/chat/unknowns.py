"""Values that a template can print but not look at, so that its rendering holds for nearly all values.

An `Unknown` passes for a string but is not one, so every way to read it leads through one of its methods. It can be
joined to other text and stripped. To a few questions, such as whether it contains a tag, it gives the usual answer and
notes that as an assumption. Any other use raises `UntraceableError`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from raypipe.chat.holes import END, HOLE, LEADING, NAME, START, TRAILING, WHITE_SPACE, split_at_holes

_LONGEST_SOUGHT = 1000
"""The longest text that may be sought among holes. The search takes a time that is quadratic in its length."""


class UntraceableError(BaseException):
    """Raised when the result depends on a hole's value. It is no `Exception`, as Jinja would swallow that in places."""


def give_up(*_: object) -> NoReturn:
    raise UntraceableError


@dataclass
class Assumptions:
    """What has been assumed about every value, besides that it is more than white space."""

    lacks: set[str] = field(default_factory=set)
    not_first: set[str] = field(default_factory=set)
    not_last: set[str] = field(default_factory=set)
    """`lacks` has the texts that no value contains. The other two have the characters that none starts or ends with.

    That must hold both with and without the white space around the value.
    """


class _Opaque:
    __str__ = __repr__ = __format__ = __hash__ = __len__ = __int__ = __float__ = give_up

    def __iter__(self) -> Iterator[str]:
        return map(give_up, [None])  # Asking whether it is iterable reads nothing.


class UnknownData(_Opaque):
    """A number, or a list or an object that is not empty. It can be printed as JSON, and asked for its type."""

    def __init__(self, kind: type, json: "Unknown") -> None:
        self._kind, self._json = kind, json

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    __getattr__ = __getitem__ = __contains__ = give_up

    def __iter__(self) -> Iterator[str]:
        return super().__iter__() if self._kind in (list, dict) else iter(self._kind())

    def __bool__(self) -> bool:
        return self._kind in (list, dict) or give_up()

    def __eq__(self, other: object) -> bool:
        return False if other is None or isinstance(other, str) else give_up()


class Unknown(_Opaque):
    """A text that has holes."""

    def __init__(self, text: str, assumed: Assumptions) -> None:
        self._text, self._assumed = text, assumed

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` take this object for a string, as Jinja's tests and filters need."""
        return str

    def __getattr__(self, name: str) -> NoReturn:
        raise UntraceableError if hasattr("", name) else AttributeError(name)

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError if type(key) is str else UntraceableError

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: object) -> Any:
        return concatenate([self, other]) if type(other) in (str, Unknown) else give_up()

    def __radd__(self, other: object) -> Any:
        return concatenate([other, self]) if type(other) is str else give_up()

    def __eq__(self, other: object) -> bool:
        if type(other) is Unknown:
            are_names = all(HOLE.fullmatch(text) and text.endswith(NAME + END) for text in (self._text, other._text))
            return self._text == other._text or (not are_names and give_up())
        if isinstance(other, str) and other:
            self._seek(other)
        return False

    def _seek(self, text: Any) -> str:
        """Notes the assumption that no value contains `text`, and gives the text with holes in which to seek it."""
        pieces = split_at_holes(self._text)
        is_styled = any(style for _, style in HOLE.findall(self._text))
        if is_styled or type(text) is not str or not 0 < len(text) <= _LONGEST_SOUGHT:
            give_up()
        if sum(piece.count(text) for piece in pieces) != self._text.count(text):
            give_up()
        self._assumed.lacks.update([text, *starts_completed(pieces, text)])
        return self._text

    def __contains__(self, text: Any) -> bool:
        return text in self._seek(text)

    def startswith(self, text: Any) -> bool:
        return self._seek(text).startswith(text)

    def endswith(self, text: Any) -> bool:
        return self._seek(text).endswith(text)

    def split(self, separator: Any = None, most: int = -1) -> list[Any]:
        return [unknown(text, self._assumed) for text in self._seek(separator).split(separator, most)]

    def rsplit(self, separator: Any = None, most: int = -1) -> list[Any]:
        return [unknown(text, self._assumed) for text in self._seek(separator).rsplit(separator, most)]

    def replace(self, old: Any, new: str, most: int = -1) -> "Unknown":
        return Unknown(self._seek(old).replace(old, new, most), self._assumed) if type(new) is str else give_up()

    def strip(self, characters: str | None = None) -> "Unknown":
        return self.lstrip(characters).rstrip(characters)

    def lstrip(self, characters: str | None = None) -> "Unknown":
        return self._stripped(str.lstrip, characters, 0, self._assumed.not_first)

    def rstrip(self, characters: str | None = None) -> "Unknown":
        return self._stripped(str.rstrip, characters, -1, self._assumed.not_last)

    def _stripped(self, strip: Callable[..., str], characters: Any, end: int, assumed: set[str]) -> "Unknown":
        if characters is not None and not (type(characters) is str and not characters.strip(WHITE_SPACE)):
            give_up()
        if (text := strip(self._text, characters))[end] in (LEADING, TRAILING):
            assumed.update(characters or "")
        return Unknown(text, self._assumed)


def unknown(text: str, assumed: Assumptions) -> Any:
    return Unknown(text, assumed) if START in text else text


def starts_completed(pieces: list[str], text: str) -> list[str]:
    """Gives the prefixes of `text` with which a hole must not end, as the piece after the hole would complete them.

    It gives up if a piece starts the text or lies within it, since the hole after that piece could complete it.
    """
    sizes = range(1, len(text))
    if any(piece.endswith(text[:size]) for piece in pieces[:-1] for size in sizes):
        give_up()
    if len(text) > 1 and any(piece in text[1:-1] for piece in pieces[1:-1]):
        give_up()
    return [text[:size] for size in sizes if any(piece.startswith(text[size:]) for piece in pieces[1:])]


def spelling(value: Any) -> str:
    """Gives a value as a template prints it, with its holes.

    Among unknown data only numbers can be printed, because Python spells the other kinds differently from JSON.
    """
    if type(value) is UnknownData and value._kind in (int, float):
        value = value._json
    return value._text if type(value) is Unknown else str(value)


def concatenate(values: Iterable[Any]) -> Any:
    text = "".join(map(spelling, values := list(values)))
    for value in values:
        if type(value) in (Unknown, UnknownData):
            return Unknown(text, (value if type(value) is Unknown else value._json)._assumed)
    return text
