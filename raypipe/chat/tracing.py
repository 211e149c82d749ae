"""Tracing, which runs a chat template and the search for replies on a chat with holes.

It notes what the holes' values must be like for the result to hold, or raises `UntraceableError`.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.compiler import Frame
from jinja2.nativetypes import NativeCodeGenerator
from jinja2.tests import test_sequence

from raypipe.chat.holes import END, HOLE, LEADING, START, TRAILING, split_at_holes
from raypipe.chat.messages import Message
from raypipe.chat.replies import Reply, ReplyFinder, Variables, shared_length
from raypipe.chat.sandbox import Sandbox, to_json
from raypipe.chat.template import CLOSE, OPEN, PLACEHOLDER, RESERVED, ChatTemplate, Span
from raypipe.chat.unknowns import (
    Assumptions,
    Unknown,
    UnknownData,
    concatenate,
    give_up,
    spelling,
    starts_completed,
    unknown,
)
from raypipe.errors import SampleError

_KINDS = {START + kind.__name__: kind for kind in (dict, list, int, float)}
_DUMPED_DATA = re.compile(rf'\{{"{START}\w+": "({HOLE.pattern})"\}}')
"""Matches a hole for data that the adapter has turned into JSON text."""
_QUOTED_DATA = re.compile(rf'"{PLACEHOLDER}({HOLE.pattern})"')
_AFTER_HOLE = re.compile(rf"{END}{TRAILING}?[^<>\s]*\Z")
_IN_TAG = re.compile(rf"<[^<>\s]*(?:{HOLE.pattern}[^<>\s]*)+\Z")
_TELLING_LENGTH = 6
"""How many first characters of each special token are sought in values. Many tokens share these characters."""
_TRACER = "raypipe tracer"
"""The variable that hands the tracer to filters. No template can spell its name."""
Printer = Callable[[str], str]


class Tracer(ChatTemplate):
    """A template that renders chats with holes. Each tracer serves one stencil, and gathers its assumptions."""

    def __init__(self, template: ChatTemplate) -> None:
        vars(self).update(vars(template))
        self._plain, self.assumed = template, Assumptions()
        self.assumed.lacks.update(RESERVED, (text[:_TELLING_LENGTH] for text in template.replaced))
        self.printers: list[Printer] = []
        """For each style of JSON, the function that prints a hole's value in that style."""
        self.met_tags = False
        """Whether a reply was found in a way that an unfinished tag at the end of a value would mislead."""

    def render(self, messages: list[Message], variables: Variables, prompt: bool = False) -> str:
        return _Compared.of(super().render(messages, variables, prompt), self.assumed)

    def render_marked(self, messages: list[Message], variables: Variables) -> tuple[str, list[Span]]:
        text, spans = super().render_marked(messages, variables)
        return _Compared.of(text, self.assumed), spans

    def _call(self, messages: list[Message], variables: Variables, prompt: bool) -> str:
        template = self._plain.compiled(TracingSandbox)
        try:
            text = spelling(self._call_with(template, self._hide(messages), self._traced(variables), prompt))
        except SampleError as error:
            try:
                super()._call(messages, variables, prompt)
            except SampleError as plain_error:
                if plain_error.reason == error.reason:
                    raise
            give_up()  # The template accepts the chat itself, and failed only because it was given an `Unknown`.
        self.assumed.lacks.update(_starts_of_tokens(tuple(split_at_holes(text)), self._plain.replaced))
        return text

    def _traced(self, variables: Variables) -> Variables:
        return {**self._hide(dict(variables)), _TRACER: self}

    def _hide(self, value: Any) -> Any:
        """Replaces each text that has holes with an `Unknown`, and each hole for data with an `UnknownData`."""
        if isinstance(value, str):
            return unknown(_DUMPED_DATA.sub(r"\1", value), self.assumed)
        if isinstance(value, dict):
            if len(value) == 1 and (key := next(iter(value))) in _KINDS:
                return UnknownData(_KINDS[key], Unknown(value[key], self.assumed))
            return {key: self._hide(item) for key, item in value.items()}
        return list(map(self._hide, value)) if isinstance(value, list) else value

    def to_json(self, value: Any, ensure_ascii: bool, style: dict[str, Any]) -> Any:
        text = to_json(marked := self._for_json(value), ensure_ascii=ensure_ascii, **style)
        if ensure_ascii and START in to_json(marked):
            give_up()

        def unquote(found: re.Match[str]) -> str:
            line = text[text.rfind("\n", 0, found.start()) + 1 :]
            margin = line[: len(line) - len(line.lstrip())]
            return self._styled(found[1], _restyling(margin, json.dumps(style))) if style else found[1]

        return unknown(_QUOTED_DATA.sub(unquote, text), self.assumed)

    def _for_json(self, value: Any) -> Any:
        if type(value) is UnknownData:
            return PLACEHOLDER + spelling(value._json)
        if type(value) is Unknown:
            return self._styled(spelling(value), _escape)
        if isinstance(value, dict):
            return {key: self._for_json(item) for key, item in value.items()}
        return list(map(self._for_json, value)) if isinstance(value, list | tuple) else value

    def _styled(self, text: str, printer: Printer) -> str:
        if any(style for _, style in HOLE.findall(text)):
            give_up()
        if printer not in self.printers:
            self.printers.append(printer)
        return text.replace(END, f":{self.printers.index(printer)}{END}")


def _escape(text: str) -> str:
    return json.encoder.encode_basestring(text)[1:-1]


@lru_cache(64)
def _restyling(margin: str, style: str) -> Printer:
    """Gives a function that prints JSON text in this style.

    The function caches its results, because records often share their tools and indenting is slow.
    """
    options = json.loads(style)
    return lru_cache(256)(lambda text: to_json(json.loads(text), **options).replace("\n", "\n" + margin))


@lru_cache(256)
def _starts_of_tokens(pieces: tuple[str, ...], tokens: tuple[str, ...]) -> set[str]:
    """Gives the texts that values must lack, or they could spell a special token with the pieces around them."""
    ends, starts = ({piece[end] for piece in its if piece} for its, end in ((pieces[:-1], -1), (pieces[1:], 0)))
    near = [token for token in tokens if "" in pieces[1:-1] or not (ends | starts).isdisjoint(token)]
    return {start[:_TELLING_LENGTH] for token in near for start in starts_completed(list(pieces), token)}


class _Compared(str):
    """A rendering with holes. Where it differs from another at a hole, the hole's value is assumed to differ too."""

    _assumed: Assumptions

    @staticmethod
    def of(text: str, assumed: Assumptions) -> "_Compared":
        (compared := _Compared(text))._assumed = assumed
        return compared

    def startswith(self, prefix: Any, start: Any = 0, end: Any = None) -> bool:
        return _opens(str(self)[start:end], str(prefix), LEADING + START + END + TRAILING, self._assumed.not_first)

    def endswith(self, suffix: Any, start: Any = 0, end: Any = None) -> bool:
        text, suffix = str(self)[start:end][::-1], str(suffix)[::-1]
        return _opens(text, suffix, TRAILING + END + START + LEADING, self._assumed.not_last)

    def split(self, sep: Any = None, maxsplit: Any = -1) -> list[str]:
        return [self.of(part, self._assumed) for part in super().split(sep, maxsplit)]


def _opens(text: str, prefix: str, hole_parts: str, assumed: set[str]) -> bool:
    """Tells whether a text starts with a prefix. If a hole meets a character there, that is added to `assumed`.

    `hole_parts` has the four characters around a hole, in the order in which the comparison meets them.
    """
    if text.startswith(prefix):
        return True
    (before, opening, closing, after), at = tuple(hole_parts), shared_length(prefix, text)
    differing = {text[at : at + 1], prefix[at]}
    others = differing - {before, opening}
    if text.rfind(opening, 0, at) > text.rfind(closing, 0, at) or after in differing or not others:
        give_up()
    if len(others) == 1:
        assumed.update(others - {"", OPEN, CLOSE, PLACEHOLDER})
    return False


class TracingFinder(ReplyFinder):
    """Finds replies in a rendering with holes, and gives up if their places may depend on the holes' values."""

    def __init__(self, finder: ReplyFinder, tracer: Tracer) -> None:
        vars(self).update(vars(finder))
        self._template = self._tracer = tracer

    def find(self, messages: list[Message], variables: Variables, text: str) -> list[Reply]:
        replies = super().find(messages, variables, text)
        for reply in replies:
            closing, *later = split_at_holes(text[reply.end :])
            if END in closing or TRAILING in closing or (later and not self.closing.is_settled_by(closing)):
                give_up()
        return replies

    def _find_verbatim(
        self, messages: list[Message], variables: Variables, text: str, numbers: list[int]
    ) -> list[Reply]:
        """Searches without noting assumptions, as a reply that is printed verbatim is found however it is stripped."""
        return super()._find_verbatim(messages, variables, str(text), numbers)

    def _outside_tags(self, text: str, place: int) -> int:
        self._tracer.met_tags |= bool(_AFTER_HOLE.search(text, 0, place))
        if _IN_TAG.search(text, 0, place):
            give_up()
        return super()._outside_tags(text, place)


class _Generator(NativeCodeGenerator):
    """A code generator for Jinja that lets `concatenate` turn values into text, so that they stay `Unknown`."""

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
        give_up()  # This node stands for {% autoescape %}.


class TracingSandbox(Sandbox):
    """The Jinja environment for tracing. Its filters pass unknown values on without reading them."""

    code_generator_class = _Generator
    concat = staticmethod(concatenate)

    def __init__(self) -> None:
        super().__init__()
        # `_Generator` puts `least_length` in place of `length` where that is only compared with 0.
        self.filters["least_length"] = lambda value: int(bool(value)) if _is_unknown(value) else len(value)
        self.filters["join"], self.filters["tojson"] = _join, _to_json
        self.filters["string"] = lambda value: value if isinstance(value, str) else concatenate([value])
        self.tests["sequence"] = lambda value: test_sequence(value.__class__() if _is_unknown(value) else value)


def _is_unknown(value: object) -> bool:
    return type(value) in (Unknown, UnknownData)


@pass_context
def _to_json(context: Mapping[str, Any], value: Any, ensure_ascii: bool = False, **style: Any) -> Any:
    return context[_TRACER].to_json(value, ensure_ascii, style)


def _join(values: Iterable[object], separator: object = "") -> Any:
    return concatenate([part for value in values for part in (separator, value)][1:])
