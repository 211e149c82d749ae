"""Objectives: what a record becomes, and what its batch holds. Each is one file, behind `base.Objective`.

`encoders.py` has the encoders that objectives share, one for each form of record.
"""

from collections.abc import Sequence

from raypipe.errors import ConfigError
from raypipe.formats.records import KIND_NAMES, PAIR_KINDS
from raypipe.objectives.base import Objective
from raypipe.objectives.causal import Causal
from raypipe.objectives.preference import Preference
from raypipe.sources.source import Source


def choose_objective(sources: Sequence[Source]) -> Objective:
    """A pipeline has one objective, which follows from what its sources hold."""
    if not (pairs := next((source for source in sources if source.kind in PAIR_KINDS), None)):
        return Causal()
    if other := next((source for source in sources if source.kind not in PAIR_KINDS), None):
        raise ConfigError(
            f"Source {pairs.name!r} holds preference pairs, but {other.name!r} holds {KIND_NAMES[other.kind]}. A batch "
            "has pairs alone, so give each a pipeline of its own."
        )
    return Preference()
