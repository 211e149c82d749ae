"""Cuts texts into words, and remembers the ids of a bounded number of distinct ones."""

from collections.abc import Callable

import numpy as np

from raypipe.tokenize.words.recipe import BEFORE, BETWEEN, Recipe
from raypipe.tokenize.words.vocabularies import MARK
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled, compiled_step, signed, unsigned

_MOST_WORDS, _MOST_BYTES, _MOST_IDS = 3 * 2**17, 2**23, 2**22
"""The most words, bytes of words and ids in a cache. At any of these it is emptied, so it stays within about 45 MiB."""
_USUAL_BYTES = 2**21
"""How much text one call usually brings at most. A cache's buffers are made larger only for a call that needs it."""

_KEY_BYTES, _SLOT_IDS = 15, 3
"""How many of a word's bytes and ids fit into a slot of the hash table.

A slot has 32 bytes, so most words take one read from memory. It holds 15 bytes of the word, the word's length, three
ids and their count. A longer word is hashed. For such a word, or one with more ids, the count is replaced by
`_NUMBERED` plus the word's number.
"""
_NUMBERED = _SLOT_IDS + 1
_MASKS = np.array([[2 ** (8 * min(size, 8)) - 1, 2 ** (8 * max(size - 8, 0)) - 1] for size in range(16)], np.uint64)
_MASKS = _MASKS.view(np.int64)
_WORDS_AT_ONCE = 256
_SCATTER = -0x61C8864680B583EB
_LEADS = ("never", "always", "if missing")
_ALWAYS, _IF_MISSING = _LEADS.index("always"), _LEADS.index("if missing")
_SPACE, _MARK = ord(" "), int.from_bytes(MARK.encode(), "little")


class WordCache:
    """Encodes texts a word at a time, and remembers the ids of each word.

    A cache serves one thread at a time. After an exception it may hold words without ids, and must be dropped.
    """

    def __init__(self, recipe: Recipe, encode_words: Callable[[Array, Array], tuple[Array, Array]]) -> None:
        """`encode_words` takes bytes and the offsets of words among them, and gives ids and the words' offsets."""
        self._cuts, self._lead, self._encode_words = recipe.cuts.T.ravel(), _LEADS.index(recipe.lead), encode_words
        self._room = self._num_words = self._num_bytes = self._num_ids = 0

    def _empty(self, room: int) -> None:
        self._room, self._num_words, self._num_bytes, self._num_ids = room, 0, 0, 0
        size = 4 * 2 ** _MOST_WORDS.bit_length()
        memory = np.zeros(size + 4, np.int64)
        # The table is aligned, so that no slot lies across two of the processor's cache lines.
        self._keys = memory[-memory.ctypes.data // 8 % 4 :][:size]
        self._values = self._keys.view(np.uint32)
        # For each word by its number: its bytes, its ids and its slot. Only the part that is written takes memory.
        self._spelt, self._ids = np.empty(_MOST_BYTES + room, np.uint8), np.empty(_MOST_IDS, np.uint32)
        self._byte_offsets, self._id_offsets, self._slots = np.zeros((3, _MOST_WORDS + room), np.uint32)
        # For one call: a text with the 8 bytes from each of its places on, its words' ends, and the ids so far.
        self._text = np.zeros(room, np.uint8)
        self._eights = np.ndarray(room - 7, "<i8", self._text.data, strides=1)
        self._ends, self._found, self._gaps = (np.empty(each * room, np.uint32) for each in (1, _SLOT_IDS, 2))
        self._sought = np.empty((_WORDS_AT_ONCE, 4), np.int64)

    def encode(self, data: Array, offsets: Array) -> tuple[Array, Array]:
        """Takes the bytes and offsets of texts. Gives all ids end to end, and how many each text has."""
        room = len(data) + len(offsets) + 2 * _KEY_BYTES
        is_full = self._num_words >= _MOST_WORDS or self._num_bytes > _MOST_BYTES or self._num_ids > _MOST_IDS
        if is_full or not room <= self._room <= max(room, _USUAL_BYTES):
            self._empty(max(room, _USUAL_BYTES))
        first, stops = self._num_words, np.empty((len(offsets) - 1, 2), np.int64)
        self._num_words, self._num_bytes, count = _look_up(
            *(data, offsets, self._cuts, self._lead, self._text, self._eights, self._ends, self._sought),
            *(self._keys, self._values, self._spelt, self._byte_offsets, self._id_offsets, self._slots),
            *(first, _MOST_WORDS, self._found, self._gaps, stops),
        )
        if self._num_words > first:
            count += self._store(first)
        ids, lengths = np.empty(count, np.uint32), np.empty(len(stops), np.int64)
        _fill_gaps(self._found, self._gaps, stops, self._ids, self._id_offsets, ids, lengths)
        return ids, lengths

    def _store(self, first: int) -> int:
        """Encodes the new words. Gives how many ids they add to the texts."""
        ids, offsets = self._encode_words(self._spelt, self._byte_offsets[first : self._num_words + 1])
        start, self._num_ids = self._num_ids, self._num_ids + len(ids)
        if self._num_ids > _MOST_IDS:
            self._ids = np.resize(self._ids[:start], self._num_ids)
        self._ids[start : self._num_ids] = ids
        return _store(offsets, first, self._ids, self._id_offsets, self._slots, self._values)


@compiled
def _look_up(
    data: Array,
    offsets: Array,
    cuts: Array,
    lead: int,
    text: Array,
    eights: Array,
    ends: Array,
    sought: Array,
    keys: Array,
    values: Array,
    spelt: Array,
    byte_offsets: Array,
    id_offsets: Array,
    slots: Array,
    first_new: int,
    most_words: int,
    found: Array,
    gaps: Array,
    stops: Array,
) -> tuple[int, int, int]:
    """Cuts texts into words, looks each word up, and adds the new words to the cache.

    Ids that a slot holds are copied to `found`. Any other word becomes an entry of `gaps`: its place in `found`, and
    its number. `stops` gets the counts of found ids and of gaps after each text. A new word has no ids yet, so its end
    in `id_offsets` counts its uses for now.

    Gives the cache's numbers of words and of bytes, and the number of the texts' ids without those of new words.
    """
    num_words, num_bytes, mask = first_new, signed(byte_offsets[first_new]), len(keys) - 4
    num_found = num_gaps = num_known = 0
    for number in range(len(stops)):
        size = offsets[number + 1] - offsets[number]
        start = _copy_text(data, offsets[number], size, lead, text, eights)
        count = _find_ends(eights, start, size, cuts, ends)
        for word in range(count):
            row = unsigned(word % _WORDS_AT_ONCE)
            if not row:
                _seek_ahead(eights, start, ends[word:count], keys, sought)
            low, high, slot, length = sought[row, 0], sought[row, 1], sought[row, 2], ends[unsigned(word)] - start
            if length > _KEY_BYTES:
                low, high = _hash_long_word(eights, start, length, low), high | length
                slot = (low ^ low >> 29) * _SCATTER >> 38 & mask

            # `held` becomes what the word's slot holds: its count of ids, or `_NUMBERED` plus its number.
            held = -1
            while keys[unsigned(slot + 1)]:
                if (keys[unsigned(slot)] == low) & (keys[unsigned(slot + 1)] == high):
                    held = signed(values[unsigned(2 * slot + 7)])
                    if length <= _KEY_BYTES:
                        break
                    at, other = 0, byte_offsets[held - _NUMBERED]
                    while at < length and spelt[unsigned(other + at)] == text[unsigned(start + at)]:
                        at += 1
                    if at == length:
                        break
                held, slot = -1, slot + 4 & mask

            if held < 0:  # The word is new, and `slot` is free.
                held, slots[num_words] = _NUMBERED + num_words, 0
                if num_words < most_words:
                    keys[slot], keys[slot + 1], values[2 * slot + 7] = low, high, held
                    slots[num_words] = (2 * slot + 4) * (length <= _KEY_BYTES)
                for at in range(unsigned(length)):
                    spelt[unsigned(num_bytes) + at] = text[unsigned(start) + at]
                num_words, num_bytes = num_words + 1, num_bytes + length
                byte_offsets[num_words] = num_bytes
            if held < _NUMBERED:
                for at in range(_SLOT_IDS):
                    found[unsigned(num_found + at)] = values[unsigned(2 * slot + 4 + at)]
                num_found += held
            else:
                held -= _NUMBERED
                gaps[unsigned(2 * num_gaps)], gaps[unsigned(2 * num_gaps + 1)] = num_found, held
                num_gaps += 1
                if held < first_new:
                    num_known += signed(id_offsets[unsigned(held + 1)]) - id_offsets[unsigned(held)]
                else:
                    id_offsets[unsigned(held + 1)] += 1
            start += length
        stops[number, 0], stops[number, 1] = num_found, num_gaps
    return num_words, num_bytes, num_found + num_known


@compiled_step
def _copy_text(data: Array, source: int, size: int, lead: int, text: Array, eights: Array) -> int:
    """Copies one text to `text`, after a space. Gives the place where its first word starts, which is 0 or 1."""
    if source < 0 or size < 0 or source + size > len(data):
        raise ValueError("A text lies outside its array.")
    for at in range(unsigned(size)):
        text[at + unsigned(1)] = data[unsigned(source) + at]
    text[0], text[size + 1] = _SPACE, 0
    has_lead = (text[1] == _SPACE) | (eights[1] & 0xFFFFFF == _MARK)
    return 0 if lead == _ALWAYS or (lead == _IF_MISSING and not has_lead) else 1


@compiled_step
def _find_ends(eights: Array, start: int, size: int, cuts: Array, ends: Array) -> int:
    """Writes the place at which each word ends to `ends`, and gives the number of words.

    The loop has no branch, as no processor could predict where words end. It writes every place, and keeps a place by
    counting it.
    """
    count = pending = 0
    for at in range(start, size):
        rule = cuts[unsigned(eights[unsigned(at)] & 0xFFFF)]
        ends[unsigned(count)] = at
        count += (pending | rule & BEFORE != 0) & (at > start)
        pending = rule & BETWEEN
    ends[count] = size
    count += pending != 0
    ends[count] = size + 1
    return count + (size > 0)


@compiled_step
def _seek_ahead(eights: Array, start: int, ends: Array, keys: Array, sought: Array) -> None:
    """Fills a row of `sought` for each of the next words, with the two halves of its key and its first slot.

    The row's last number is read from that slot, and is never used. Reading with no branch lets the processor wait for
    many slots at once.
    """
    for word in range(unsigned(min(len(ends), _WORDS_AT_ONCE))):
        length = min(ends[word] - start, _KEY_BYTES + 1)
        low = eights[unsigned(start)] & _MASKS[unsigned(min(length, _KEY_BYTES)), 0]
        high = eights[unsigned(start + 8)] & _MASKS[unsigned(length & _KEY_BYTES), 1] | length << 56
        slot = (low ^ low >> 29 ^ high * _SCATTER) * _SCATTER >> 38 & len(keys) - 4
        sought[word, 0], sought[word, 1], sought[word, 2] = low, high, slot
        sought[word, 3] = keys[unsigned(slot + 1)]
        start = signed(ends[word])


@compiled_step
def _hash_long_word(eights: Array, start: int, length: int, hashed: int) -> int:
    """Mixes in the word's bytes, eight at a time. The last eight may overlap those before them."""
    for stop in range(8, length + 8, 8):
        hashed = (hashed ^ hashed >> 29) * _SCATTER + eights[start + min(stop, length) - 8]
    return hashed


@compiled
def _store(offsets: Array, first: int, ids: Array, id_offsets: Array, slots: Array, values: Array) -> int:
    """Notes where the new words' ids are, and copies those that fit into slots. Gives how many ids they add in all."""
    total = 0
    for word in range(len(offsets) - 1):
        start, count, slot = id_offsets[first + word], offsets[word + 1] - offsets[word], slots[first + word]
        total += count * id_offsets[first + word + 1]
        id_offsets[first + word + 1] = start + count
        if slot and count <= _SLOT_IDS:
            values[slot + _SLOT_IDS] = count
            for at in range(count):
                values[slot + at] = ids[start + at]
    return total


@compiled
def _fill_gaps(
    found: Array, gaps: Array, stops: Array, stored: Array, id_offsets: Array, ids: Array, lengths: Array
) -> None:
    """Writes the texts' ids to `ids` and their counts to `lengths`. Each gap's ids go between those of `found`."""
    size = taken = gap = 0
    for number in range(len(stops)):
        before = size
        while True:
            is_last = gap == stops[number, 1]
            count = (stops[number, 0] if is_last else gaps[2 * gap]) - taken
            for at in range(unsigned(count)):
                ids[unsigned(size) + at] = found[unsigned(taken) + at]
            size, taken = size + count, taken + count
            if is_last:
                break
            start = id_offsets[gaps[2 * gap + 1]]
            count = signed(id_offsets[gaps[2 * gap + 1] + 1]) - start
            for at in range(unsigned(count)):
                ids[unsigned(size) + at] = stored[start + at]
            size, gap = size + count, gap + 1
        lengths[number] = size - before
