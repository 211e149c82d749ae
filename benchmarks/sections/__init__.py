"""What is compared. A section builds the data that it needs, and names its contenders."""

from collections.abc import Callable, Iterator

from benchmarks.contest import Contest
from benchmarks.data import Data
from benchmarks.sections import clusters, commands, engines, interfaces, order, selection, speed, starts

Section = Callable[[Data], Iterator[Contest]]

_DEFAULT: list[Section] = [
    *(speed.gpt2, speed.chat, speed.packed, speed.chunks, speed.parquet),
    *(interfaces.layouts, interfaces.formats, interfaces.calls, engines.tokenizers, commands.commands, commands.cores),
    *(interfaces.objectives, clusters.costs, clusters.scale, order.pieces, starts.streaming, selection.blocklist),
    *(order.shuffle, clusters.mixtures, clusters.requests, selection.holdout, starts.planning),
    *(interfaces.ids, interfaces.methods),
]
"""The most important come first, as the results are saved after each contest."""
_ON_REQUEST: list[Section] = [
    *(speed.variants, starts.resume, starts.steady, order.streamed, order.topics, order.learning),
    *(clusters.train, clusters.ranks, engines.vocabulary),
]

SECTIONS = {section.__name__: section for section in _DEFAULT + _ON_REQUEST}
DEFAULT = [section.__name__ for section in _DEFAULT]
