"""Runs a chat template on contents that it cannot look at, so that the result holds for nearly all contents.

An `Unknown` passes for a string, but is none: every way to read it leads through one of its methods. It can be joined
to other text and stripped. To a few questions it gives the usual answer, and notes that as an assumption. Anything else
ends the run.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from jinja2 import nodes
from jinja2.compiler import Frame
from jinja2.nativetypes import NativeCodeGenerator

from raypipe.chat.sandbox import Sandbox


class UntraceableError(BaseException):
    """The template reads a content. Jinja would swallow an `Exception` in some places."""


@dataclass
class Assumptions:
    """What a rendering has assumed about every content, besides that it is more than white space."""

    lacks: set[str] = field(default_factory=set)
    not_first: set[str] = field(default_factory=set)
    not_last: set[str] = field(default_factory=set)
    """The characters, or "" for any white space."""


class Hole(NamedTuple):
    number: int
    is_stripped: bool = False


def _give_up(*_: object) -> NoReturn:
    raise UntraceableError


class Unknown:
    """Text with holes. Its literal parts are never empty or neighbours."""

    def __init__(self, parts: list[str | Hole], assumed: Assumptions) -> None:
        self._parts, self._assumed = parts, assumed

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This makes `isinstance` take it for a string, as Jinja's tests and filters need."""
        return str

    __str__ = __repr__ = __format__ = __hash__ = __len__ = __int__ = __float__ = _give_up

    def __getattr__(self, name: str) -> NoReturn:
        raise UntraceableError if hasattr("", name) else AttributeError(name)

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError if type(key) is str else UntraceableError

    def __iter__(self) -> Iterator[str]:
        return map(_give_up, [None])  # Asking whether it is iterable reads nothing.

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: object) -> Any:
        return concatenate([self, other]) if type(other) in (str, Unknown) else _give_up()

    def __radd__(self, other: object) -> Any:
        return concatenate([other, self]) if type(other) is str else _give_up()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and bool(other) and other in self

    def __contains__(self, text: object) -> bool:
        if type(text) is not str or not text or len(self._parts) > 1:
            _give_up()
        self._assumed.lacks.add(text)
        return False

    def startswith(self, text: object) -> bool:
        return text in self

    endswith = startswith

    def split(self, separator: object = None, most: int = -1) -> list["Unknown"]:
        return _give_up() if separator in self else [self]

    rsplit = split

    def replace(self, old: object, new: str, most: int = -1) -> "Unknown":
        return _give_up() if old in self or type(new) is not str else self

    def strip(self, characters: str | None = None) -> "Unknown":
        if characters is None and len(self._parts) == 1 and isinstance(hole := self._parts[0], Hole):
            return Unknown([hole._replace(is_stripped=True)], self._assumed)
        return self.lstrip(characters).rstrip(characters)

    def lstrip(self, characters: str | None = None) -> "Unknown":
        return Unknown(_strip_first(self._parts, str.lstrip, characters, self._assumed.not_first), self._assumed)

    def rstrip(self, characters: str | None = None) -> "Unknown":
        parts = _strip_first(self._parts[::-1], str.rstrip, characters, self._assumed.not_last)
        return Unknown(parts[::-1], self._assumed)


def _strip_first(parts: list[str | Hole], strip: Any, characters: str | None, assumed: set[str]) -> list[str | Hole]:
    if characters is not None and not (type(characters) is str and characters.isspace()):
        _give_up()
    first, *rest = parts
    if isinstance(first, str):
        return [kept, *rest] if (kept := strip(first, characters)) else _strip_first(rest, strip, characters, assumed)
    if not first.is_stripped:
        assumed.update(characters or [""])
    return parts


def parts_of(value: object) -> list[str | Hole]:
    return value._parts if type(value) is Unknown else [str(value)]


def concatenate(values: Iterable[object]) -> Any:
    parts, assumed = list[str | Hole](), None
    for value in values:
        assumed = value._assumed if type(value) is Unknown else assumed
        for part in parts_of(value):
            if parts and isinstance(part, str) and isinstance(parts[-1], str):
                parts[-1] += part
            elif part != "":
                parts.append(part)
    return Unknown(parts, assumed) if assumed else "".join(map(str, parts))


class _Generator(NativeCodeGenerator):
    """Leaves it to `concatenate` to turn values into text."""

    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:
        self.write("environment.concat(")
        self.visit(nodes.List(node.nodes), frame)
        self.write(")")

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        for comparison in node.find_all(nodes.Compare):
            match comparison.expr, comparison.ops:
                case nodes.Filter(name="length") as length, [nodes.Operand(expr=nodes.Const(value=0))]:
                    length.name = "least_length"
        super().visit_Template(node, frame)

    def visit_EvalContextModifier(self, node: nodes.EvalContextModifier, frame: Frame) -> None:
        _give_up()  # It is {% autoescape %}.


class TracingSandbox(Sandbox):
    code_generator_class = _Generator
    concat = staticmethod(concatenate)

    def __init__(self) -> None:
        super().__init__()
        # The first serves where a length is only compared with 0.
        self.filters["least_length"] = lambda value: 1 if type(value) is Unknown else len(value)
        self.filters["join"] = _join


def _join(values: Iterable[object], separator: object = "") -> Any:
    return concatenate([part for value in values for part in (separator, value)][1:])
