"""Gives a reply's reasoning to a chat template in the form that the template prints."""

import re
from functools import partial

from raypipe.chat.messages import REASONING, SPELLINGS, Message
from raypipe.chat.parts import text_of
from raypipe.chat.template import ChatTemplate, turn

THINK_TAGS = OPENING, CLOSING = "<think>", "</think>"
_PART, _INLINE = "part", "inline"
"""The forms other than a key: a typed part of the content, and tags within its text."""
_SAMPLE = "sample_reasoning"
_QUESTION, _REPLY = turn("user", "Question."), turn("assistant", "Reply.")


def split_inline(reply: Message) -> tuple[str, str] | None:
    """The reasoning that stands in a reply's content, and the rest. The prompt may have held the opening tag."""
    content = text_of(reply["content"])
    if not isinstance(content, str) or CLOSING not in content:
        return None
    reasoning, _, answer = content.rpartition(CLOSING)
    return reasoning.lstrip().removeprefix(OPENING), answer


def inline(reasoning: str, answer: str) -> str:
    return f"{OPENING}\n{reasoning.strip()}\n{CLOSING}\n\n{answer}"


class ReasoningForm:
    """The form is learnt by rendering small samples."""

    def __init__(self, template: ChatTemplate, calling: Message) -> None:
        def render(reply: Message, *later: Message) -> str:
            return template.attempt([_QUESTION, reply, *later], {}) or ""

        def prints(form: str) -> bool:
            return any(_SAMPLE in render(_in_form(reply, _SAMPLE, form)) for reply in (_REPLY, calling))

        keys, source = SPELLINGS["reasoning"], template.source
        # A template may print reasoning only if one of the record's variables asks for that.
        named = [key for key in keys if re.search(rf"(\.|\[['\"]|get\(['\"]){key}\b", source)]
        forms = [*filter(prints, keys), *filter(prints, [_PART] * ("'thinking'" in source.replace('"', "'"))), *named]
        if _PART in forms and "{'type'" in render(_in_form(_REPLY, _SAMPLE, _PART)):
            forms.remove(_PART)
        self._form = next(iter(forms), _INLINE if CLOSING in source or OPENING in source else None)

        as_stored, converted = (partial(render, _in_form(_REPLY, _SAMPLE, form)) for form in (_INLINE, self._form))
        self.moves_inline = self._form not in (_INLINE, None) and not (
            _SAMPLE in as_stored()
            and as_stored().count(CLOSING) == converted().count(CLOSING)
            and (_SAMPLE in as_stored(_QUESTION, _REPLY)) == (_SAMPLE in converted(_QUESTION, _REPLY))
        )
        """Whether reasoning in the content has to be taken out of it. Otherwise the template prints it well there."""
        speaking = calling | {"content": "Reply."}
        self._joins_content = bool(render(speaking)) and not render(_in_form(speaking, _SAMPLE, self._form))
        """Whether the template takes the content beside a call for reasoning, and so refuses to have both."""

    def adapt(self, reply: Message) -> Message:
        reasoning = reply.get(REASONING, "")
        parts = split_inline(reply) if self.moves_inline or (reasoning and self._form == _INLINE) else None
        if parts and text_of(reply["content"]).lstrip().startswith(OPENING):
            reasoning = "\n\n".join(filter(None, [reasoning, parts[0].strip()]))
            reply = reply | {"content": parts[1].lstrip()}
        if not reasoning:
            return reply
        reply = {key: value for key, value in reply.items() if key != REASONING}
        if self._joins_content and reply["content"] and "tool_calls" in reply:
            reasoning, reply["content"] = f"{reasoning}\n\n{text_of(reply['content'])}", ""
        return _in_form(reply, reasoning, self._form)


def _in_form(reply: Message, reasoning: str, form: str | None) -> Message:
    if form not in (_PART, _INLINE):
        return reply | {form or "reasoning_content": reasoning}
    answer = text_of(reply["content"]) or ""
    parts = [{"type": "thinking", "thinking": reasoning}, *([{"type": "text", "text": answer}] if answer else [])]
    return reply | {"content": parts if form == _PART else inline(reasoning, answer)}
