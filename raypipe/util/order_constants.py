"""Every constant that decides the order. None of them may ever change.

A saved state is a place in the stream, so with another value here it would lead to other rows, and nothing would say
so. `tests/order` changes each in turn, and checks that a pinned digest notices.
"""

DEFAULT_SEED = 42
DEFAULT_WINDOW_BYTES = 2**25
DEFAULT_SHUFFLE_BYTES = 2**30
DEFAULT_OPEN_FILES = 16
"""So many streamed files are open where `shuffle_bytes` does not decide that, and else at the start of a pass."""

PIECE_BYTES = 2**18
"""The least that a piece of a token file or of JSON Lines should hold."""
PIECE_GROWTH = 4
"""The samples in a piece of a token file are a power of this. Most files then agree, which makes planning quick."""
UNCUT_BYTES = 2**28
"""The most that is decoded in one go. A larger row group or compressed file is cut."""
CUT_PIECE_BYTES = 2**27
"""About what each piece of it then holds."""
PARQUET_ID_BYTES = 4
"""What an id in Parquet counts as. Ids are usually dictionary-encoded, so their stored size says little."""
MEASURED_RUNS, MEASURED_RUN_ROWS = 32, 8
"""The mean size of the rows of an object or a Lance table is that of so many runs of so many rows."""

MIN_WINDOW_PIECES = 8
"""A shuffled window has at least this many, and small windows get pieces that are small enough for it."""
MIXED_PIECES = 576
"""With `shuffle_bytes`, a window should mix so many. That is 512, with room for rounding."""
LEAST_SLICE_BYTES = 2**12
MOST_SLICE_BYTES = 56 * 2**10
"""These two bound what a window should take from one piece, whatever the window's size."""
OPENING_WINDOWS = 2
"""So many windows at the start of a pass mix few pieces, so that the first is ready soon."""
LEAST_OPEN_FILES = 4
MOST_OPEN_FILES = 192
"""These two bound the streamed files that `shuffle_bytes` opens. A state has a bookmark for each."""
SEQUENTIAL_WINDOWS_A_PIECE = 4
"""In stored order, windows are tried at no more evenly spaced bytes than this many for each piece."""
TASK_BYTES = 2**26
"""A larger window is several tasks. Rows never span tasks."""

DECODER_INPUT_BYTES = 2**16
DECODED_BLOCK_BYTES = 2**20
"""A streamed file's stored bytes are counted in steps of the first, after each block. Splits go by that count."""

HOLDOUT_RUNS = 32
"""Held-out samples lie in this many runs, and in as many more as the root of their number."""

FEISTEL_ROUNDS = 6
SORTED_UP_TO = 1024
"""Up to this size a permutation sorts hashes, because a Feistel network on a few bits shows patterns."""
HASH_MULTIPLIERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
HASH_SHIFTS = (30, 27, 31)
"""With the multipliers, those of SplitMix64."""

CREDIT_TOLERANCE = 1e-6
"""In a mixture, a source that is ahead of its share by fewer tokens than this is ahead by rounding only."""
