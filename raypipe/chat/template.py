"""Runs a chat template as transformers does, and keeps its control tokens apart from any that the data spells."""

import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from raypipe.chat.messages import Message
from raypipe.chat.unusable import unusable
from raypipe.errors import ConfigError, SampleError

Span = tuple[int, int]

# Unicode noncharacters, which are set aside for a program's private use.
OPEN, CLOSE, _GUARD, PLACEHOLDER, _BEGIN, _END = map(chr, range(0xFDD0, 0xFDD6))
RESERVED = "".join(map(chr, range(ord(OPEN), ord(_END) + 1)))
_NO_TEXT = re.compile(rf"[{RESERVED}\ud800-\udfff]")
_MARKS = re.compile(f"[{_BEGIN}{_END}]")
_ESCAPED_GUARD, _ESCAPED_PLACEHOLDER = (json.dumps(character)[1:-1] for character in (_GUARD, PLACEHOLDER))
_GENERATION_TAGS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_DATE = date(2025, 1, 1)
"""For templates that print the date. Today's would change the stream overnight."""


def control(token: int) -> str:
    """How rendered text spells a control token."""
    return f"{OPEN}{token}{CLOSE}"


def turn(role: str, content: Any = PLACEHOLDER) -> Message:
    return {"role": role, "content": content}


class ChatTemplate:
    def __init__(self, source: str, specials: Mapping[str, int], variables: Mapping[str, Any]) -> None:
        self.source = source
        self.is_marked = bool(_GENERATION_TAGS.search(source))
        self._variables = {"tools": None, "documents": None, **variables}
        self._controls = {text: control(token) for text, token in specials.items()}
        # Longest first, so that a token wins over its own prefix.
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len)[::-1])) or "(?!)")
        self.replaced = (*specials, _ESCAPED_GUARD, _ESCAPED_PLACEHOLDER)
        """The texts that are replaced in what the template prints."""
        self._compiled: dict[type, Any] = {}
        self._needs_parts = False
        if not self._shows_content():
            # Templates of vision models read nothing but lists of typed parts.
            self._needs_parts = True
            self._needs_parts = self._shows_content()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}

    def guard(self, value: Any, parsed: frozenset[str]) -> Any:
        """Break up the control tokens that data spells, except those that are to be `parsed`."""
        if isinstance(value, str):
            if not value.isascii() and (found := _NO_TEXT.search(value)):
                kind = "a lone surrogate" if found[0] < OPEN else "a noncharacter"
                raise unusable(f"holds U+{ord(found[0]):04X}, which is not a character but {kind}. Remove it.")
            return self._special.sub(lambda found: found[0] if found[0] in parsed else _broken_up(found[0]), value)
        if isinstance(value, dict):
            return {self.guard(key, parsed): self.guard(item, parsed) for key, item in value.items()}
        return [self.guard(item, parsed) for item in value] if isinstance(value, list) else value

    def render(self, messages: list[Message], variables: Mapping[str, Any], prompt: bool = False) -> str:
        """The text, with control tokens spelt by `control`. `prompt` adds the header of a reply that is to follow."""
        text = self._run(messages, variables, prompt)
        return _MARKS.sub("", text) if self.is_marked else text

    def render_marked(self, messages: list[Message], variables: Mapping[str, Any]) -> tuple[str, list[Span]]:
        """The text, and the parts of it that lie in `{% generation %}` blocks."""
        parts, spans, size = _MARKS.split(self._run(messages, variables, False)), [], 0
        for number, part in enumerate(parts):
            if number % 2:
                spans.append((size, size + len(part)))
            size += len(part)
        return "".join(parts), spans

    def attempt(self, messages: list[Message], variables: Mapping[str, Any], prompt: bool = False) -> str | None:
        """Works as `render` does, but gives None for messages that the template refuses."""
        try:
            return self.render(messages, variables, prompt)
        except SampleError:
            return None

    def as_rendered(self, text: str) -> str:
        """How guarded text reads once the template has printed it."""
        text = self._special.sub(lambda found: self._controls[found[0]], text)
        return text.replace(_GUARD, "").replace(_ESCAPED_GUARD, "")

    def _shows_content(self) -> bool:
        return (self.attempt([turn("user"), turn("assistant")], {}) or "").count(PLACEHOLDER) >= 2

    def _run(self, messages: list[Message], variables: Mapping[str, Any], prompt: bool) -> str:
        text = self.as_rendered(self._call(messages, variables, prompt))
        if _ESCAPED_PLACEHOLDER in text and any(message["content"] == PLACEHOLDER for message in messages):
            return text.replace(_ESCAPED_PLACEHOLDER, PLACEHOLDER)
        return text

    def _call(self, messages: list[Message], variables: Mapping[str, Any], prompt: bool) -> str:
        from raypipe.chat.sandbox import Sandbox  # Only chats need Jinja, which is slow to import.

        return self._call_with(self.compiled(Sandbox), messages, variables, prompt)

    def _call_with(self, template: Any, messages: list[Message], variables: Mapping[str, Any], prompt: bool) -> Any:
        if self._needs_parts:
            messages = [
                message | {"content": [{"type": "text", "text": message["content"]}]}
                if isinstance(message["content"], str)
                else message
                for message in messages
            ]
        try:
            return template.render(variables, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # A template can fail in any way that Python can.
            raise unusable(f"is refused by the chat template: {error!s:.300}") from None

    def compiled(self, sandbox: type) -> Any:
        if sandbox not in self._compiled:
            self._compiled[sandbox] = self._compile(sandbox())
        return self._compiled[sandbox]

    def _compile(self, sandbox: Any) -> Any:
        from jinja2 import TemplateError

        sandbox.filters["generation"] = lambda text: sandbox.concat([_BEGIN, text, _END])
        names = {"strftime_now": _DATE.strftime, **self._variables}
        source = _GENERATION_TAGS.sub(
            lambda tag: f"{tag[1]}{'endfilter' if tag[2] else 'filter generation'}{tag[3]}", self.source
        )
        try:
            template = sandbox.from_string(source, names)
        except TemplateError as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error}") from None
        # Jinja copies these for each rendering, and its own ChainMap is slow to copy.
        template.globals = dict(template.globals)
        return template


def _broken_up(token: str) -> str:
    return f"{token[0]}{_GUARD}{token[1:]}"
