"""The corpus cut into short, long and non-Latin records, and those records in every layout."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

Record = dict[str, Any]
Chat = list[dict[str, Any]]

SHORT_BYTES, LONG_BYTES, SMALL_RECORDS = 200, 5000, 100
LARGE = "short", "long", "non-Latin"
_SHARE = 5
"""The short and the long records each come from one document in so many."""
_LEAST_DISTINCT_CHARACTERS = 12
_WARM_UPS = 240
"""These hold a megabyte, which makes a process load all its code, and so few words that they warm no cache."""
_TOOLS = 5
_UNUSUAL = re.compile(r"[\x00-\x08\x0b-\x1f]|<(?=[|/]?\w+\|?>)|\[(?=[A-Z]{3,4}\])")
"""Control characters, which some formats change, and the first character of what may spell a special token."""
_NON_LATIN = re.compile("[\u0370-\u1dff\u2e80-\ud7ff]")


def cut(documents: Sequence[str]) -> dict[str, list[str]]:
    """Gives the kinds of records that the documents have. In a non-Latin one, most bytes are not ASCII."""
    latin = [text for text in documents if text.isascii() or not _NON_LATIN.search(text)]
    others = [text for text in documents if not text.isascii() and _NON_LATIN.search(text)]
    few = _cut(latin[2::_SHARE][: 2 * SMALL_RECORDS], SHORT_BYTES)
    warming = " ".join(few[: LONG_BYTES // SHORT_BYTES])
    kinds = {
        "warm-up": [(warming[start:] + warming[:start]).strip() for start in range(_WARM_UPS)],
        "small": few[SMALL_RECORDS : 2 * SMALL_RECORDS],
        "short": _cut(latin[::_SHARE], SHORT_BYTES),
        "long": _cut(latin[1::_SHARE], LONG_BYTES),
        "non-Latin": [
            text for text in _cut(others, SHORT_BYTES) if 2 * len(text.encode("ascii", "ignore")) < len(text.encode())
        ],
    }
    return {kind: texts for kind, texts in kinds.items() if texts}


def as_chats(record: Record) -> list[Chat]:
    """Gives a record's chats as `apply_chat_template` takes them, which is left to its user."""
    if "conversations" in record:
        roles = {"human": "user", "gpt": "assistant"}
        return [[{"role": roles[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]]
    if "instruction" in record:
        return [_turns(f"{record['instruction']}\n\n{record['input']}", record["output"])]
    if "prompt" in record:
        return [record["prompt"] + record[side] for side in ("completion", "chosen", "rejected") if side in record]
    return [[{key: value for key, value in turn.items() if value is not None} for turn in record["messages"]]]


def _cut(documents: Sequence[str], size: int) -> list[str]:
    data = _UNUSUAL.sub(" ", "\n".join(documents)).encode()
    texts = (data[start : start + size].decode(errors="ignore").strip() for start in range(0, len(data), size))
    return [text for text in texts if len(set(text)) >= _LEAST_DISTINCT_CHARACTERS]


def _parts(text: str, count: int) -> list[str]:
    """A part that would be blank is its number, so that no record is refused."""
    edges = pairwise(len(text) * number // count for number in range(count + 1))
    return [text[start:stop].strip() or str(number) for number, (start, stop) in enumerate(edges)]


def _turns(*contents: str) -> Chat:
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]


def _named(names: str, text: str) -> Record:
    return dict(zip(names.split(), _parts(text, len(names.split()))))


def _share_gpt(text: str, number: int) -> Record:
    return {"conversations": [{"from": who, "value": said} for who, said in _named("human gpt", text).items()]}


def _as_messages(names: str, text: str) -> Record:
    parts = _named(names, text).items()
    return {name: [{"role": "user" if name == "prompt" else "assistant", "content": said}] for name, said in parts}


def _with_tools(text: str, number: int) -> Record:
    question, query, result, answer = _parts(text, 4)
    name = f"search_{number % _TOOLS}"
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    call = {"type": "function", "function": {"name": name, "arguments": {"query": query}}}
    return {
        "tools": [
            {"type": "function", "function": {"name": name, "description": "Searches.", "parameters": parameters}}
        ],
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": result},
            {"role": "assistant", "content": answer},
        ],
    }


def _with_reasoning(text: str, number: int) -> Record:
    question, reasoning, answer = _parts(text, 3)
    asked, answered = _turns(question, answer)
    return {"messages": [asked, answered | {"reasoning_content": reasoning}]}


LAYOUTS: dict[str, Callable[[str, int], Record]] = {
    "Text": lambda text, number: {"id": f"record-{number:08}", "text": text, "score": number % 100},
    "Plain chats": lambda text, number: {"messages": _turns(*_parts(text, 2 + number % 2 * 2))},
    "ShareGPT": _share_gpt,
    "Alpaca": lambda text, number: _named("instruction input output", text),
    "Completions of chats": lambda text, number: _as_messages("prompt completion", text),
    "Pairs of chats": lambda text, number: _as_messages("prompt chosen rejected", text),
    "Chats with tools": _with_tools,
    "Chats with reasoning": _with_reasoning,
    "Completions of text": lambda text, number: _named("prompt completion", text),
    "Pairs of text": lambda text, number: _named("prompt chosen rejected", text),
    "masked": lambda text, number: {"text": text},
    "classification": lambda text, number: _named("text text_pair", text) | {"label": number % 3},
    "contrastive": lambda text, number: _named("query positive", text),
    "generation": lambda text, number: {"messages": _turns(*_parts(text, 4))},
}
"""Each makes a record of a text and its number. The text is divided among the record's fields."""
