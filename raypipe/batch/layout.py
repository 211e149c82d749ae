"""Rows to the arrays of a batch, in one compiled loop. This is where tokens are copied into their shuffled order.

A line is a row of the batch's tensors. It holds one row of the block, or all of them in a tight packed batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

from raypipe.batch.spec import BatchSpec
from raypipe.config import Side
from raypipe.pack.block import Block
from raypipe.util.arrays import Array
from raypipe.util.documents import NO_TARGET, Documents

Arrays = tuple[Array, Array, Array, Array, int, Array, int]
"""Ids, labels, position ids, `cu_seq_lens`, the longest sequence, the real tokens in each line, and their sum."""

_NEXT_TOKEN, _SHIFTED, _SAME_POSITION, _NO_LABELS = range(4)
_ALIGNMENTS = {"next_token": _NEXT_TOKEN, "shifted": _SHIFTED, "same_position": _SAME_POSITION, "none": _NO_LABELS}


def layout_of(block: Block, spec: BatchSpec) -> Callable[[int, int], Arrays]:
    """A function from the first row of a batch, and the row after its last, to its arrays. No rows give filler."""
    ids = block.token_columns["input_ids"]
    columns = ids, block.token_columns.get("labels", ids)
    tables = block.starts, block.lengths, block.segment_columns["next_label"], block.row_offsets
    ends = block.starts + block.lengths
    if min(block.starts.min(initial=0), block.lengths.min(initial=1) - 1) < 0 or ends.max(initial=0) > min(
        map(len, columns)
    ):
        raise IndexError("A segment lies outside its block's tokens.")  # The compiled loop checks no bounds.
    settings = spec.layout == "packed", spec.width or 0, spec.padding_side == "left", _ALIGNMENTS[spec.alignment]
    # Numba compiles again for each mix of types, and counts read-only arrays, as Ray gives them, as another type.
    arrays = *map(_read_only, columns), *(np.require(table, np.int64, ["C", "W"]) for table in tables)
    return partial(_lay_out, *arrays, *settings, spec.pad_id, spec.ignore_index)


def real_tokens(filled: Array, width: int, side: Side) -> Array:
    """A mask that is true at the real tokens, given how many each line has."""
    columns = np.arange(width)
    return (columns if side == "right" else columns[::-1]) < filled[:, None]


def _read_only(array: Array) -> Array:
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _compiled(function: Callable[..., Arrays]) -> Any:
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(nogil=True)(function)


@_compiled
def _lay_out(
    tokens: Array,
    labels: Array,
    starts: Array,
    lengths: Array,
    next_labels: Array,
    row_offsets: Array,
    is_packed: bool,
    width: int,
    pads_left: bool,
    alignment: int,
    pad_id: int,
    ignore_index: int,
    first_row: int,
    stop_row: int,
) -> Arrays:
    first_segment, stop_segment = row_offsets[first_row], row_offsets[stop_row]
    is_one_line = first_row == stop_row or (is_packed and width == 0)
    height = 1 if is_one_line else stop_row - first_row
    line_offsets = np.array([first_segment, stop_segment]) if is_one_line else row_offsets[first_row : stop_row + 1]
    filled, num_tokens = np.zeros(height, np.int64), 0
    for line in range(height):
        for segment in range(line_offsets[line], line_offsets[line + 1]):
            filled[line] += lengths[segment]
        num_tokens += filled[line]
        width = max(width, filled[line], 1)

    out_ids, out_positions = np.empty((height, width), np.int64), np.empty((height, width), np.int64)
    out_labels = np.empty((0 if alignment == _NO_LABELS else height, width), np.int64)
    # A line's padding counts as one more sequence, so that attention kernels see every place covered.
    cu_seq_lens = np.zeros(stop_segment - first_segment + height + 1, np.int32)
    sequences = longest = 0
    for line in range(height):
        padding = width - filled[line]
        at = padding if pads_left else 0
        for segment in range(line_offsets[line], line_offsets[line + 1]):
            start, length = starts[segment], lengths[segment]
            # Unsigned indices spare Numba its test for negative ones, which keeps it from using vector instructions.
            source, target, count = np.uint64(start), np.uint64(at), np.uint64(length)
            for i in range(count):
                out_ids[line, target + i] = tokens[source + i]
            for i in range(count):
                out_positions[line, target + i] = i
            if alignment != _NO_LABELS:
                shift = np.uint64(alignment == _SHIFTED)
                for i in range(count - shift):
                    label = labels[source + shift + i]
                    out_labels[line, target + i] = ignore_index if label == NO_TARGET else label
                if alignment == _SHIFTED:
                    last = next_labels[segment]
                    out_labels[line, at + length - 1] = ignore_index if last == NO_TARGET else last
                elif alignment == _NEXT_TOKEN:  # Or the segment before would be trained to predict this one.
                    out_labels[line, at] = ignore_index
            at, sequences, longest = at + length, sequences + 1, max(longest, length)
            cu_seq_lens[sequences] = line * width + at
        if padding:
            at = 0 if pads_left else at
            for place in range(padding):
                out_ids[line, at + place] = pad_id
                out_positions[line, at + place] = place if is_packed else 0
                if alignment != _NO_LABELS:
                    out_labels[line, at + place] = ignore_index
            sequences, longest = sequences + 1, max(longest, padding)
            cu_seq_lens[sequences] = (line + 1) * width
    return out_ids, out_labels, out_positions, cu_seq_lens[: sequences + 1], longest, filled, num_tokens


# Numba starts up at the first call. That belongs with the imports, where it does not hold up the first batch.
layout_of(Block.of(Documents.join([]), np.zeros(1, np.int64)), BatchSpec("packed", None, "none", 0, 0))(0, 0)
