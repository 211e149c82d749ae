"""BPE, WordPiece and Unigram on pretokens of code points. Each breaks ties exactly as `tokenizers` does.

Each loop takes `points` and the `spans` of pretokens, and fills `ids` and the pretokens' `offsets` among them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from raypipe.tokenize.words.vocabularies import KEY_BITS, Merges, Spellings, Unigrams, WordPieces
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled, compiled_step, is_compiled, signed, unsigned

Model = Callable[[Array, Array, Array, Array], None]

_NOTHING = 2**KEY_BITS - 1
"""The value of a free slot, and of a node that spells no token."""
_ROOT = 0
_SCATTER = -0x61C8864680B583EB
_PLACE_BITS = 32
_NO_MERGE = _NOTHING << _PLACE_BITS
_FEW_POINTS = 2**12


def load_model(vocabulary: Merges | WordPieces | Unigrams) -> Model:
    match vocabulary:
        case Merges(characters, bytes_, merges, joins, whole):
            ranks, trie = _table(4 * len(merges)), _trie(whole) if whole else _table(0)
            _fill_ranks(ranks, merges)
            return partial(_run_bpe, (characters, bytes_, joins, ranks, merges[:, 2].copy(), trie))
        case WordPieces(spellings, unknown, prefix, most_characters):
            return partial(_wordpiece, _trie(spellings), unknown, prefix, most_characters)
        case Unigrams(spellings, unknown, scores, unknown_score):
            return partial(_run_unigram, (_trie(spellings), unknown, scores, unknown_score))


def has_compiled_bpe() -> bool:
    return is_compiled(_bpe)


def _table(size: int) -> Array:
    """Makes an empty hash table from a pair of numbers to a third. A slot holds all three, or -1 while it is free."""
    return np.full(2 ** size.bit_length(), -1, np.int64)


def _trie(spellings: Spellings) -> Array:
    """Makes a trie of the tokens, as a hash table.

    A node is a slot, whose key is its parent's slot and its code point, and whose value is the id that it spells.
    """
    trie = _table(min(len(spellings.points) * 5 // 4 + 2, _NOTHING))
    trie[_ROOT] = 2**63 - 1  # No code point has this key.
    _fill_trie(trie, spellings.points, spellings.offsets, spellings.ids)
    return trie


@compiled_step
def _slot(table: Array, key: int) -> int:
    """Gives the slot that has the key, or else a free one."""
    slot = key * _SCATTER >> 40 & len(table) - 1
    while (table[unsigned(slot)] >= 0) & (table[unsigned(slot)] >> KEY_BITS != key):
        slot = slot + 1 & len(table) - 1
    return slot


@compiled
def _fill_ranks(ranks: Array, merges: Array) -> None:
    for rank in range(len(merges)):
        key = merges[rank, 0] << KEY_BITS | merges[rank, 1]
        ranks[_slot(ranks, key)] = key << KEY_BITS | rank


@compiled
def _fill_trie(trie: Array, points: Array, offsets: Array, ids: Array) -> None:
    for token in range(len(ids)):
        node = _ROOT
        for at in range(offsets[token], offsets[token + 1]):
            key = node << KEY_BITS | points[at]
            node = _slot(trie, key)
            trie[node] = key << KEY_BITS | trie[node] & _NOTHING
        trie[node] += ids[token] - _NOTHING


@compiled_step
def _walk(trie: Array, points: Array, start: int, stop: int) -> int:
    """Gives the node that spells these points, or else a free slot."""
    node = _ROOT
    while (start < stop) & (trie[node] >= 0):
        node, start = _slot(trie, node << KEY_BITS | points[start]), start + 1
    return node


def _longest(points: Array, spans: Array) -> int:
    """Gives an upper bound on the length of the longest pretoken."""
    return len(points) if len(points) < _FEW_POINTS else int((spans[:, 1] - spans[:, 0]).max(initial=0))


def _run_bpe(tables: tuple[Array, ...], points: Array, spans: Array, ids: Array, offsets: Array) -> None:
    most = 4 * _longest(points, spans)
    _bpe(*tables, points, spans, ids, offsets, np.empty((most, 2), np.int32), np.empty(2 * most, np.int64))


@compiled_step
def _set_bid(tree: Array, leaf: int, bid: int) -> None:
    """Changes one bid in a tree whose every node holds the lower bid of its two children.

    The tree keeps a long pretoken from taking quadratic time.
    """
    tree[unsigned(leaf)] = bid
    while leaf > 1:
        bid, leaf = min(bid, tree[unsigned(leaf ^ 1)]), leaf >> 1
        tree[unsigned(leaf)] = bid


@compiled_step
def _bid(ranks: Array, left: int, right: int, place: int) -> int:
    """Gives the bid of two neighbouring symbols. The lowest bid is merged next: by rank, and then from the left."""
    return (ranks[unsigned(_slot(ranks, left << KEY_BITS | right))] & _NOTHING) << _PLACE_BITS | place


@compiled
def _bpe(
    characters: Array,
    bytes_: Array,
    joins: Array,
    ranks: Array,
    joined: Array,
    whole: Array,
    points: Array,
    spans: Array,
    ids: Array,
    offsets: Array,
    links: Array,
    tree: Array,
) -> None:
    """Encodes pretokens by BPE.

    A pretoken's symbols are written after the ids so far, and each run of them that merges may join is merged in place.
    For each place in a run, `links` has the nearest places before and after it that still have a symbol.
    """
    count = offsets[0] = signed(0)
    for pretoken in range(len(spans)):
        first = stop = count
        for at in range(spans[pretoken, 0], spans[pretoken, 1]):
            point = points[unsigned(at)]
            if point < len(characters) and characters[point] >= 0:
                ids[unsigned(stop)], stop = characters[point], stop + 1
                continue
            more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
            byte = point >> 6 * more | (0xFF80 >> more & 0xFF) * (more > 0)
            while more >= 0:
                ids[unsigned(stop)], more = bytes_[byte], more - 1
                stop, byte = stop + (bytes_[byte] >= 0), 0x80 | point >> (6 * more & 31) & 0x3F
        token = whole[_walk(whole, ids, first, stop)] & _NOTHING
        if token != _NOTHING:
            ids[count], count, first = token, count + 1, stop

        while first < stop:
            end = first + 1
            while end < stop and joins[ids[unsigned(end - 1)] & 0xFF, ids[unsigned(end)] & 0xFF]:
                end += 1
            size = end - first
            for at in range(size):
                links[unsigned(at), 0], links[unsigned(at), 1], bid = at - 1, at + 1, _NO_MERGE
                if at + 1 < size:
                    bid = _bid(ranks, ids[unsigned(first + at)], ids[unsigned(first + at + 1)], at)
                tree[unsigned(size + at)] = bid
            for node in range(size - 1, 0, -1):
                tree[unsigned(node)] = min(tree[unsigned(2 * node)], tree[unsigned(2 * node + 1)])
            while tree[1] < _NO_MERGE:
                at, merged = tree[1] & 2**_PLACE_BITS - 1, joined[unsigned(tree[1] >> _PLACE_BITS)]
                previous, gone = signed(links[at, 0]), unsigned(links[at, 1])
                following, bid = links[gone, 1], signed(_NO_MERGE)
                _set_bid(tree, size + signed(gone), bid)
                ids[unsigned(first + at)], links[at, 1] = merged, following
                if following < size:
                    links[unsigned(following), 0], bid = at, _bid(ranks, merged, ids[unsigned(first + following)], at)
                _set_bid(tree, size + at, bid)
                if previous >= 0:
                    _set_bid(tree, size + previous, _bid(ranks, ids[unsigned(first + previous)], merged, previous))
            at = 0
            while at < size:
                ids[unsigned(count)], count, at = ids[unsigned(first + at)], count + 1, signed(links[unsigned(at), 1])
            first = end
        offsets[pretoken + 1] = count


@compiled
def _wordpiece(
    trie: Array, unknown: int, prefix: Array, most: int, points: Array, spans: Array, ids: Array, offsets: Array
) -> None:
    count = offsets[0] = signed(0)
    inner_root = _walk(trie, prefix, count, len(prefix))
    for pretoken in range(len(spans)):
        start, stop, root = signed(spans[pretoken, 0]), signed(spans[pretoken, 1]), _ROOT
        while start < stop:
            token, node, at = _NOTHING, root, start if stop - start <= most else stop
            while (trie[node] >= 0) & (at < stop):
                node, at = _slot(trie, node << KEY_BITS | points[at]), at + 1
                if trie[node] & _NOTHING != _NOTHING:
                    token, start = trie[node] & _NOTHING, at
            if token == _NOTHING:  # One part that is unknown makes the whole pretoken so.
                token, start, count = unknown, stop, offsets[pretoken]
            ids[count] = token
            count, root = count + 1, inner_root
        offsets[pretoken + 1] = count


def _run_unigram(tables: tuple[object, ...], points: Array, spans: Array, ids: Array, offsets: Array) -> None:
    places = _longest(points, spans) + 1
    _unigram(*tables, points, spans, ids, offsets, np.empty(places), np.empty((places, 2), np.int64))


@compiled
def _unigram(
    trie: Array,
    unknown: int,
    scores: Array,
    unknown_score: float,
    points: Array,
    spans: Array,
    ids: Array,
    offsets: Array,
    totals: Array,
    lasts: Array,
) -> None:
    """Encodes pretokens by the path of tokens with the highest score.

    For the best path to each place in a pretoken, `totals` has its score, and `lasts` its last token and start.
    """
    count = offsets[0] = 0
    for pretoken in range(len(spans)):
        first, size = signed(spans[pretoken, 0]), signed(spans[pretoken, 1] - spans[pretoken, 0])
        totals[0], reached = 0.0, 0
        for start in range(size):
            node, at = _ROOT, start
            while (trie[unsigned(node)] >= 0) & (at < size):
                node, at = _slot(trie, node << KEY_BITS | points[unsigned(first + at)]), at + 1
                if at > reached:
                    reached, totals[at] = at, -np.inf
                token = trie[unsigned(node)] & _NOTHING
                if (token != _NOTHING) | (at == start + 1):
                    total = totals[start] + (unknown_score if token == _NOTHING else scores[token])
                    if total > totals[at]:
                        totals[at], lasts[at, 0], lasts[at, 1] = total, unknown if token == _NOTHING else token, start

        at, left = size, count
        while at > 0:
            token, start = lasts[at, 0], lasts[at, 1]
            if token == unknown:  # Neighbouring unknown tokens are fused, and what they spell together is looked up.
                while start > 0 and lasts[start, 0] == unknown:
                    start = lasts[start, 1]
                token = trie[_walk(trie, points, first + start, first + at)] & _NOTHING
            ids[count], count, at = unknown if token == _NOTHING else token, count + 1, start
        offsets[pretoken + 1], right = count, count - 1
        while left < right:
            ids[left], ids[right], left, right = ids[right], ids[left], left + 1, right - 1
