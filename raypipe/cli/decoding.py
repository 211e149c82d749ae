"""Ids as text that hides nothing."""

from itertools import accumulate, groupby, pairwise

from raypipe.tokenize.base import Tokenizer

_LONGEST_CHARACTER = 4
"""A character has at most so many bytes, and so at most so many tokens."""


class Decoder:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._unspelt: dict[int, str] = {}
        """Names for the special tokens that have no text of their own."""
        if tokenizer:
            specials = {tokenizer.pad_id: "<pad>", tokenizer.bos_id: "<bos>", tokenizer.eos_id: "<eos>"}
            self._unspelt = {
                token: name
                for token, name in specials.items()
                if token is not None and not tokenizer.decode_plain([token])
            }

    def decode(self, ids: list[int]) -> str:
        """Gives the ids themselves where there is no tokenizer."""
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        return "".join(
            name * len(list(run)) if name else self._tokenizer.decode_plain(list(run))
            for name, run in groupby(ids, self._unspelt.get)
        )

    def decode_apart(self, ids: list[int], cuts: list[int]) -> list[str]:
        """Gives the text of all ids, divided where they are cut. A character that a cut runs through goes after it.

        Parts decoded alone would break such characters, and lose the spaces that some tokenizers put between words.
        """
        whole, places = self.decode(ids), [0]
        for cut in cuts:
            head = self.decode(ids[:cut])
            places.append(len(head if whole.startswith(head) else head.rstrip("\ufffd")))
        return [whole[start:stop] for start, stop in pairwise([*accumulate(places, max), len(whole)])]

    def decode_each(self, ids: list[int]) -> list[str]:
        """Gives the text of each id. Each is decoded after a few of those before it, which keeps the cost linear."""
        if self._tokenizer is None:
            return list(map(str, ids))
        texts, start, done = [], 0, 0
        for stop in range(1, len(ids) + 1):
            before, text = self.decode(ids[start:done]), self.decode(ids[start:stop])
            if text.endswith("\ufffd") and stop < len(ids) and stop - done < _LONGEST_CHARACTER:
                texts.append("")
                continue
            texts.append(text[len(before) :] if text.startswith(before) else self.decode(ids[done:stop]))
            start, done = done, stop
        return texts
