"""A message's normal form, and the spellings of published data that lead to it.

A message has a `role` and a `content`. Content is a string or a list of text parts; a tool's may be any JSON value.
`tool_calls` is a list of objects, and `reasoning` is a string. Other keys stay as they are, for the template.
"""

import re
from functools import lru_cache
from typing import Any

from raypipe.chat.parts import MEDIA_KEYS, read_parts, reasoning_in, refuse_other_than_text, text_of
from raypipe.chat.stored import decoded, listed, strings_in
from raypipe.chat.tools import as_function, is_call, with_decoded
from raypipe.chat.unusable import refuse_unless_ignored, unclear, unusable
from raypipe.config import SourceConfig

Message = dict[str, Any]

REASONING = "reasoning"
SPELLINGS = {
    # Keys of a message.
    "speaker": ("role", "from"),
    "content": ("content", "value", "text", "parts"),
    "trained": ("weight", "train", "loss", "loss_weight", "loss_mask", "trainable", "training"),
    "masked": ("masked",),
    "reasoning": (
        *("reasoning_content", "thinking", "reasoning", "thought", "thoughts", "think"),
        *("reasoning_details", "thinking_blocks"),
    ),
    "identity": ("name", "id", "tool_call_id"),
    # Speakers, in lower case.
    "system": ("system",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "gpt4", "gpt-4", "bing", "bard", "model", "bot", "chatbot", "ai"),
    "call": ("function_call", "function-call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "function-response", "tool_response"),
    "other role": ("developer", "ipython", "environment"),
    # Values of a flag or a label, in lower case.
    "yes": ("true", "1", "1.0", "yes"),
    "no": ("false", "0", "0.0", "no"),
    "bad": ("-1", "-1.0", "bad", "rejected", "undesirable", "incorrect", "wrong"),
}
_ROLES = {name: role for role in ("system", "user", "assistant", "call", "tool") for name in SPELLINGS[role]}
_ROLES |= {role: role for role in SPELLINGS["other role"]}
_FLAGS = (*SPELLINGS["trained"], *SPELLINGS["masked"])
_KNOWN_KEYS = {*_FLAGS, *(key for name in ("speaker", "content", "reasoning", "identity") for key in SPELLINGS[name])}
_SUGGESTS_FLAG = re.compile(r"(?i)(?<![a-z])(mask|weight|loss(?!l)|train|learn(able)?$)|(?-i:Mask|Weight|Loss|Train)")
_suggests_flag = lru_cache(256)(_SUGGESTS_FLAG.search)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and _speaker_key(value) is not None


def _speaker_key(message: Message) -> str | None:
    for key in SPELLINGS["speaker"]:
        if isinstance(message.get(key), str):
            return key
    return None


def usual_role(speaker: str) -> str | None:
    return _ROLES.get(speaker.strip().lower())


def means_no(value: object) -> bool:
    return str(value).lower() in (*SPELLINGS["no"], *SPELLINGS["bad"])


def is_trained(reply: Message) -> bool:
    """Whether its flags allow loss on it."""
    return len(reply) == 2 or not (
        any(means_no(reply[key]) for key in SPELLINGS["trained"] if key in reply)
        or str(reply.get("masked")).lower() in SPELLINGS["yes"]
    )


def check_speakers(messages: list[Message], template_source: str) -> None:
    """Raise a doubt for speakers whom neither raypipe nor the template knows. It guesses that they take turns."""
    guesses, before = dict[str, str](), None
    for message in messages:
        if (role := message["role"]) not in _ROLES and not any(
            f"{mark}{role}{mark}" in template_source for mark in "'\""
        ):
            role = guesses.setdefault(role, "assistant" if before in ("user", "tool") else "user")
        before = role
    if guesses:
        raise unclear(
            f"has the unknown speaker {next(iter(guesses))!r:.60}. Say which role each speaker has: system, user, "
            "assistant or tool. The roles that follow are guessed from the order of the turns.",
            roles=guesses,
        )


def read_messages(turns: list[Any], source: SourceConfig) -> list[Message]:
    """A turn that holds the results of tools as parts becomes several messages."""
    return [message for number, turn in enumerate(turns) for message in _read_turn(turn, number, source)]


def _read_turn(stored: Any, number: int, source: SourceConfig) -> list[Message]:
    stored = stored if type(stored) is dict else decoded(stored)
    if not (isinstance(stored, dict) and (speaker_key := _speaker_key(stored))):
        raise unusable(f"has a message (number {number}) that is no object with a role.")
    is_plain = len(stored) == 2 and type(stored.get("content")) is str and not source.roles
    if is_plain and stored.get("role") in ("user", "assistant", "system"):
        return [stored]
    # Tables cannot tell a null from a missing key, and many templates fail on a null.
    rest = {key: value for key, value in stored.items() if value is not None}
    speaker = rest.pop(speaker_key)
    role = source.roles.get(speaker) or usual_role(speaker) or speaker
    content = rest.pop(next(filter(rest.__contains__, SPELLINGS["content"]), ""), None)
    results: list[Message] = []
    if role == "call":
        if not all(map(is_call, calls := listed(content))):
            raise unclear(
                f"has a function call (message {number}) that is no JSON object with a name. Store it as "
                '{"name": ..., "arguments": ...}, or have such turns trained as ordinary replies.',
                roles={speaker: "assistant"},
            )
        role, content, rest = "assistant", "", {"tool_calls": list(map(as_function, calls))} | rest
    elif isinstance(content, (list, dict)) and (
        parts := read_parts(content, role in ("tool", "ipython"), number, source)
    ):
        content = parts.texts or ""
        results = [message for result in parts.results for message in _read_turn(result, number, source)]
        if parts.calls and not rest.get("tool_calls"):  # Some writers store each call both ways.
            rest["tool_calls"] = parts.calls
        if parts.reasoning:
            rest["thinking_blocks"] = parts.reasoning
        if results and not (text_of(content) or parts.calls or parts.reasoning):
            return results
    if rest:
        _read_other_keys(rest, role, content, number, source)
    message = {"role": role, "content": "" if content is None else content, **rest}
    return [message, *results] if role == "assistant" else [*results, message]


def _read_other_keys(rest: Message, role: str, content: Any, number: int, source: SourceConfig) -> None:
    for key in sorted(MEDIA_KEYS.intersection(rest)):
        if rest.pop(key):
            refuse_other_than_text(key, number, source)
    calls = listed(rest.pop("tool_calls", None)) or list(map(as_function, listed(rest.pop("function_call", None))))
    if not all(map(is_call, calls)):
        raise unusable(f"has a tool call (message {number}) that is no object with a name.")
    if calls:
        rest["tool_calls"] = [with_decoded(call, "function") for call in calls]
    elif content is None:
        for key in [key for key in rest if key not in _KNOWN_KEYS and any(strings_in(rest[key]))]:
            reason = f"has a message (number {number}) with {key!r:.60} but no content. Store its text as `content`."
            refuse_unless_ignored(source, reason, key)
    if role == "assistant":
        _gather_reasoning(rest, content)
        _check_flags(rest, number, source)


def _gather_reasoning(reply: Message, content: Any) -> None:
    """Writers often store the same reasoning under several keys, or both under a key and in the content."""
    texts: list[str] = []
    for key in filter(reply.__contains__, SPELLINGS["reasoning"]):
        if (text := reasoning_in(reply.pop(key))).strip():
            inline = str(text_of(content)).rpartition("</think>")[0]
            if not any(text.strip() in other for other in [inline, *texts]):
                texts.append(text)
    if texts:
        reply[REASONING] = "\n\n".join(texts)


def _check_flags(reply: Message, number: int, source: SourceConfig) -> None:
    for key, value in reply.items():
        if value in ("", [], {}):
            continue
        if key in _FLAGS:
            if str(value).lower() not in (*SPELLINGS["yes"], *SPELLINGS["no"]):
                reason = (
                    f"has a reply (message {number}) whose {key} is {value!r:.40}. Only 0 and 1 can be followed, as a "
                    "weight does not scale the loss."
                )
                refuse_unless_ignored(source, reason, key)
        elif _suggests_flag(key):
            reason = (
                f"has a reply (message {number}) with the key {key!r:.60}, which may say what is trained, but is not "
                "read. To keep loss off a reply, give it `weight: 0`."
            )
            refuse_unless_ignored(source, reason, key)
