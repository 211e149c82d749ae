"""How much of what a template prints after a reply is trained: all through the token that stops generation."""

import re

from raypipe.chat.template import CLOSE, OPEN

_CONTROL = re.compile(rf"\s*{OPEN}\d+{CLOSE}")
_TAG = re.compile(rf"\s*(?:{OPEN}\d+{CLOSE}|<[^<>\s{OPEN}]+>|\[[^\[\]\s{OPEN}]+\])")
"""A control token, or text like `<|end|>`: not every tokenizer declares its template's tags as special."""
_WORD = re.compile(rf"{_TAG.pattern}|\s*(?:\w+|\S)")


class Closing:
    """A closing is learnt from the template's text before a chat, between a reply and a question, and at the end."""

    def __init__(self, start: str, between: str, end: str, eos: str | None, source: str) -> None:
        self._between, self._end, self._eos, self._source = between, end.rstrip(), eos, source
        openers, at = set(), 0
        while tag := _TAG.match(start, at):
            openers.add(tag[0].strip())
            at = tag.end()
        self.text = ""
        """What follows a reply wherever it stands."""
        for word, other in zip(_WORD.findall(between), _WORD.findall(end)):
            # Some templates end every chat with the header of one more turn.
            if word != other or (self.text and word.strip() in openers - {eos}):
                break
            self.text += word
            if word.strip() == eos:
                break

    @property
    def is_left_to_next_speaker(self) -> bool:
        return not self._end

    def length(self, text: str, end: int = 0) -> int:
        """How many characters close the reply whose own text stops at `end`."""
        if self.text and text.startswith(self.text, end):
            stop = end + len(self.text)
        elif (tag := _TAG.match(text, end)) and self._is_the_templates(tag[0]):
            stop = tag.end()  # A closing token for this place only, or the next speaker's token.
        else:
            return len(self._end) if len(text) - end < len(self._end) + 8 and text[end:].rstrip() == self._end else 0
        following = _CONTROL.match(text, stop)
        if self._eos and following and following[0].strip() == self._eos and not text.endswith(self._eos, end, stop):
            stop = following.end()
        return stop - end

    def is_settled_by(self, text: str) -> bool:
        """Whether `length` is the same whatever plain words follow this text."""
        if self.text and text.startswith(self.text):
            return True
        return bool(_CONTROL.match(text)) and not self.text.startswith(text)

    def _is_the_templates(self, tag: str) -> bool:
        """Tells whether a tag is the template's, and not the start of the next message's own text."""
        return tag.endswith(CLOSE) or tag.strip() in self._source or self._between.startswith(tag)


def last_word(text: str, start: int, stop: int) -> int:
    """Where the last tag or word between two places starts."""
    return max((word.start() for word in _WORD.finditer(text, max(start, stop - 100), stop)), default=stop)


def last_tag(text: str) -> str | None:
    """The tag that a text ends with, such as `<|end|>`."""
    return next((tag[0].strip() for tag in _TAG.finditer(text) if tag.end() == len(text)), None)
