"""Finds each reply in a rendered chat.

Most chat templates do not say where a reply is. So the chat is rendered again with a placeholder for the reply: what
the two renderings share before and after the placeholder is the template's, and the rest is the reply.
"""

import re
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from raypipe.chat.closing import Closing, last_word
from raypipe.chat.messages import SPELLINGS, Message
from raypipe.chat.parts import text_of
from raypipe.chat.template import OPEN, PLACEHOLDER, ChatTemplate, Span, turn
from raypipe.chat.unusable import unusable
from raypipe.errors import SampleError

Variables = Mapping[str, Any]

REMEDY = "Give a tokenizer.chat_template that marks replies with {% generation %} and {% endgeneration %}."
_STAND_IN = turn("assistant")
_REPLIES_IN_EXCERPT = 6
_UNFINISHED_TAG = re.compile(rf"(<[^<>\s]*|{OPEN}\d*)\Z")


class Reply(NamedTuple):
    start: int
    end: int
    """Where the reply's own text ends, and the closing starts."""
    stop: int
    later_start: int = 0
    later_stop: int = 0
    """Some templates print the content beside a tool call only after the tool's result."""

    @property
    def spans(self) -> list[Span]:
        later = [(self.later_start, self.later_stop)] if self.later_start < self.later_stop else []
        return [(self.start, self.stop), *later]


class ReplyFinder:
    def __init__(self, template: ChatTemplate, eos: str | None, sample_with_call: list[Message]) -> None:
        self._template, self._sample_with_call = template, sample_with_call
        self._printed_beside_content = [
            "tool_calls",
            *(key for key in SPELLINGS["reasoning"] if key in template.source),
        ]
        start, _, between, _, end = self._around_messages({})
        self.closing = Closing(start, between, end, eos, template.source)

    def find(self, messages: list[Message], variables: Variables, text: str) -> list[Reply]:
        """Finds each of the assistant's messages in `text`, which is the rendering of all messages."""
        numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if not numbers:
            return []
        if replies := self._find_verbatim(messages, variables, text, numbers):
            return replies
        if len(numbers) > _REPLIES_IN_EXCERPT + 2:
            with suppress(SampleError):
                return self._find_in_excerpts(messages, variables, text, numbers)
        return [self._find_one(messages, variables, text, number) for number in numbers]

    def _find_verbatim(
        self, messages: list[Message], variables: Variables, text: str, numbers: list[int]
    ) -> list[Reply]:
        """Finds all replies from one more rendering, if the template prints their content and nothing else of them."""
        if any(key in messages[number] for key in self._printed_beside_content for number in numbers):
            return []
        outline = [_STAND_IN if message["role"] == "assistant" else message for message in messages]
        first, *gaps = (self._template.attempt(outline, variables) or "").split(PLACEHOLDER)
        if len(gaps) != len(numbers) or not text.startswith(first):
            return []
        replies, start = [], len(first)
        for number, gap in zip(numbers, gaps):
            content = self._template.as_rendered(str(text_of(messages[number]["content"])))
            for printed in content, content.strip(), content.lstrip(), content.rstrip():
                if text.startswith(printed, start) and text.startswith(gap, end := start + len(printed)):
                    break
            else:
                return []
            replies.append(Reply(start, end, end + self.closing.length(gap)))
            start = end + len(gap)
        return replies if start == len(text) else []

    def _find_in_excerpts(
        self, messages: list[Message], variables: Variables, text: str, numbers: list[int]
    ) -> list[Reply]:
        """Finds a few replies at a time in a short excerpt, so that the work grows only with the chat's length.

        An excerpt starts at a reply that is already placed, and from there it must read just as the whole text does.
        """
        questions = [number for number, message in enumerate(messages) if message["role"] == "user"]
        system = range(min([numbers[0], *questions[:1]]))
        # Templates print a reply differently if it is the last, or if it comes after the last question.
        ending = {numbers[-1], *(number - back for number in questions[-1:] for back in (0, 1))}
        replies: list[Reply] = []
        for first in range(0, len(numbers), _REPLIES_IN_EXCERPT):
            last = first + _REPLIES_IN_EXCERPT
            group = numbers[max(first - 1, 0) : last]
            begin, stop = group[0] if first else 0, numbers[last] if last < len(numbers) else len(messages)
            asked = bisect_left(questions, begin)
            kept = {*system, *questions[max(asked - 1, 0) : asked], *range(begin, stop)}
            chosen = sorted(kept | {number for number in ending if number >= stop})
            excerpt = [messages[number] for number in chosen]
            own = self._template.render(excerpt, variables)
            found = [self._find_one(excerpt, variables, own, chosen.index(number)) for number in group]
            known, at = (found.pop(0).stop, replies[-1].stop) if first else (0, 0)
            if not text.startswith(own[known : found[-1].stop], at):
                raise unusable("reads differently in an excerpt than in the whole chat.")
            replies += [Reply(*(place - known + at for place in reply)) for reply in found]
        return replies

    def _find_one(self, messages: list[Message], variables: Variables, text: str, number: int) -> Reply:
        earlier, later = messages[:number], messages[number + 1 :]
        outline = self._template.attempt([*earlier, _STAND_IN, *later], variables)
        if is_refused := outline is None:  # As a tool's result is, without its call.
            others = [message for message in later if message["role"] in ("user", "assistant")]
            others = [turn(message["role"], message["content"] or "") for message in others]
            outline = self._template.attempt([*earlier, _STAND_IN, *others], variables)
        before, *after = (outline or "").split(PLACEHOLDER)
        start = self._find_start(earlier, variables, text, before if len(after) == 1 else None)
        stop = None
        if start is not None:
            is_call = "tool_calls" in messages[number]
            if len(after) == 1 and not is_refused and not (is_call and later and self.results_need_call):
                length = self.closing.length(after[0])
                if text.endswith(after[0][length:]):
                    stop = len(text) - len(after[0]) + length
                    if start <= stop - length and text.endswith(after[0]):
                        return Reply(start, stop - length, stop)
            if stop is None:
                stop = self._find_stop(messages, variables, text, number)
        if start is None or stop is None or stop < start:
            raise unusable(f"has a reply (message {number}) whose place in the template's text is unclear. {REMEDY}")
        reply = Reply(start, last_word(text, start, stop), stop)
        if "tool_calls" in messages[number] and messages[number]["content"] and self.results_need_call:
            chat = [*earlier, messages[number] | _STAND_IN, *later]
            before, *after = (self._template.attempt(chat, variables) or "").split(PLACEHOLDER)
            if len(after) == 1 and len(before) >= stop and text.startswith(before) and text.endswith(after[0]):
                later_stop = len(text) - len(after[0]) + self.closing.length(after[0])
                return reply._replace(later_start=len(before), later_stop=later_stop)
        return reply

    def _find_start(self, earlier: list[Message], variables: Variables, text: str, before: str | None) -> int | None:
        shared = shared_length(before or "", text)
        if before is not None and not before[shared:].strip():
            return shared
        # The template opens this kind of reply differently, so start where the model would at inference.
        prompt = self._template.attempt(earlier, variables, prompt=True)
        if prompt and text.startswith(prompt) and prompt != self._template.attempt(earlier, variables):
            return len(prompt)
        # Failing that, start where its header departs from a plain reply's.
        if before and any(header[1:].endswith(before[shared:]) for header in self._around_messages(variables)[1::2]):
            return self._outside_tags(text, shared)
        return None

    def _find_stop(self, messages: list[Message], variables: Variables, text: str, number: int) -> int | None:
        """A reply stops where the text begins that the following message adds to a chat."""
        if number + 1 == len(messages):
            return len(text.rstrip())
        turns, following = messages[: number + 1], messages[number + 1] | {"content": PLACEHOLDER}
        without, with_it, whole = (
            self._template.attempt(chat, variables) or ""
            for chat in (turns, [*turns, following], [*turns, following, *messages[number + 2 :]])
        )
        if not (without and PLACEHOLDER in with_it and PLACEHOLDER in whole):
            return None
        with_it, whole = with_it.split(PLACEHOLDER)[0], whole.split(PLACEHOLDER)[0]
        shared = self._outside_tags(with_it, shared_length(without, with_it))
        header = with_it[shared:]
        if not whole.endswith(header) or not text.startswith(through := whole.removesuffix(header).rstrip()):
            return None
        is_open = without[shared:].strip() and not (self.closing.text and through.endswith(self.closing.text))
        if is_open or self.closing.is_left_to_next_speaker:
            return len(through) + self.closing.length(text, len(through))
        return len(through)

    def _outside_tags(self, text: str, place: int) -> int:
        """Two tags that differ may start alike, so a place inside one moves to its start."""
        tag = _UNFINISHED_TAG.search(text, max(place - 40, 0), place)
        return tag.start() if tag else place

    @cached_property
    def results_need_call(self) -> bool:
        """Whether a tool's result is printed as a part of its call, so that a placeholder for the call hides it."""
        question, _, result, reply = self._sample_with_call
        with_call, without = (
            result["content"] in (self._template.attempt(chat, {}) or "")
            for chat in (self._sample_with_call, [question, _STAND_IN, result, reply])
        )
        return with_call and not without

    def _around_messages(self, variables: Variables) -> list[str]:
        """The template's five texts around two questions and their replies."""
        chat = [turn("user", "Sample question"), _STAND_IN] * 2
        first, *rest = self._template.render(chat, variables).split(PLACEHOLDER)
        if len(rest) != 2:
            raise unusable(f"has replies whose place in the template's text is unclear. {REMEDY}")
        pairs = [text.split("Sample question") for text in (first, rest[0])]
        return [pairs[0][0], pairs[0][-1], pairs[1][0], pairs[1][-1], rest[1]]


def shared_length(first: str, second: str) -> int:
    """The length of the common prefix."""
    return bisect_left(range(len(first)), True, key=lambda last: not second.startswith(first[: last + 1]))
