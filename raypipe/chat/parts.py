"""Content that is a list of parts, as OpenAI, Anthropic, Bedrock and Gemini spell them."""

from dataclasses import dataclass, field
from typing import Any

from raypipe.chat.stored import decoded, first_of
from raypipe.chat.tools import as_function
from raypipe.chat.unusable import refuse_unless_ignored, unusable
from raypipe.config import SourceConfig

_SPELLINGS = {
    "text": ("text", "input_text", "output_text", "refusal"),
    "reasoning": ("thinking", "reasoning", "reasoning_content", "reasoning_text", "reasoningContent"),
    "call": ("tool_use", "tool_call", "function_call", "toolUse", "functionCall"),
    "result": ("tool_result", "tool_response", "function_response", "toolResult", "functionResponse"),
    "no content": ("redacted_thinking", "cachePoint"),
    "images": ("image", "images", "image_url", "input_image"),
    "audio": ("audio", "audios", "audio_url", "input_audio"),
    "videos": ("video", "videos", "video_url", "input_video"),
}
"""A part has one of these as its `type`, or else as a key."""
_MEANINGS = {name: meaning for meaning, names in _SPELLINGS.items() for name in names}
_MEDIA = {"images": "a picture", "audio": "a sound", "videos": "a video"}
MEDIA_KEYS = frozenset(name for meaning in _MEDIA for name in _SPELLINGS[meaning])


@dataclass
class Parts:
    """The parts of one message, sorted by their meaning."""

    texts: list[dict[str, str]] = field(default_factory=list)
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    """Each becomes a message of its own."""


def is_parts(content: object) -> bool:
    """Whether content in the normal form is a list of text parts."""
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def text_of(content: Any) -> Any:
    return "".join(part["text"] for part in content) if is_parts(content) else content


def read_parts(content: Any, is_result: bool, number: int, source: SourceConfig) -> Parts | None:
    """Gives None for content that is data: a tool's result, or an object that only the template can read."""
    stored = content if isinstance(content, list) else [content]
    kinds = list(map(_kind, stored))
    if is_result and not _are_parts_of_a_result(stored, kinds):
        return None
    if isinstance(content, dict) and kinds[0] not in _MEANINGS and "type" not in content:
        return None
    parts = Parts()
    for part, kind in zip(stored, kinds):
        match _MEANINGS.get(kind):
            case "reasoning":
                parts.reasoning += reasoning_in(part)
            case "text" if isinstance(part, dict) and part.get("thought"):
                parts.reasoning += reasoning_in(part)
            case "text":
                text = part if isinstance(part, str) else first_of(part, kind, "content", "value", "text") or ""
                if not isinstance(text, str):
                    raise unusable(f"has a {kind} part (message {number}) that holds no string.")
                parts.texts.append({"type": "text", "text": text})
            case "call":
                parts.calls.append(_read_call(_body(part, kind)))
            case "result":
                parts.results.append(_read_result(_body(part, kind)))
            case meaning if meaning != "no content":
                refuse_other_than_text(kind, number, source)
    return parts


def refuse_other_than_text(kind: str, number: int, source: SourceConfig) -> None:
    meaning = _MEANINGS.get(kind, kind)
    what = f"{_MEDIA[meaning]} ({kind!r})" if meaning in _MEDIA else f"a content part of type {kind!r:.60}"
    refuse_unless_ignored(source, f"has {what} in message {number}, and raypipe reads only text.", meaning, kind)


def reasoning_in(value: Any) -> str:
    """The text of reasoning, which may be wrapped in parts and lists."""
    if isinstance(value, dict):
        keys = (*_SPELLINGS["reasoning"], "reasoningText", "text", "content", "value", "summary")
        return reasoning_in(first_of(value, *keys))
    return "".join(map(reasoning_in, value)) if isinstance(value, list) else value if isinstance(value, str) else ""


def _kind(part: Any) -> str:
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else type(part).__name__
    if isinstance(kind := part.get("type"), str):
        return kind if kind in _MEANINGS else kind.lower()
    keys = [key for key, value in part.items() if value is not None]
    known = sorted((key for key in keys if key in _MEANINGS), key=lambda key: _MEANINGS[key] == "text")
    return [*known, *keys, "text"][0]


def _are_parts_of_a_result(stored: list[Any], kinds: list[str]) -> bool:
    """A result may be any JSON value, and an object in it may well have a key such as `text` or `image`."""

    def is_part(part: Any, kind: str) -> bool:
        if not isinstance(part, dict) or kind not in _MEANINGS:
            return False
        return part.get("type") is not None or sum(value is not None for value in part.values()) == 1

    return bool(stored) and all(map(is_part, stored, kinds))


def _body(part: dict[str, Any], kind: str) -> dict[str, Any]:
    """The fields of a call or a result lie in the part itself, or in an object within it."""
    inner = decoded(first_of(part, kind, "function", "value"))
    return part | inner if isinstance(inner, dict) else part


def _read_call(body: dict[str, Any]) -> Any:
    if body.get("name") is None:
        return None
    function = {"name": body["name"], "arguments": first_of(body, "arguments", "input", "args", "parameters") or {}}
    identity = first_of(body, "id", "toolUseId", "call_id")
    return ({"id": identity} if identity else {}) | as_function(function)


def _read_result(body: dict[str, Any]) -> dict[str, Any]:
    content = first_of(body, "content", "response", "output", "result", "value", "text")
    if isinstance(content, list) and len(content) == 1 and _kind(content[0]) == "json" and "json" in content[0]:
        content = content[0]["json"]
    identity = first_of(body, "tool_use_id", "toolUseId", "tool_call_id", "call_id", "id")
    return {"role": "tool", "content": content, "tool_call_id": identity, "name": body.get("name")}
