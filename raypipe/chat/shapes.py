"""Separating a chat into its shape, which many chats share, and the values that fill the shape's holes."""

import json
import re
from collections.abc import Container
from typing import Any

from raypipe.chat.holes import NAME, bare_hole, data_hole, hole
from raypipe.chat.messages import REASONING, SPELLINGS, Message
from raypipe.chat.parts import is_parts
from raypipe.chat.reasoning import CLOSING
from raypipe.chat.records import Chat
from raypipe.chat.stored import decoded

OPTIONAL_HOLES = ("id", "name", "tools", "arguments")
"""The parts of a chat that become holes only if the template does not look into them. Otherwise they stay in the shape.

If a call's arguments stay in the shape, only their keys do, and each of their values gets a hole.
"""
_THINK_TAG = re.compile("(</?think>)")
_NUMBERED_ESCAPE = re.compile(r"\\[uUx0-7]")
_dump = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class Shape:
    """A chat without its texts. `chat` is the given chat with holes, and `values` has the text that fills each hole."""

    def __init__(self, chat: Chat, hidden: Container[str], takes_text: bool) -> None:
        """`hidden` has the `OPTIONAL_HOLES` to make. `takes_text` tells whether arguments may stay JSON text."""
        self.values: list[str] = []
        self._hidden, self._takes_text, self._names = hidden, takes_text, dict[str, str]()
        tools = chat.tools
        if tools and "tools" in hidden and isinstance(tools, list):
            tools = list(map(self._tool, tools))
        self.chat = Chat(list(map(self._message, chat.messages)), tools, chat.variables, chat.prompt_length)

    def _add(self, value: str) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _message(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if isinstance(content, str):
            content = self._content(content)
        elif is_parts(content):  # A template may join several parts, and so make a tag of their ends.
            content = [content[0] | {"text": self._content(content[0]["text"])}] if len(content) == 1 else content
        elif role == "tool":
            content = self._value(content) if isinstance(content, (dict, list)) else content
        shape = message | {"content": content}
        if len(shape) > 2:
            if role == "assistant" and REASONING in shape:
                shape[REASONING] = self._tagged(shape[REASONING])
            if "tool_calls" in shape:
                shape["tool_calls"] = list(map(self._call, shape["tool_calls"]))
            self._hide_names(shape)
        return shape

    def _content(self, text: str) -> str:
        return self._tagged(text) if CLOSING in text else hole(self._add(text)) if text.strip() else text

    def _tagged(self, text: str) -> str:
        """Makes holes in a text with reasoning. Its tags and line breaks stay, as templates look for and strip them."""
        pieces = _THINK_TAG.split(text)
        for place in range(0, len(pieces), 2):
            if core := pieces[place].strip():
                pieces[place] = pieces[place].replace(core, bare_hole(self._add(core)), 1)
        return "".join(pieces)

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return hole(self._add(value)) if value.strip() else value
        is_number = type(value) in (int, float) and value - value == 0  # JSON spells NaN otherwise than Python.
        if is_number or (value and isinstance(value, (dict, list))):
            return data_hole(self._add(repr(value) if is_number else _dump(value)), type(value))
        return value

    def _hide_names(self, holder: dict[str, Any]) -> None:
        for key in filter(holder.__contains__, SPELLINGS["identity"]):
            name = holder[key]
            if name and isinstance(name, str) and key.rpartition("_")[2] in self._hidden and name == name.strip():
                if name not in self._names:
                    self._names[name] = bare_hole(self._add(name), NAME)
                holder[key] = self._names[name]

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        self._hide_names(call := dict(call))
        function = call
        if call.get("function"):
            function = call["function"] = dict(call["function"])
            self._hide_names(function)
        if "arguments" in function:
            function["arguments"] = self._arguments(function["arguments"])
        return call

    def _arguments(self, stored: Any) -> Any:
        if not (isinstance(arguments := decoded(stored), dict) and arguments):
            return stored
        if isinstance(stored, str) and self._takes_text:
            # The check that nothing vanishes knows only the escapes of `json.dumps`, so it must see any others.
            is_known = not _NUMBERED_ESCAPE.search(stored) or stored == json.dumps(arguments)
            return self._value(stored) if is_known else stored
        if "arguments" in self._hidden:
            return self._value(arguments)
        return {key: self._value(value) for key, value in arguments.items()}

    def _tool(self, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        if function := tool.get("function"):
            return tool | {"function": self._tool(function)}
        self._hide_names(tool := dict(tool))
        return tool | {key: self._value(tool[key]) for key in ("description", "parameters") if key in tool}
