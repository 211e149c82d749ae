"""What a chat holds for the model, as a list of items, and two ways to look for them in a template's text.

A template drops things in two ways. It may pass over a whole item, which shows when the chat is rendered with a marker
in place of each item. And it may cut an item's text, which shows when that text is sought in the real rendering.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from raypipe.chat.messages import REASONING, Message
from raypipe.chat.parts import is_parts, text_of
from raypipe.chat.reasoning import inline, split_inline
from raypipe.chat.stored import decoded, strings_in
from raypipe.chat.template import OPEN
from raypipe.chat.tools import function_of, is_call

NO_MESSAGE = -1
_MARKER = re.compile(r"zq(\d+)qz", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_CONTENT_KEYS = frozenset({
    *("tool_plan", "refusal", "context", "documents", "attachments", "system", "tools", "functions"),
    *("value", "text", "parts", "input", "output", "answer", "response", "reasoning_content", "thinking", "reasoning"),
})  # fmt: skip
"""Other keys of a message that usually hold content. Any key beyond these is metadata."""
_NAMES = {
    "system": ("system",),
    "developer": ("system",),
    "tool": ("tools", "tool_results"),
    "ipython": ("tools", "tool_results"),
}


class Item(NamedTuple):
    number: int
    """The number of the message that holds it."""
    what: str
    names: tuple[str, ...]
    """Any of these in `ignore` allows it to be left out."""
    value: Any
    is_marked: bool = True


class Inventory:
    """The items of a chat, and the same chat with a marker in place of each."""

    def __init__(self, messages: list[Message], tools: Any, template_source: str) -> None:
        self.items: list[Item] = []
        self._template_source = template_source
        self.messages = [self._mark_message(message, number) for number, message in enumerate(messages)]
        self.tools = list(map(self._mark_tool, tools)) if isinstance(tools, list) else tools
        if isinstance(tools, dict):
            self.items.append(Item(NO_MESSAGE, "tools", ("tools",), tools, is_marked=False))

    def _mark(self, number: int, what: str, names: tuple[str, ...], value: Any) -> str:
        if isinstance(text := text_of(value), str) and (not text or text.isspace()):
            return text
        self.items.append(Item(number, what, names, value))
        return f"zq{len(self.items) - 1}qz"

    def _mark_message(self, message: Message, number: int) -> Message:
        role, content = message["role"], text_of(message["content"])
        marked = {"role": role, "content": content}
        if role == "assistant" and REASONING in message:
            marked[REASONING] = self._mark(number, "reasoning", (REASONING,), message[REASONING])
        if role == "assistant" and (parts := split_inline(message)):
            reasoning = self._mark(number, "reasoning", (REASONING,), parts[0])
            marked["content"] = inline(reasoning, self._mark(number, "a reply", ("content",), parts[1]))
        elif isinstance(content, str) or role in _NAMES:
            what = "a reply" if role == "assistant" else f"a {role} turn"
            marked["content"] = self._mark(number, what, _NAMES.get(role, ("content",)), message["content"])
        if is_parts(message["content"]):
            marked["content"] = [{"type": "text", "text": marked["content"]}]
        for key in [key for key in message if key not in marked] if len(message) > 2 else ():
            if key == "tool_calls":
                marked[key] = [self._mark_call(call, number) for call in message[key]]
                continue
            if key in _CONTENT_KEYS and any(strings_in(message[key])):
                self.items.append(Item(number, f"text under {key!r}", (key,), decoded(message[key]), is_marked=False))
            if key in self._template_source:  # Without the other keys, many chats are marked alike.
                marked[key] = message[key]
        return marked

    def _mark_call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        function = function_of(call)
        arguments = decoded(decoded(function.get("arguments") or function.get("parameters")))
        marker = self._mark(number, "a tool call", ("tool_calls", "tools"), [function["name"], arguments])
        # The name stays where it can, because a template may match results to calls by it.
        marked = function | ({"arguments": {"key": marker}} if arguments else {"name": marker})
        return call | {"function": marked} if call.get("function") else marked

    def _mark_tool(self, tool: Any) -> Any:
        if not is_call(tool):
            self.items.append(Item(NO_MESSAGE, "tools", ("tools",), tool, is_marked=False))
            return tool
        marked = function_of(tool) | {"name": self._mark(NO_MESSAGE, "tools", ("tools",), function_of(tool)["name"])}
        return tool | {"function": marked} if tool.get("function") else marked


def markers_in(text: str) -> frozenset[int]:
    """The indices of the items whose markers a rendering shows."""
    return frozenset(map(int, _MARKER.findall(text)))


def is_printed(value: Any, text: str, as_rendered: Callable[[str], str]) -> bool:
    """Whether a rendering has all the strings of a value.

    Templates escape text, and move a switch such as `/think` to another place. So it is enough to find every word.
    """
    if isinstance(value, str) and value.strip() in text:
        return True
    for string in strings_in(value):
        if string in text or json.dumps(string, ensure_ascii=False)[1:-1] in text:
            continue
        lowered, printed = text.lower(), as_rendered(string) if OPEN in text else string
        for word in set(_WORD.findall(printed)):
            if word.lower() not in lowered and json.dumps(word)[1:-1].lower() not in lowered:
                return False
    return True
