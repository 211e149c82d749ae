"""Decoding ids to text. The usual decoders treat each token alone, so the text of each id is worked out only once."""

import json
from collections.abc import Callable

import tokenizers

from raypipe.tokenize.specs import steps
from raypipe.tokenize.words.vocabularies import byte_characters

_DAMAGED = "\ufffd".encode()


class _TokenTexts(dict[int, bytes]):
    def __init__(self, find: Callable[[int], bytes]) -> None:
        self._find = find

    def __missing__(self, token: int) -> bytes:
        text = self[token] = self._find(token)
        return text


class TokenDecoder:
    """Decodes ids to the same text as the reference does, with special tokens spelt out."""

    def __init__(self, reference: tokenizers.Tokenizer) -> None:
        self._reference, self._bytes = reference, {one: byte for byte, one in enumerate(byte_characters())}
        self._is_bytes, self._is_by_token = False, True
        match steps(None if reference.decoder is None else json.loads(reference.decoder.__getstate__())):
            case [{"type": "ByteLevel"}]:
                self._is_bytes = True
            case [{"type": "WordPiece" | "Metaspace"}]:
                pass
            case [{"type": "Replace"}, {"type": "ByteFallback"}, {"type": "Fuse"}, *rest]:
                self._is_by_token = rest in ([], [{"type": "Strip", "content": " ", "start": 1, "stop": 0}])
            case _:
                self._is_by_token = False
        self._first = _TokenTexts(lambda token: self._by_reference([token]).encode())
        self._later = _TokenTexts(self._bytes_of if self._is_bytes else self._later_text)

    def decode(self, ids: list[int]) -> str:
        if self._is_bytes:
            return b"".join(map(self._later.__getitem__, ids)).decode(errors="replace")
        # A first token is decoded differently, and if its text is empty, the next may count as the first. The bytes of
        # one character decode only together. Both cases go to the reference.
        if self._is_by_token and ids and (first := self._first[ids[0]]):
            text = first + b"".join(map(self._later.__getitem__, ids[1:]))
            if _DAMAGED not in text:
                return text.decode()
        return self._by_reference(ids)

    def _by_reference(self, ids: list[int]) -> str:
        return self._reference.decode(ids, skip_special_tokens=False)

    def _later_text(self, token: int) -> bytes:
        return self._by_reference([token, token]).encode()[len(self._first[token]) :]

    def _bytes_of(self, token: int) -> bytes:
        spelling = self._reference.id_to_token(token) or ""
        try:
            return bytes(map(self._bytes.__getitem__, spelling))
        except KeyError:  # An added token need not be spelt in the characters that stand for bytes.
            return spelling.encode()
