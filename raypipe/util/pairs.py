"""Where the sides lie in documents that are preference pairs."""

import numpy as np

from raypipe.util.arrays import Array, gather, offsets_of
from raypipe.util.documents import CHOSEN_LENGTH, Documents


def sides_of(pairs: Documents) -> tuple[Array, Array]:
    """Their starts and lengths, each with a column for the chosen side and one for the rejected."""
    starts, chosen = pairs.offsets[:-1], pairs.segment_column(CHOSEN_LENGTH)
    return np.column_stack([starts, starts + chosen]), np.column_stack([chosen, pairs.lengths - chosen])


def common_lengths(tokens: Array, starts: Array, lengths: Array) -> Array:
    """How many opening tokens the two sides of each share."""
    offsets = offsets_of(shorter := lengths.min(axis=1))
    differs = gather(tokens, starts[:, 0], shorter) != gather(tokens, starts[:, 1], shorter)
    places = np.append(np.flatnonzero(differs), offsets[-1])
    return np.minimum(places[places.searchsorted(offsets[:-1])] - offsets[:-1], shorter)
