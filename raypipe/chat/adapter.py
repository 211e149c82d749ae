"""Gives a chat template each message in the shape that it can print.

Templates disagree: on arguments as an object or as JSON text, on typed parts, on the content beside a tool call.
What one wants is learnt by rendering a small sample. A shape that it prints well is left as it was stored.
"""

import json
from functools import cached_property
from typing import Any

from raypipe.chat.messages import Message
from raypipe.chat.parts import is_parts, text_of
from raypipe.chat.reasoning import ReasoningForm
from raypipe.chat.stored import decoded
from raypipe.chat.template import ChatTemplate, turn
from raypipe.chat.tools import as_function

_FIRST, _SECOND = "first_sample", "second_sample"
_ARGUMENTS = {"key": "value"}
_ID = "sample123"
"""Mistral's templates want nine letters or digits."""
_QUESTION, _REPLY = turn("user", "Question."), turn("assistant", "Reply.")


class TemplateAdapter:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._takes_parts: dict[str, bool] = {}

        as_object, as_text = _ARGUMENTS, json.dumps(_ARGUMENTS)
        shapes = [(content, arguments) for content in ("", None) for arguments in (as_object, as_text)]
        shown = (shape for shape in shapes if _FIRST in self._sample([_QUESTION, _calling(*shape)]))
        self._no_content, self._arguments = next(shown, shapes[0])
        with_object, with_text = (
            self._sample([_QUESTION, _calling(self._no_content, arguments)]) for arguments in (as_object, as_text)
        )
        self.needs_text = self._arguments == as_text
        """Whether the template fails on arguments that are an object, which `adapt` then turns into JSON text."""
        self.takes_text = self.needs_text or with_object == with_text or repr(as_object) in with_object

        calling = _calling(self._no_content, self._arguments)
        self.reasoning = ReasoningForm(template, calling)
        bare = calling | {"tool_calls": [{"id": _ID, **calling["tool_calls"][0]["function"]}]}
        self._takes_bare_calls = _FIRST in self._sample([_QUESTION, bare])
        tool = {"name": _FIRST, "description": "Tool.", "parameters": {"type": "object", "properties": {}}}
        self._takes_bare_tools, self._takes_tools = (
            _FIRST in self._sample([_QUESTION, _REPLY], tools=[shape]) for shape in (tool, as_function(tool))
        )

    def sample_with_call(self) -> list[Message]:
        """A question, a tool call, its result and a reply."""
        result = turn("tool", "Result.") | {"tool_call_id": _ID}
        return [_QUESTION, _calling(self._no_content, self._arguments), result, _REPLY]

    def adapt_tools(self, tools: Any) -> Any:
        needs_wrapper = self._takes_tools and not self._takes_bare_tools and isinstance(tools, list)
        return list(map(as_function, tools)) if needs_wrapper else tools

    def adapt(self, messages: list[Message]) -> list[Message]:
        adapted = []
        for message in messages:
            role, content = message["role"], message["content"]
            if not isinstance(content, str) and is_parts(content) and content and not self._prints_parts(role):
                message = message | {"content": text_of(content)}
            elif role == "tool" and not isinstance(content, str) and not is_parts(content) and not self._prints_data:
                message = message | {"content": json.dumps(content, ensure_ascii=False)}
            if role == "assistant":
                message = self.reasoning.adapt(message)
            if calls := message.get("tool_calls"):
                calls = list(map(self._adapt_call, calls))
                message = message | {"content": message["content"] or self._no_content, "tool_calls": calls}
            adapted.append(message)
        return adapted

    @cached_property
    def _prints_data(self) -> bool:
        """Whether a tool's result may be an object. Other templates fail on one, or print it as Python does."""
        text = self._sample(self._around(turn("tool", {_FIRST: _SECOND}), is_first=False))
        return _SECOND in text and f"'{_SECOND}'" not in text

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if function := call.get("function"):
            return call | {"function": self._adapt_arguments(function)}
        call = self._adapt_arguments(call)
        if self._takes_bare_calls:
            return call
        outer = {key: call[key] for key in ("id",) if key in call}
        return outer | as_function({key: value for key, value in call.items() if key not in ("id", "type", "function")})

    def _adapt_arguments(self, function: dict[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        if arguments is None:
            arguments = function.get("parameters") or {}
        if isinstance(arguments, str):
            if isinstance(inner := decoded(arguments), str):  # JSON text that was itself stored as JSON.
                arguments = inner
            if not self.takes_text:
                arguments = decoded(arguments.strip() or "{}")
        elif self.needs_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return function | {"arguments": arguments}

    def _prints_parts(self, role: str) -> bool:
        if role not in self._takes_parts:
            parts = [{"type": "text", "text": text} for text in (_FIRST, _SECOND)]
            text = self._sample(self._around(turn(role, parts), is_first=role == "system"))
            is_dumped = any(f"{quote}{_SECOND}{quote}" in text for quote in "'\"")
            self._takes_parts[role] = _FIRST in text and _SECOND in text and not is_dumped
        return self._takes_parts[role]

    def _around(self, message: Message, is_first: bool) -> list[Message]:
        """A short conversation that has the message in a usual place."""
        match message["role"]:
            case "user":
                return [message, _REPLY]
            case "assistant":
                return [_QUESTION, message]
            case "system" | "developer":
                return [*([] if is_first else [_QUESTION, _REPLY]), message, _QUESTION, _REPLY]
        question, call, result, reply = self.sample_with_call()
        return [question, call, result | message, reply]

    def _sample(self, messages: list[Message], **variables: Any) -> str:
        """Renders a sample, or gives an empty text if the template refuses it."""
        return self._template.attempt(messages, variables) or ""


def _calling(content: str | None, arguments: object) -> Message:
    calls = [{"id": _ID, **as_function({"name": _FIRST, "arguments": arguments})}]
    return turn("assistant", content) | {"tool_calls": calls}
