"""Encodes chats a piece at a time, where a piece is the text between two control tokens.

`tokenizers` encodes each piece apart too, so any engine for plain text gives its ids. Such an engine gives no offsets.
Where a trained span starts or stops inside a piece, the tokens up to there must spell the text, which places them.
"""

import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers.pre_tokenizers import ByteLevel

from raypipe.tokenize.encoder import Encoder
from raypipe.tokenize.fragments import TEXT, Fragments
from raypipe.tokenize.template import control
from raypipe.util.arrays import Array, gather, id_dtype, offsets_of, ranges, run_of, string_bytes, to_arrow
from raypipe.util.documents import Documents, masked

_NO_TEXT = b"\xff"
"""No UTF-8 has it. It spells the tokens whose place cannot be told from their spelling."""
_SPACE = "▁"
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_KEEP_PLACES = [{"type": "NFC"}, {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
"""Normalizers that move no character of a text which still reads the same after them."""
_ONLY_SPLIT = {"ByteLevel", "Split", "Digits", "Punctuation"}
"""Pre-tokenizers that treat a piece alike wherever it stands."""
_MAY_BE_SPACE = np.array([byte <= 0x20 or byte >= 0x80 for byte in range(256)])


class PieceEncoder:
    def __init__(self, encoder: Encoder, spec: dict[str, Any], spellings: list[bytes]) -> None:
        self._encoder, self._spellings = encoder, pa.array(spellings, pa.large_binary())
        self._widths = np.diff(string_bytes(self._spellings)[1])
        specials = [token for token in spec["added_tokens"] if token["special"]]
        self.controls = {control(token["id"]): token["id"] for token in specials}
        self._strip_left, self._strip_right = ([t["id"] for t in specials if t[side]] for side in ("lstrip", "rstrip"))

    @staticmethod
    def of(encoder: Encoder) -> "PieceEncoder | None":
        """None for a tokenizer that may not give the same ids and labels in this way."""
        spec = json.loads(encoder.json)
        model, splitters = spec["model"], {step["type"] for step in _steps(spec.get("pre_tokenizer"))}
        if (
            model.get("type") != "BPE"
            or model.get("continuing_subword_prefix")
            or model.get("end_of_word_suffix")
            or model.get("unk_token") not in (None, *model["vocab"])
            or not splitters <= _ONLY_SPLIT
            or any(step not in _KEEP_PLACES for step in _steps(spec.get("normalizer")))
        ):
            return None
        spellings = [_NO_TEXT] * encoder.size
        spell = _spell_bytes if "ByteLevel" in splitters else _spell_text
        for token, number in model["vocab"].items():
            spellings[number] = _NO_TEXT if token == model.get("unk_token") else spell(token) or _NO_TEXT
        for token in spec.setdefault("added_tokens", []):
            is_exact = not (token["special"] or token["lstrip"] or token["rstrip"])
            if (number := encoder.reference.token_to_id(token["content"])) != token["id"]:
                return None
            spellings[number] = token["content"].encode() if is_exact else _NO_TEXT
        return PieceEncoder(encoder, spec, spellings)

    def encode(self, chats: Fragments) -> tuple[Documents, Array]:
        """And whether each chat is sure to be right. A token that overlaps a trained fragment is trained."""
        data, offsets = string_bytes(chats.texts)
        chat_offsets, is_text = offsets_of(chats.counts), chats.controls == TEXT
        # A unit is a piece or a control token. The end counts as the start of one more.
        opens = np.ones(len(is_text) + 1, bool)
        opens[1:-1] = ~(is_text[1:] & is_text[:-1])
        opens[chat_offsets] = True
        units = np.flatnonzero(opens)
        is_piece = is_text[units[:-1]]
        piece_offsets = np.append(offsets[units[:-1][is_piece]], len(data))
        buffers = [None, pa.py_buffer(piece_offsets), pa.py_buffer(data)]
        pieces = pa.Array.from_buffers(pa.large_string(), len(piece_offsets) - 1, buffers)
        ids, lengths = self._encoder.encode(pieces.to_pylist())

        unit_lengths = np.ones(len(is_piece), np.int64)
        unit_lengths[is_piece] = lengths
        unit_offsets = offsets_of(unit_lengths)
        tokens, in_piece = np.empty(unit_offsets[-1], id_dtype(self._encoder.size - 1)), is_piece.repeat(unit_lengths)
        tokens[in_piece], tokens[unit_offsets[:-1][~is_piece]] = ids, chats.controls[~is_text]

        firsts = np.zeros(len(opens), np.int64)  # Each fragment's first token.
        firsts[units] = unit_offsets
        edges = np.flatnonzero(~opens[1:-1] & (chats.trained[1:] != chats.trained[:-1])) + 1
        its_units = run_of(units, edges)
        starts, stops = offsets[units[its_units]], offsets[units[its_units + 1]]
        spelt = offsets_of(self._widths.take(tokens))
        first_tokens, token_stops = unit_offsets[its_units], unit_offsets[its_units + 1]
        places = spelt[first_tokens] + offsets[edges] - starts
        after = np.minimum(spelt.searchsorted(places), token_stops)
        firsts[edges] = np.minimum(after - (chats.trained[edges] & (spelt[after] > places)), token_stops)
        mask = chats.trained.repeat(np.diff(np.maximum.accumulate(firsts)))

        sizes = spelt[after] - spelt[first_tokens]
        fits = (spelt[after] >= places) & (sizes <= stops - starts)
        checked = np.flatnonzero(fits & (np.diff(its_units, append=-1) != 0))  # A piece's last edge covers the others.
        needed = tokens[ranges(first_tokens[checked], (after - first_tokens)[checked])]
        theirs = string_bytes(self._spellings.take(to_arrow(needed)))[0]
        differing = np.flatnonzero(theirs != gather(data, starts[checked], sizes[checked]))
        misspelt = checked[run_of(offsets_of(sizes[checked]), differing)]

        is_sure = np.ones(len(chats.counts), bool)
        unsure = np.concatenate([edges[~fits], edges[misspelt], *self._stripping(chats, data, offsets)])
        is_sure[run_of(chat_offsets, unsure)] = False
        return Documents.of(tokens, np.diff(firsts[chat_offsets]), labels=masked(tokens, mask)), is_sure

    def _stripping(self, chats: Fragments, data: Array, offsets: Array) -> list[Array]:
        """The control tokens that may swallow white space beside them."""
        found = []
        for ids, side in (self._strip_left, -1), (self._strip_right, 1):
            at = np.flatnonzero(np.isin(chats.controls, ids)) if ids else np.arange(0)
            at = at[(at + side >= 0) & (at + side < len(chats.controls))]
            at = at[chats.controls[at + side] == TEXT]
            found.append(at[_MAY_BE_SPACE[data[offsets[at] + min(side, 0)]]])
        return found


def _steps(part: Any) -> list[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        return [step for each in part.get("normalizers", part.get("pretokenizers")) for step in _steps(each)]
    return [part] if part else []


def _byte_letters() -> dict[int, int]:
    """In a byte-level vocabulary, bytes that do not print stand as the letters from U+0100 on."""
    letters = set(map(ord, ByteLevel.alphabet()))
    table = dict.fromkeys(range(256), 0x100) | {letter: letter for letter in letters if letter < 256}
    return table | dict(enumerate(sorted(set(range(256)) - letters), 0x100))


_BYTE_OF = _byte_letters()


def _spell_bytes(token: str) -> bytes:
    try:
        return token.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:
        return _NO_TEXT


def _spell_text(token: str) -> bytes:
    return bytes.fromhex(found[1]) if (found := _BYTE_TOKEN.fullmatch(token)) else token.replace(_SPACE, " ").encode()
