"""What is compared. A section builds the data that it needs, and names its contenders."""

from collections.abc import Callable, Iterator

from benchmarks.contest import Contest
from benchmarks.data import Data
from benchmarks.sections import clusters, commands, engines, interfaces, order, selection, speed, starts

Section = Callable[[Data], Iterator[Contest]]

_DEFAULT: list[Section] = [
    *(speed.gpt2, speed.chat, speed.packed, speed.chunks, speed.parquet),
    *(interfaces.layouts, interfaces.formats, interfaces.calls, engines.tokenizers, commands.commands, commands.cores),
    *(interfaces.objectives, interfaces.ids, interfaces.methods, speed.variants, clusters.costs, clusters.mixtures),
    *(starts.resume, starts.streaming, selection.holdout, selection.blocklist, order.shuffle, order.pieces),
    *(clusters.requests, clusters.train, clusters.scale),
]
"""The most important come first, as the results are saved after each contest."""
_ON_REQUEST: list[Section] = [order.topics, order.learning, order.streamed, clusters.ranks, engines.vocabulary]

SECTIONS = {section.__name__: section for section in _DEFAULT + _ON_REQUEST}
DEFAULT = [section.__name__ for section in _DEFAULT]
