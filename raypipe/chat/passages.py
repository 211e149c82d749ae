"""Encodes chats a passage at a time, where a passage is the text between two control tokens.

`tokenizers` encodes each passage apart too, so any backend for plain text gives its ids, though not their offsets.
Where a trained span starts or stops inside a passage, the tokens up to there must spell the text, which places them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers.pre_tokenizers import ByteLevel

from raypipe.chat.fragments import TEXT, Fragments
from raypipe.chat.template import OPEN, control
from raypipe.tokenize.encoder import Encoder
from raypipe.util.arrays import (
    Array,
    gather,
    id_dtype,
    offsets_of,
    ranges,
    run_of,
    string_bytes,
)
from raypipe.util.documents import Documents, masked

_NO_TEXT = b"\xff"
"""No UTF-8 has it. It spells the tokens whose place cannot be told from their spelling."""
_SPACE = "▁"
_LEAD = OPEN
_LEAD_TOKENS = [_SPACE, *(f"<0x{byte:02X}>" for byte in _LEAD.encode())]
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_KEEP_PLACES = [{"type": "NFC"}, {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
"""Normalizers that move no character of a text which still reads the same after them."""
_ONLY_SPLIT = {"ByteLevel", "Split", "Digits", "Punctuation"}
"""Pre-tokenizers that treat a passage alike wherever it stands."""
_MAY_BE_SPACE = np.array([byte <= 0x20 or byte >= 0x80 for byte in range(256)])


class PassageEncoder:
    def __init__(self, encoder: Encoder, spec: dict[str, Any], spaced: str) -> None:
        self._encoder, self._spaced = encoder, spaced
        """Which passages get a space in front if they lack one: Metaspace's `always`, `first` or `never`."""
        self._spellings = pa.array(_spell_all(spec, encoder.size), pa.large_binary())
        self._widths = np.diff(string_bytes(self._spellings)[1])
        specials = [token for token in spec["added_tokens"] if token["special"]]
        self.controls = {control(token["id"]): token["id"] for token in specials}
        self._strip_left, self._strip_right = ([t["id"] for t in specials if t[side]] for side in ("lstrip", "rstrip"))

    @staticmethod
    def of(encoder: Encoder) -> "PassageEncoder | None":
        """Gives None for a tokenizer that may not give the same ids and labels in this way."""
        spec = {"added_tokens": []} | json.loads(encoder.json)
        model, splitters, spaced = spec["model"], _steps(spec.get("pre_tokenizer")), "never"
        match splitters:
            case [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": spaced}]:
                splitters = []
        is_suited = (
            model.get("type") == "BPE"
            and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
            and model.get("unk_token") in (None, *model["vocab"])
            and all(step["type"] in _ONLY_SPLIT for step in splitters)
            and all(step in _KEEP_PLACES for step in _steps(spec.get("normalizer")))
            and all(encoder.reference.token_to_id(token["content"]) == token["id"] for token in spec["added_tokens"])
            and (spaced != "first" or _keeps_lead_apart(encoder, model))
        )
        return PassageEncoder(encoder, spec, spaced) if is_suited else None

    def encode(self, chats: Fragments) -> tuple[Documents, Array]:
        """Also tells which chats are sure to be right. A token that overlaps a trained fragment is trained."""
        data, offsets = string_bytes(chats.texts)
        chat_offsets, is_text = offsets_of(chats.counts), chats.controls == TEXT
        opens_chat = np.zeros(len(offsets), bool)
        opens_chat[chat_offsets] = True
        # A unit is a passage or a control token. The end counts as the start of one more.
        opens = opens_chat.copy()
        opens[1:-1] |= ~(is_text[1:] & is_text[:-1])
        units = np.flatnonzero(opens)
        passages = units[:-1][is_passage := is_text[units[:-1]]]
        ids, lengths = self._encode_passages(data, np.append(offsets[passages], len(data)), opens_chat[passages])

        unit_lengths = np.ones(len(is_passage), np.int64)
        unit_lengths[is_passage] = lengths
        unit_offsets = offsets_of(unit_lengths)
        tokens = np.empty(unit_offsets[-1], id_dtype(self._encoder.size - 1))
        tokens[is_passage.repeat(unit_lengths)], tokens[unit_offsets[:-1][~is_passage]] = ids, chats.controls[~is_text]

        edges = np.flatnonzero(~opens[1:-1] & (chats.trained[1:] != chats.trained[:-1])) + 1
        bounds = run_of(units, edges) + np.array([[0], [1]])
        may_be_spaced = opens_chat[units[bounds[0]]] & (self._spaced == "first") | (self._spaced == "always")
        after, straddles, is_placed = self._place(
            offsets[edges], data, offsets[units[bounds]], tokens, unit_offsets[bounds], may_be_spaced
        )
        firsts = np.zeros(len(opens), np.int64)  # The first token that has each fragment's label.
        firsts[units], firsts[edges] = unit_offsets, after - (straddles & chats.trained[edges])
        mask = chats.trained.repeat(np.diff(np.maximum.accumulate(firsts)))

        is_sure = np.ones(len(chats.counts), bool)
        unsure = np.concatenate([edges[~is_placed], *self._stripping(chats, data, offsets)])
        is_sure[run_of(chat_offsets, unsure)] = False
        return Documents.of(tokens, np.diff(firsts[chat_offsets]), labels=masked(tokens, mask)), is_sure

    def _encode_passages(self, data: Array, offsets: Array, is_first: Array) -> tuple[Array, Array]:
        if self._spaced != "first":
            return self._encoder.encode(_strings(data, offsets))
        # Alone, each passage would count as the first. So the others follow a lead, whose tokens are then dropped.
        lead, sizes = np.frombuffer(_LEAD.encode(), np.uint8), np.diff(offsets)
        starts = np.column_stack([np.full(len(sizes), len(data)), offsets[:-1]])
        sizes = np.column_stack([~is_first * len(lead), sizes])
        led = gather(np.concatenate([data, lead]), starts.ravel(), sizes.ravel())
        ids, lengths = self._encoder.encode(_strings(led, offsets_of(sizes.sum(axis=1))))
        dropped = ~is_first * len(_LEAD_TOKENS)
        return gather(ids, offsets_of(lengths)[:-1] + dropped, lengths - dropped), lengths - dropped

    def _place(
        self, edges: Array, data: Array, bounds: Array, tokens: Array, token_bounds: Array, may_be_spaced: Array
    ) -> tuple[Array, Array, Array]:
        """Gives the first token after each place in the bytes, whether one straddles it, and whether that is sure.

        The bounds are where each one's passage starts and stops, among the bytes and among the tokens.
        """
        (starts, stops), (first_tokens, token_stops) = bounds, token_bounds
        spelt = offsets_of(self._widths.take(tokens) if len(edges) else edges)
        is_spaced = may_be_spaced & (data[starts] != ord(" "))
        origins = spelt[first_tokens] + is_spaced
        wanted = origins + edges - starts
        after = np.minimum(spelt.searchsorted(wanted), token_stops)
        sizes = spelt[after] - origins
        is_sure = (spelt[after] >= wanted) & (sizes <= stops - starts)

        checked = np.flatnonzero(is_sure & (np.diff(starts, append=-1) != 0))  # A passage's last covers its others.
        needed = tokens[ranges(first_tokens[checked], (after - first_tokens)[checked])]
        theirs = string_bytes(self._spellings.take(needed))[0]
        is_spaced, sizes = is_spaced[checked], sizes[checked]
        ours = np.insert(gather(data, starts[checked], sizes), offsets_of(sizes)[:-1][is_spaced], ord(" "))
        is_sure[checked[run_of(offsets_of(sizes + is_spaced), np.flatnonzero(theirs != ours))]] = False
        return after, spelt[after] > wanted, is_sure

    def _stripping(self, chats: Fragments, data: Array, offsets: Array) -> Iterator[Array]:
        """The control tokens that may swallow white space beside them."""
        for ids, side in (self._strip_left, -1), (self._strip_right, 1):
            if ids:
                at = np.flatnonzero(np.isin(chats.controls, ids))
                at = at[(at + side >= 0) & (at + side < len(chats.controls))]
                at = at[chats.controls[at + side] == TEXT]
                yield at[_MAY_BE_SPACE[data[offsets[at] + min(side, 0)]]]


def _strings(data: Array, offsets: Array) -> pa.Array:
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])


def _keeps_lead_apart(encoder: Encoder, model: dict[str, Any]) -> bool:
    """No merge can join the lead to what follows, if its last byte is a token that is part of no other."""
    return (
        not model.get("ignore_merges")
        and encoder.reference.encode(_LEAD, add_special_tokens=False).tokens == _LEAD_TOKENS
        and sum(_LEAD_TOKENS[-1] in token or _LEAD in token for token in model["vocab"]) == 1
    )


def _spell_all(spec: dict[str, Any], size: int) -> list[bytes]:
    spellings, model = [_NO_TEXT] * size, spec["model"]
    is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(spec.get("pre_tokenizer")))
    spell = _spell_bytes if is_byte_level else _spell_text
    for token, number in model["vocab"].items():
        if token and token != model.get("unk_token"):
            spellings[number] = spell(token)
    for token in spec["added_tokens"]:
        is_exact = not (token["special"] or token["lstrip"] or token["rstrip"])
        spellings[token["id"]] = token["content"].encode() if is_exact else _NO_TEXT
    return spellings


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
