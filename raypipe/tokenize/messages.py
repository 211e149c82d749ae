"""A chat's normal form, and the spellings of published data that lead to it.

A message has a `role` and a `content`. Content is a string or a list of text parts; a tool's may be any JSON value.
`tool_calls` is a list of objects. Other keys stay as they are, for the template.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raypipe.tokenize.notices import Notices, UnusableError

Message = dict[str, Any]

SPELLINGS = {
    # Keys of a message.
    "speaker": ("role", "from"),
    "content": ("content", "value", "text"),
    "trained": ("weight", "train", "loss"),
    "reasoning": ("reasoning_content", "thinking", "reasoning"),
    "identity": ("name", "id", "tool_call_id"),
    # Speakers, in lower case.
    "system": ("system",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "gpt4", "gpt-4", "bing", "bard", "model", "bot", "chatbot", "ai"),
    "call": ("function_call", "function-call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "function-response", "tool_response"),
    "other role": ("developer", "ipython", "environment"),
    # Types of a content part.
    "text": ("text", "input_text", "output_text"),
    "a picture": ("image", "images", "image_url", "input_image"),
    "a sound": ("audio", "audios", "audio_url", "input_audio"),
    "a video": ("video", "videos", "video_url", "input_video"),
    # Values of a flag or a label, in lower case.
    "no": ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "undesirable", "incorrect", "wrong"),
}
_ROLES = {name: role for role in ("system", "user", "assistant", "call", "tool") for name in SPELLINGS[role]}
_ROLES |= {role: role for role in SPELLINGS["other role"]}
_MEDIA = {name: medium for medium in ("a picture", "a sound", "a video") for name in SPELLINGS[medium]}
_KNOWN_KEYS = {key for name in ("speaker", "content", "trained", "reasoning", "identity") for key in SPELLINGS[name]}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Any
    variables: dict[str, Any]
    """The record's own `chat_template_kwargs`."""
    prompt_length: int
    """How many of the first messages are a prompt, whose replies carry no loss."""


def is_message(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(key), str) for key in SPELLINGS["speaker"])


def is_usual_role(role: str) -> bool:
    return role in _ROLES


def means_no(value: object) -> bool:
    return str(value).lower() in SPELLINGS["no"]


def is_trained(reply: Message) -> bool:
    return len(reply) == 2 or not any(means_no(reply[key]) for key in SPELLINGS["trained"] if key in reply)


def is_parts(content: object) -> bool:
    """Whether content in the normal form is a list of text parts."""
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def text_of(content: Any) -> Any:
    return "".join(part["text"] for part in content) if is_parts(content) else content


def read_chat(record: Mapping[str, str | None], notices: Notices) -> Chat:
    """From a record's columns, by role: `messages`, `prompt` with `completion`, or Alpaca's."""
    prompt: list[Any] = []
    if "instruction" in record:
        turns = alpaca_turns(record)
    elif record.get("completion") is not None:
        prompt, turns = read_turns(record.get("prompt"), "user"), read_turns(record["completion"], "assistant")
    else:
        turns = decoded(parse_json(record.get("messages")))
        if not isinstance(turns, list | None):
            raise UnusableError("has no list of messages.")
    if not turns:
        return Chat([], None, {}, 0)
    messages = [read_message(decoded(turn), number, notices) for number, turn in enumerate(prompt + turns)]
    if system := record.get("system"):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif not messages[0]["content"]:
            messages[0]["content"] = system
        elif str(text_of(messages[0]["content"])).strip() != system.strip():
            notices.add(
                "two system prompts",
                "has a system turn and a `system` column that differ, and the column is left out. Remove one of them.",
            )
    variables = decoded(parse_json(record.get("chat_template_kwargs"))) or {}
    if not isinstance(variables, dict):
        raise UnusableError("has chat_template_kwargs that are no object of names and values.")
    return Chat(messages, _tools(parse_json(record.get("tools"))), variables, len(messages) - len(turns))


def depends_on_contents(turns: list[Message], system: str | None) -> bool:
    """Whether `read_chat` looks into the contents of these stored turns, which have only a speaker and a string."""
    speakers = (next(turn[key] for key in SPELLINGS["speaker"] if key in turn) for turn in turns)
    roles = [_ROLES.get(speaker.strip().lower()) for speaker in speakers]
    return "call" in roles or bool(system and roles[0] == "system")


def alpaca_turns(record: Mapping[str, str | None]) -> list[Message]:
    """The history, the instruction and the output. A record with no output has no turns."""
    if not record["output"]:
        return []
    history = decoded(parse_json(record.get("history"))) or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history
    ):
        raise UnusableError("has a history that is no list of [instruction, reply] pairs.")
    question = "\n\n".join(filter(None, [record["instruction"], record.get("input")]))
    pairs = [*history, [question, record["output"]]]
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair)]


def parse_json(text: str | None) -> Any:
    try:
        return json.loads(text) if text else None
    except ValueError as error:
        raise UnusableError(f"holds text that is not JSON where a list or an object belongs: {error}") from None


def decoded(value: Any) -> Any:
    """The value of a string that holds JSON, and anything else as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _listed(value: Any) -> list[Any]:
    """A list, from a list or one item. Either may be JSON text."""
    value = decoded(value)
    return list(map(decoded, value if isinstance(value, list) else [value])) if value else []


def read_turns(text: str | None, role: str) -> list[Any]:
    value = parse_json(text)
    if isinstance(value, str):
        return [{"role": role, "content": value}] if value else []
    return value if isinstance(value, list) else [] if value is None else [value]


def read_message(stored: Any, number: int, notices: Notices) -> Message:
    match stored:
        case {"role": "user" | "assistant" | "system", "content": str()} if len(stored) == 2:
            return stored
    if not is_message(stored):
        raise UnusableError(f"has a message (number {number}) that is no object with a role.")
    # Tables cannot tell a null from a missing key, and many templates fail on a null.
    rest = {key: value for key, value in stored.items() if value is not None}
    speaker = rest.pop(next(key for key in SPELLINGS["speaker"] if isinstance(rest.get(key), str)))
    role = _ROLES.get(speaker.strip().lower(), speaker)
    content = rest.pop(next((key for key in SPELLINGS["content"] if key in rest), ""), None)
    if isinstance(content, list | dict) and role != "call":
        content = _parts(content, role, rest, number)
    if role == "call":
        role, calls = "assistant", _listed(content)
        if all(map(_is_call, calls)):
            content, rest = "", {"tool_calls": list(map(as_function, calls))} | rest
        else:
            notices.add(
                "unreadable call",
                f"has a function call (message {number}) that is no JSON object with a name, so it is trained as an "
                'ordinary reply. Store it as {"name": ..., "arguments": ...}.',
            )
    if rest:
        _read_other_keys(rest, content is None, number, notices)
    return {"role": role, "content": "" if content is None else content, **rest}


def _read_other_keys(rest: Message, lacks_content: bool, number: int, notices: Notices) -> None:
    for key in filter(rest.get, filter(_MEDIA.get, rest)):
        raise _not_text(key, number)
    calls = _listed(rest.pop("tool_calls", None)) or list(map(as_function, _listed(rest.pop("function_call", None))))
    if not all(map(_is_call, calls)):
        raise UnusableError(f"has a tool call (message {number}) that is no object with a name.")
    if calls:
        rest["tool_calls"] = [_with_decoded(call, "function") for call in calls]
    elif lacks_content and (unread := [key for key in rest if key not in _KNOWN_KEYS and rest[key]]):
        notices.add(
            "no content",
            f"has a message (number {number}) with {unread[0]!r} but no content, so its turn may be empty. "
            f"Store its text under one of {', '.join(SPELLINGS['content'])}.",
        )


def _parts(content: Any, role: str, rest: Message, number: int) -> Any:
    """The text parts. Reasoning parts move to the keys of the message where templates look for them."""
    parts = content if isinstance(content, list) else [content]
    kinds = list(map(_part_type, parts))
    if role in ("tool", "ipython") and not any(kind in _MEDIA for kind in kinds):
        if not parts or not all(isinstance(part, dict) and part.get("type") in SPELLINGS["text"] for part in parts):
            return content  # A tool's result is any JSON value.
    elif isinstance(content, dict) and kinds == [None]:
        return content  # Only the template can know what its keys mean.
    texts = []
    for part, kind in zip(parts, kinds):
        if kind not in (*SPELLINGS["text"], *SPELLINGS["reasoning"]):
            raise _not_text(kind, number)
        keys = (kind, *SPELLINGS["content"])
        text = part if isinstance(part, str) else next((part[key] for key in keys if part.get(key) is not None), "")
        if not isinstance(text, str):
            raise UnusableError(f"has a {kind} part (message {number}) that holds no string.")
        if kind in SPELLINGS["text"]:
            texts.append({"type": "text", "text": text})
        else:
            rest.update(dict.fromkeys(SPELLINGS["reasoning"], rest.get("thinking", "") + text))
    return texts or ""


def _part_type(part: Any) -> str | None:
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None
    if isinstance(part.get("type"), str):
        return part["type"].lower()
    return next((key for key in (*_MEDIA, "text") if part.get(key) is not None), None)


def _not_text(kind: str | None, number: int) -> UnusableError:
    what = f"{_MEDIA[kind]} ({kind!r})" if kind in _MEDIA else f"a content part of type {kind!r}"
    return UnusableError(f"has {what} in message {number}, and raypipe reads only text. Remove it, or the record.")


def _is_call(call: Any) -> bool:
    function = decoded(call.get("function") or call) if isinstance(call, dict) else None
    return isinstance(function, dict) and "name" in function


def as_function(call: Any) -> Any:
    """In the shape that transformers documents."""
    return {"type": "function", "function": call} if isinstance(call, dict) and "function" not in call else call


def _with_decoded(value: Any, key: str) -> Any:
    return value | {key: decoded(value[key])} if isinstance(value, dict) and key in value else value


def _tools(stored: Any) -> Any:
    if isinstance(stored, dict) and not _is_call(stored):
        return stored or None  # A layout of the template's own.
    tools = [_with_decoded(_with_decoded(tool, "function"), "parameters") for tool in _listed(stored)]
    for tool in tools:
        if isinstance(tool, dict) and "function" in tool:
            tool["function"] = _with_decoded(tool["function"], "parameters")
    return tools or None
