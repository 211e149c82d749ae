"""Gives a chat template each message in the shape that it can print, and warns about what it leaves out.

Templates disagree: on arguments as an object or as JSON text, on typed parts, on the content beside a tool call.
What one wants is learnt by rendering a small sample. A shape that it prints well is left as it was stored.
"""

import json
from typing import Any

from raypipe.tokenize.messages import SPELLINGS, Message, as_function, decoded, is_parts, is_usual_role, text_of
from raypipe.tokenize.notices import Notices
from raypipe.tokenize.template import ChatTemplate, turn

_FIRST, _SECOND = "first_sample", "second_sample"
_ARGUMENTS = {"key": "value"}
_ID = "sample123"
"""Mistral's templates want nine letters or digits."""
_QUESTION, _REPLY = turn("user", "Question."), turn("assistant", "Reply.")
_REMEDY = "Give a template that prints it, as tokenizer.chat_template or tokenizer.chat_template_file."


class TemplateAdapter:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._takes_parts: dict[str, bool] = {}
        self._drops: dict[tuple[str, bool], bool] = {}

        as_object, as_text = _ARGUMENTS, json.dumps(_ARGUMENTS)
        shapes = [(content, arguments) for content in ("", None) for arguments in (as_object, as_text)]
        shown = (shape for shape in shapes if _FIRST in self._sample([_QUESTION, _calling(*shape)]))
        self._no_content, self._arguments = next(shown, shapes[0])
        with_object, with_text = (
            self._sample([_QUESTION, _calling(self._no_content, arguments)]) for arguments in (as_object, as_text)
        )
        self._takes_text = self._arguments == as_text or with_object == with_text or repr(as_object) in with_object

        calling = _calling(self._no_content, self._arguments)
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

    def adapt_tools(self, tools: Any, notices: Notices) -> Any:
        if self._takes_bare_tools or not isinstance(tools, list):
            return tools
        if self._takes_tools:
            return list(map(as_function, tools))
        notices.add("dropped tools", f"has a list of tools, which the chat template leaves out. {_REMEDY}")
        return tools

    def adapt(self, messages: list[Message], notices: Notices) -> list[Message]:
        adapted = []
        for number, message in enumerate(messages):
            role, content = message["role"], message["content"]
            if role not in ("user", "assistant"):
                self._check_role(role, number, bool(content), notices)
            if not isinstance(content, str) and is_parts(content) and content and not self._prints_parts(role):
                message = message | {"content": text_of(content)}
            if calls := message.get("tool_calls"):
                self._check_calls(len(calls) > 1, bool(content), notices)
                calls = list(map(self._adapt_call, calls))
                message = message | {"content": message["content"] or self._no_content, "tool_calls": calls}
            adapted.append(message)
        return adapted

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
            if not self._takes_text:
                arguments = decoded(arguments.strip() or "{}")
        elif isinstance(self._arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return function | {"arguments": arguments}

    def _prints_parts(self, role: str) -> bool:
        if role not in self._takes_parts:
            parts = [{"type": "text", "text": text} for text in (_FIRST, _SECOND)]
            text = self._sample(self._around(turn(role, parts), is_first=role == "system"))
            is_dumped = any(f"{quote}{_SECOND}{quote}" in text for quote in "'\"")
            self._takes_parts[role] = _FIRST in text and _SECOND in text and not is_dumped
        return self._takes_parts[role]

    def _check_role(self, role: str, number: int, has_content: bool, notices: Notices) -> None:
        if not is_usual_role(role):
            if not any(f"{quote}{role}{quote}" in self._template.source for quote in "'\""):
                notices.add(
                    "unknown speaker",
                    f"has the unknown speaker {role!r:.40}, whose turns carry no loss. Rename it: the model's turns "
                    f"go by {', '.join(SPELLINGS['assistant'][:2])}, and the others by user, system or tool.",
                )
            return
        if (key := (role, number == 0)) not in self._drops:
            text = self._sample(self._around(turn(role, _SECOND), number == 0))
            self._drops[key] = bool(text) and _SECOND not in text
        if self._drops[key] and has_content:
            notices.add(
                f"dropped {role} turn",
                f"has a {role} turn (message {number}), which the chat template leaves out. {_REMEDY}",
            )

    def _check_calls(self, several: bool, has_content: bool, notices: Notices) -> None:
        if (key := ("several calls" if several else "one call", has_content)) not in self._drops:
            names = (_FIRST, _SECOND)[: 1 + several]
            content = "Reply." if has_content else self._no_content
            text = self._sample([_QUESTION, _calling(content, self._arguments, names)])
            self._drops[key] = bool(text) and names[-1] not in text and not self._takes_bare_calls_only
        if self._drops[key]:
            notices.add(
                "dropped tool call",
                f"has a tool call which the chat template leaves out, so its reply is trained without it. {_REMEDY}",
            )

    @property
    def _takes_bare_calls_only(self) -> bool:
        return self._takes_bare_calls and _FIRST not in self._sample(self.sample_with_call()[:2])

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
        """Empty if the template refuses."""
        return self._template.attempt(messages, variables) or ""


def _calling(content: str | None, arguments: object, names: tuple[str, ...] = (_FIRST,)) -> Message:
    calls = [{"id": _ID, **as_function({"name": name, "arguments": arguments})} for name in names]
    return turn("assistant", content) | {"tool_calls": calls}
