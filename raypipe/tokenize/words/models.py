"""BPE, WordPiece and Unigram on pretokens of code points. Each breaks ties exactly as `tokenizers` does."""

from collections.abc import Callable
from functools import partial

import numpy as np

from raypipe.tokenize.words.vocabularies import KEY_BITS, Merges, Spellings, Unigrams, WordPieces
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled

Model = Callable[[Array, Array], tuple[Array, Array]]
"""From the code points and offsets of pretokens to their ids and offsets."""

_VALUES = 2**KEY_BITS - 1
_SCATTER = -0x61C8864680B583EB
_PLACE_BITS = 32
_NO_MERGE = 2**62


def load_model(vocabulary: Merges | WordPieces | Unigrams) -> Model:
    match vocabulary:
        case Merges(characters, bytes_, merges):
            return partial(_bpe, characters, bytes_, _rank_table(_table(len(merges), 4), merges), merges[:, 2].copy())
        case WordPieces(spellings, unknown, prefix, most_characters):
            return partial(_wordpiece, *_trie(spellings), unknown, prefix, most_characters)
        case Unigrams(spellings, unknown, scores, unknown_score):
            return partial(_unigram, *_trie(spellings), unknown, scores, unknown_score)


def _table(entries: int, room: float) -> Array:
    """A hash table from a pair of numbers to a third. A slot holds all three, and -1 while it is free."""
    return np.full(2 ** int(entries * room + 1).bit_length(), -1, np.int64)


@compiled
def _slot(table: Array, first: int, second: int) -> int:
    key, mask = np.int64(first) << KEY_BITS | second, len(table) - 1
    slot = key * _SCATTER >> 32 & mask
    while table[slot] >= 0 and table[slot] >> KEY_BITS != key:
        slot = slot + 1 & mask
    return int(slot)


@compiled
def _get(table: Array, first: int, second: int) -> int:
    entry = table[_slot(table, first, second)]
    return entry & _VALUES if entry >= 0 else -1


@compiled
def _put(table: Array, first: int, second: int, value: int) -> None:
    table[_slot(table, first, second)] = (np.int64(first) << KEY_BITS | second) << KEY_BITS | value


@compiled
def _rank_table(table: Array, merges: Array) -> Array:
    for rank in range(len(merges)):
        _put(table, merges[rank, 0], merges[rank, 1], rank)
    return table


@compiled
def _bid(ranks: Array, left: int, right: int, place: int) -> int:
    """The lowest is merged next: by rank, and then from the left."""
    rank = _get(ranks, left, right)
    return rank << _PLACE_BITS | place if rank >= 0 else _NO_MERGE


@compiled
def _set_bid(tree: Array, leaf: int, bid: int) -> None:
    """Each node has the lower bid of its two children, so that a long pretoken does not take quadratic time."""
    tree[leaf] = bid
    while leaf > 1:
        bid = min(bid, tree[leaf ^ 1])
        leaf >>= 1
        tree[leaf] = bid


@compiled
def _bpe(
    characters: Array, bytes_: Array, ranks: Array, joined: Array, points: Array, offsets: Array
) -> tuple[Array, Array]:
    ids, id_offsets, count = np.empty(4 * len(points), np.int32), np.zeros_like(offsets), 0
    most = 1
    for pretoken in range(len(offsets) - 1):
        most = max(most, 4 * (offsets[pretoken + 1] - offsets[pretoken]))
    symbols, before, after = np.empty(most, np.int32), np.empty(most, np.int32), np.empty(most, np.int32)
    tree = np.empty(2 * most, np.int64)
    for pretoken in range(len(offsets) - 1):
        size = 0
        for at in range(offsets[pretoken], offsets[pretoken + 1]):
            point = points[at]
            if point < len(characters) and characters[point] >= 0:
                symbols[size] = characters[point]
                size += 1
                continue
            more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
            byte = point >> 6 * more | (0xFF80 >> more & 0xFF if more else 0)
            for left in range(more, -1, -1):
                symbols[size] = bytes_[byte]
                size += bytes_[byte] >= 0
                byte = 0x80 | point >> 6 * max(left - 1, 0) & 0x3F

        for at in range(size):
            before[at], after[at] = at - 1, at + 1
            tree[size + at] = _bid(ranks, symbols[at], symbols[at + 1], at) if at + 1 < size else _NO_MERGE
        for node in range(size - 1, 0, -1):
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
        while size and tree[1] != _NO_MERGE:
            at, token = tree[1] & 2**_PLACE_BITS - 1, joined[tree[1] >> _PLACE_BITS]
            _set_bid(tree, size + after[at], _NO_MERGE)
            previous, following = before[at], after[after[at]]
            symbols[at], after[at], bid = token, following, _NO_MERGE
            if following < size:
                before[following], bid = at, _bid(ranks, token, symbols[following], at)
            _set_bid(tree, size + at, bid)
            if previous >= 0:
                _set_bid(tree, size + previous, _bid(ranks, symbols[previous], token, previous))

        at = 0
        while at < size:
            ids[count] = symbols[at]
            count, at = count + 1, after[at]
        id_offsets[pretoken + 1] = count
    return ids[:count], id_offsets


def _trie(spellings: Spellings) -> tuple[Array, Array]:
    """The child of each node for each code point, and the id that each node spells or -1. The root is node 0."""
    return _fill_trie(_table(len(spellings.points), 1.25), spellings.points, spellings.offsets, spellings.ids)


@compiled
def _fill_trie(children: Array, points: Array, offsets: Array, ids: Array) -> tuple[Array, Array]:
    spelt, count = np.full(len(points) + 1, -1, np.int32), 1
    for token in range(len(ids)):
        node = 0
        for at in range(offsets[token], offsets[token + 1]):
            child = _get(children, node, points[at])
            if child < 0:
                child, count = count, count + 1
                _put(children, node, points[at], child)
            node = child
        spelt[node] = ids[token]
    return children, spelt


@compiled
def _walk(children: Array, points: Array) -> int:
    """The node that spells them, or -1."""
    node = 0
    for point in points:
        node = _get(children, node, point)
        if node < 0:
            break
    return node


@compiled
def _wordpiece(
    children: Array, spelt: Array, unknown: int, prefix: Array, most_characters: int, points: Array, offsets: Array
) -> tuple[Array, Array]:
    ids, id_offsets, count = np.empty(len(points), np.int32), np.zeros_like(offsets), 0
    inner_root = _walk(children, prefix)
    for pretoken in range(len(offsets) - 1):
        start, stop, root = offsets[pretoken], offsets[pretoken + 1], 0
        while start < stop:
            token, node, at = -1, root if stop - start <= most_characters else -1, start
            while node >= 0 and at < stop:
                node, at = _get(children, node, points[at]), at + 1
                if node >= 0 and spelt[node] >= 0:
                    token, start = spelt[node], at
            if token < 0:  # One part that is unknown makes the whole pretoken so.
                token, start, count = unknown, stop, id_offsets[pretoken]
            ids[count] = token
            count, root = count + 1, inner_root
        id_offsets[pretoken + 1] = count
    return ids[:count], id_offsets


@compiled
def _unigram(
    children: Array, spelt: Array, unknown: int, scores: Array, unknown_score: float, points: Array, offsets: Array
) -> tuple[Array, Array]:
    ids, id_offsets, count = np.empty(len(points), np.int32), np.zeros_like(offsets), 0
    # Of the best path to each place: its score, and its last token with that one's start.
    totals, tokens, starts = (
        np.empty(len(points) + 1),
        np.empty(len(points) + 1, np.int32),
        np.full(len(points) + 1, -1),
    )
    for pretoken in range(len(offsets) - 1):
        first, stop = offsets[pretoken], offsets[pretoken + 1]
        totals[first] = 0.0
        for start in range(first, stop):
            node, at = 0, start
            while node >= 0 and at < stop:
                node, at = _get(children, node, points[at]), at + 1
                token = spelt[node] if node >= 0 else -1
                if token >= 0 or at == start + 1:
                    total = totals[start] + (scores[token] if token >= 0 else unknown_score)
                    if starts[at] < 0 or total > totals[at]:
                        totals[at], tokens[at], starts[at] = total, token if token >= 0 else unknown, start

        at = stop
        while at > first:
            token, start = tokens[at], starts[at]
            if token == unknown:  # Neighbours are fused, and what they spell together is looked up.
                while start > first and tokens[start] == unknown:
                    start = starts[start]
                node = _walk(children, points[start:at])
                token = spelt[node] if node >= 0 and spelt[node] >= 0 else unknown
            ids[count] = token
            count, at = count + 1, start
        for left in range(id_offsets[pretoken], (id_offsets[pretoken] + count) // 2):
            right = id_offsets[pretoken] + count - 1 - left
            ids[left], ids[right] = ids[right], ids[left]
        id_offsets[pretoken + 1] = count
    return ids[:count], id_offsets
