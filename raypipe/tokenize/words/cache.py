"""Cuts texts into words, and remembers the ids of a bounded number of distinct ones."""

from collections.abc import Callable

import numpy as np

from raypipe.tokenize.words.recipe import BEFORE, BETWEEN, Recipe
from raypipe.tokenize.words.splitting import WORD_END
from raypipe.tokenize.words.vocabularies import MARK
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled

_MOST_WORDS, _MOST_CELLS, _MOST_IDS = 2**19, 2**21, 2**22
"""36 MiB in all. A cache that has no room for its next texts is emptied, and made larger only while they need that."""

_HEAD_CELLS = 2
"""An entry is cells of 8 bytes: the word's length, where its ids are with their count, and the word itself."""
_COPIED_IDS = 4
"""So many are copied for every word, which is quicker than asking how many it has."""
_SCATTER = -0x61C8864680B583EB
_LEADS = ("never", "always", "if missing")
_SPACE, _MARK = ord(" "), tuple(MARK.encode())


class WordCache:
    """A cache serves one thread at a time. After an exception it may hold words without ids, and must be dropped."""

    def __init__(self, recipe: Recipe, encode_words: Callable[[Array], tuple[Array, Array]]) -> None:
        self._cuts, self._lead, self._encode_words = recipe.cuts.ravel(), _LEADS.index(recipe.lead), encode_words
        self._empty(0, 0)

    def _empty(self, words: int, cells: int) -> None:
        self._slots = np.zeros(2 ** (2 * max(words, _MOST_WORDS) - 1).bit_length(), np.uint32)
        self._cells = np.empty(1 + max(cells, _MOST_CELLS), np.int64)
        self._cells[0] = 0
        self._ids = np.empty(_MOST_IDS + _COPIED_IDS, np.uint32)
        self._num_words, self._num_cells, self._num_ids = 0, 1, 0  # A slot of 0 is free.

    def encode(self, data: Array, offsets: Array) -> tuple[Array, Array]:
        """Takes the bytes and offsets of texts. Gives all ids end to end, and how many each text has."""
        text, ends, word_offsets = _cut(data, offsets, self._cuts, self._lead)
        words, cells = len(ends), (_HEAD_CELLS + 1) * len(ends) + len(text) // 8
        if self._num_words + words > _MOST_WORDS or self._num_cells + cells > _MOST_CELLS or self._num_ids > _MOST_IDS:
            self._empty(words, cells)
        eights = np.ndarray(len(text) - 7, "<i8", text.data, strides=1)
        entries, new, spelt, self._num_cells = _look_up(text, eights, ends, self._slots, self._cells, self._num_cells)
        if len(new):
            self._store(new, *self._encode_words(spelt))
        return _gather(entries, word_offsets, self._cells, self._ids)

    def _store(self, entries: Array, ids: Array, offsets: Array) -> None:
        first, self._num_ids = self._num_ids, self._num_ids + len(ids)
        self._num_words += len(entries)
        if self._num_ids > _MOST_IDS:
            self._ids = np.resize(self._ids[:first], self._num_ids + _COPIED_IDS)
        _store(entries, ids, offsets, self._cells, self._ids, first)


@compiled
def _cut(data: Array, offsets: Array, cuts: Array, lead: int) -> tuple[Array, Array, Array]:
    """The texts with their leading spaces and 8 spare bytes, each word's end, and each text's offset among words."""
    text, size = np.empty(len(data) + len(offsets) + 8, np.uint8), 0
    ends, count, word_offsets = np.empty(len(text), np.uint32), np.uint64(0), np.zeros_like(offsets)
    for number in range(len(offsets) - 1):
        source, first = data[offsets[number] : offsets[number + 1]], size
        if len(source):
            has_lead = source[0] == _SPACE or (len(source) > 2 and (source[0], source[1], source[2]) == _MARK)
            text[size] = _SPACE
            size += lead == 1 or (lead == 2 and not has_lead)
            target = text[size:]
            for at in range(len(source)):
                target[at] = source[at]
            size += len(source)
            whole, pending = text[first:size], 0
            rest = whole[1:]
            # With no branch, as no processor could foresee where words end.
            for at in range(len(rest)):
                rule = cuts[np.uint64(whole[at]) << np.uint64(8) | np.uint64(rest[at])]
                ends[count] = first + at
                count += np.uint64((pending | rule & BEFORE != 0) & (at > 0))
                pending = rule & BETWEEN
            ends[count] = size - 1
            count += np.uint64(pending != 0)
            ends[count] = size
            count += np.uint64(1)
        word_offsets[number + 1] = count
    return text, ends[:count], word_offsets


@compiled
def _look_up(
    text: Array, eights: Array, ends: Array, slots: Array, cells: Array, num_cells: int
) -> tuple[Array, Array, Array, int]:
    """Each word's entry; the new entries, which have no ids yet; their words; and how many cells are now in use.

    `eights` has the 8 bytes from each place of the text on.
    """
    homes, tails, start, mask = np.empty(len(ends), np.uint32), np.empty(len(ends), np.int64), 0, len(slots) - 1
    for word in range(len(ends)):
        length = ends[word] - start
        whole = length - 1 >> 3
        tail = eights[np.uint64(start + 8 * whole)] << 8 * (-length & 7)
        mixed = tail + length
        for part in range(whole):
            mixed = (mixed ^ mixed >> 32) * _SCATTER + eights[np.uint64(start + 8 * part)]
        homes[word], tails[word] = (mixed ^ mixed >> 32) * _SCATTER >> 32 & mask, tail
        start += length

    # Most words are short and in their first slot. With no branch, the processor waits for many of them at once.
    entries, others, num_others, start = np.empty_like(homes), np.empty_like(homes), np.uint64(0), 0
    for word in range(len(ends)):
        entry, length = slots[homes[word]], ends[word] - start
        entries[word], others[num_others] = entry, word
        num_others += np.uint64((length > 8) | (cells[entry] != length) | (cells[entry + _HEAD_CELLS] != tails[word]))
        start += length

    new, num_new, spelt, num_spelt = np.empty_like(homes), 0, np.empty(len(text) + len(ends), np.uint8), 0
    for word in others[:num_others]:
        start = ends[word - 1] if word else 0
        length, slot, tail = ends[word] - start, np.int64(homes[word]), tails[word]
        whole = length - 1 >> 3
        entry = slots[np.uint64(slot)]
        while entry:
            if cells[entry] == length and cells[entry + _HEAD_CELLS] == tail:
                part = 0
                while part < whole and cells[entry + _HEAD_CELLS + 1 + part] == eights[start + 8 * part]:
                    part += 1
                if part == whole:
                    break
            slot = slot + 1 & mask
            entry = slots[slot]
        entries[word] = entry
        if not entry:
            entries[word], slots[slot], new[num_new] = num_cells, num_cells, num_cells
            cells[num_cells], cells[num_cells + _HEAD_CELLS] = length, tail
            for part in range(whole):
                cells[num_cells + _HEAD_CELLS + 1 + part] = eights[start + 8 * part]
            for at in range(length):
                spelt[num_spelt + at] = text[start + at]
            spelt[num_spelt + length] = WORD_END
            num_new, num_cells, num_spelt = num_new + 1, num_cells + _HEAD_CELLS + 1 + whole, num_spelt + length + 1
    return entries, new[:num_new], spelt[:num_spelt], num_cells


@compiled
def _store(entries: Array, ids: Array, offsets: Array, cells: Array, stored: Array, first: int) -> None:
    for at in range(len(ids)):
        stored[first + at] = ids[at]
    for word in range(len(entries)):
        cells[entries[word] + 1] = first + offsets[word] << 32 | offsets[word + 1] - offsets[word]


@compiled
def _gather(entries: Array, word_offsets: Array, cells: Array, stored: Array) -> tuple[Array, Array]:
    total = 0
    for entry in entries:
        total += cells[entry + 1] & 0xFFFFFFFF
    ids, size, lengths = np.empty(total + _COPIED_IDS, np.uint32), 0, np.empty(len(word_offsets) - 1, np.int64)
    for number in range(len(lengths)):
        before = size
        for entry in entries[word_offsets[number] : word_offsets[number + 1]]:
            first, count = cells[entry + 1] >> 32, cells[entry + 1] & 0xFFFFFFFF
            for at in range(_COPIED_IDS):
                ids[np.uint64(size + at)] = stored[np.uint64(first + at)]
            for at in range(_COPIED_IDS, count):
                ids[np.uint64(size + at)] = stored[np.uint64(first + at)]
            size += count
        lengths[number] = size - before
    return ids[:size], lengths
