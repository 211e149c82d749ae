"""How far a stream's pieces are mixed. That is worked out at the start of a run, and kept in its state."""

from collections.abc import Sequence
from typing import NamedTuple

from raypipe.sources.shard import Shard
from raypipe.sources.source import Source
from raypipe.util import order_constants


class Shuffle(NamedTuple):
    """The default values give the order of state versions 1 and 2 to a source that is in no mixture."""

    pieces: int = 0
    """How many pieces are mixed. With 0, those are the pieces that fit one window, or else `open_files` files."""
    memory: int = 0
    """The bytes that its open pieces may take up. It is 0 if none has to stay open."""
    salt: int = 0
    """It keeps the sources of a mixture from being shuffled alike, and counts those with the same files from 1."""

    def seed_word(self, fingerprint: str) -> str:
        """Gives what joins the seed, for a source whose files have this fingerprint."""
        return ("", fingerprint, f"{fingerprint} {self.salt}")[min(self.salt, 2)]


def slice_bytes(window_bytes: int) -> int:
    """Gives about how much a window should take from one piece."""
    wanted = window_bytes // order_constants.MIXED_PIECES
    return min(max(wanted, order_constants.LEAST_SLICE_BYTES), order_constants.MOST_SLICE_BYTES)


def count_windows(size: int, window_bytes: int) -> int:
    return max((size + window_bytes // 2) // window_bytes, 1)


def shuffle_counted(sources: Sequence[Source], window_bytes: int, memory: int) -> Shuffle:
    """Token files get pieces as small as a slice. Other pieces stay open, as many as help and fit in the memory."""
    each, least = slice_bytes(window_bytes), order_constants.MIN_WINDOW_PIECES
    size = pieces = flat_pieces = cost = weighted_slices = 0
    for source in sources:
        for shard in source.shards:
            size += shard.num_bytes
            if shard.groups is None:
                flat_pieces += min(-(-shard.num_bytes // each), shard.num_samples)
            elif groups := len(shard.groups):
                pieces += groups
                cost += min(shard.num_bytes, groups * source.run_bytes or shard.num_bytes)
                weighted_slices += shard.num_bytes * min(shard.num_bytes // each, shard.num_samples) // groups
    pieces += flat_pieces
    if count_windows(size, window_bytes) == 1 or pieces < 2 * least:
        return Shuffle()
    in_a_window = max(pieces * window_bytes // size, least)
    useful = -(-weighted_slices // size) * pieces * window_bytes // size
    if 2 * (held := min(pieces, useful, pieces * memory // max(cost, 1))) >= 3 * in_a_window:
        return Shuffle(held, memory)
    return Shuffle(in_a_window) if flat_pieces and window_bytes > least * each else Shuffle()


def shuffle_streamed(shards: Sequence[Shard], window_bytes: int, memory: int, sharers: int) -> Shuffle:
    """Opens as many files as the memory allows. `sharers` is the number of streams that divide it between them."""
    if sum(shard.file.size for shard in shards) <= window_bytes:
        return Shuffle()
    usual, largest = order_constants.DEFAULT_OPEN_FILES, max(shards, key=lambda shard: shard.file.size)
    useful = min(max(window_bytes // slice_bytes(window_bytes), usual), order_constants.MOST_OPEN_FILES)
    least = max(usual // sharers, order_constants.LEAST_OPEN_FILES)
    return Shuffle(max(min(memory // largest.reader_class.open_bytes(largest.file), useful), least), max(memory, 1))
