"""Rows to the arrays of a batch, in one compiled loop. This is where tokens are copied into their shuffled order.

A line is a row of the batch's tensors. It holds one row of the block, or all of them in a tight packed batch.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from raypipe.batch.spec import BatchSpec
from raypipe.config import Side
from raypipe.errors import ConfigError
from raypipe.pack.block import Block
from raypipe.util.arrays import Array
from raypipe.util.deferred import DeferredLoop
from raypipe.util.documents import NO_TARGET, Documents

BatchArrays = tuple[Array, Array, Array, Array, Array, int, list[int]]
"""Ids, labels, position ids, `seq_idx`, `cu_seq_lens`, its longest sequence's length, and each line's real tokens."""


def lay_out(block: Block, batch_offsets: Sequence[int], spec: BatchSpec, height: int = 1) -> Iterator[BatchArrays]:
    """Gives the arrays of a batch for each run of the block's rows. Lines of padding bring it up to `height`."""
    tokens = block.token_columns["input_ids"]
    labels = block.token_columns.get("labels", tokens)
    segments = block.starts, block.lengths, block.segment_columns["next_label"], block.trains_first
    given = (
        *map(_read_only, (tokens, labels, *segments, block.row_offsets)),
        *(spec.alignment == "shifted", spec.alignment == "next_token", spec.ignore_index),
        *(spec.padding_side == "left", spec.layout == "packed", spec.pad_id),
    )
    row_tokens = block.count_tokens().tolist()
    is_one_line, least_width = spec.layout == "packed" and not spec.width, spec.width or 1
    for first, stop in pairwise(batch_offsets):
        line_tokens = [sum(row_tokens[first:stop])] if is_one_line else row_tokens[first:stop]
        line_tokens += [0] * (height - len(line_tokens))
        width = max(least_width, *line_tokens)
        if len(line_tokens) * width >= 2**31:  # `cu_seq_lens` has 32 bits.
            raise ConfigError(
                f"A batch of {len(line_tokens)} x {width} has over 2^31 places. Set a smaller batch.micro_size."
            )
        fill = _fill.for_turns(len(line_tokens) * width)
        ids, labels, position_ids, seq_idx, cu_seq_lens, max_length = fill(*given, first, stop, len(line_tokens), width)
        yield ids, labels, position_ids, seq_idx, cu_seq_lens, max_length, line_tokens


def real_tokens(line_tokens: Array, width: int, side: Side) -> Array:
    """Gives a mask that is true at the real tokens, given how many each line has."""
    columns = np.arange(width)
    return (columns if side == "right" else columns[::-1]) < line_tokens[:, None]


def number_sequences(cu_seq_lens: Array, height: int, width: int) -> Array:
    """Gives `seq_idx`: for each place of a packed batch, the number of the sequence in `cu_seq_lens` that covers it."""
    lengths = cu_seq_lens[1:] - cu_seq_lens[:-1]
    return np.arange(len(lengths), dtype=np.int32).repeat(lengths).reshape(height, width)


def with_empty_sequences(cu_seq_lens: Array, sequences: int) -> Array:
    """Repeats the last offset until there are so many sequences."""
    filled = np.full(sequences + 1, cu_seq_lens[-1])
    filled[: len(cu_seq_lens)] = cu_seq_lens
    return filled


def _read_only(array: Array) -> Array:
    """Ray's arrays are read-only. To Numba that is another type, for which it would compile the loop again."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view


@DeferredLoop
def _fill(
    tokens: Array,
    labels: Array,
    starts: Array,
    lengths: Array,
    next_labels: Array,
    trains_first: Array,
    row_offsets: Array,
    is_shifted: bool,
    ignores_first: bool,
    ignore_index: int,
    pads_left: bool,
    is_packed: bool,
    pad_id: int,
    first_row: int,
    stop_row: int,
    height: int,
    width: int,
) -> tuple[Array, Array, Array, Array, Array, int]:
    """Gives the first six of `BatchArrays`. Numba makes them, since it aligns its arrays for vector instructions."""
    shape = height, width
    out_ids, out_labels = np.empty(shape, np.int64), np.empty(shape, np.int64)
    num_segments = row_offsets[stop_row] - row_offsets[first_row]
    out_position_ids, seq_idx = np.empty(shape, np.int64), np.empty(shape, np.int32)
    cu_seq_lens = np.empty(num_segments + height + 1, np.int32)
    sequences = max_length = cu_seq_lens[0] = 0
    for line in range(height):
        row = min(first_row + line, stop_row)
        first, stop = row_offsets[row], row_offsets[stop_row if height == 1 else min(row + 1, stop_row)]
        padding = width
        for segment in range(first, stop):
            length = lengths[segment]
            if starts[segment] < 0 or length < 1 or length > min(len(tokens), len(labels)) - starts[segment]:
                raise IndexError("A segment lies outside its block's tokens.")  # Numba itself checks no bounds.
            padding -= length
        at = padding if pads_left else 0
        for segment in range(first, stop):
            length = lengths[segment]
            # With signed indices, Numba's test for negative ones keeps it from using vector instructions.
            source, target, shift = np.uint64(starts[segment]), np.uint64(at), np.uint64(is_shifted)
            # Each array has a loop of its own, since one loop for them all can take twice as long.
            for i in range(np.uint64(length)):
                out_ids[line, target + i] = tokens[source + i]
            for i in range(np.uint64(length)):
                out_position_ids[line, target + i] = i
            for i in range(np.uint64(length)):
                seq_idx[line, target + i] = sequences
            for i in range(np.uint64(length - is_shifted)):
                label = labels[source + shift + i]
                out_labels[line, target + i] = ignore_index if label == NO_TARGET else label
            if is_shifted:  # The last token's label lies outside the segment.
                label = next_labels[segment]
                out_labels[line, at + length - 1] = ignore_index if label == NO_TARGET else label
            if ignores_first and not trains_first[segment]:  # Or the segment before would learn to predict this one.
                out_labels[line, at] = ignore_index
            at, sequences, max_length = at + length, sequences + 1, max(max_length, length)
            cu_seq_lens[sequences] = line * width + at
        if padding:  # It counts as one more sequence, because attention kernels need every place covered.
            at = 0 if pads_left else at
            for place in range(padding):
                out_ids[line, at + place], out_labels[line, at + place] = pad_id, ignore_index
                out_position_ids[line, at + place] = place if is_packed else 0
                seq_idx[line, at + place] = sequences
            sequences, max_length = sequences + 1, max(max_length, padding)
            cu_seq_lens[sequences] = (line + 1) * width
    return out_ids, out_labels, out_position_ids, seq_idx, cu_seq_lens[: sequences + 1], max_length


@cache
def load_loop() -> None:
    """Numba starts up at the first call. Making that call ahead keeps it from holding up a batch."""
    _fill.compile()
    next(lay_out(Block.of(Documents.join([]), np.zeros(1, np.int64)), [0, 0], BatchSpec("packed", None, "none", 0, 0)))
