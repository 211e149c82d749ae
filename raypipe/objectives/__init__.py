"""Objectives: what a record becomes, and what its batch holds. Each is one file, behind `base.Objective`.

`encoders.py` has the encoders that objectives share, one for each form of record.
"""

from collections.abc import Sequence

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.formats.records import KIND_NAMES, PAIR_KINDS
from raypipe.objectives.base import Objective
from raypipe.objectives.causal import Causal
from raypipe.objectives.classification import Classification
from raypipe.objectives.contrastive import Contrastive
from raypipe.objectives.generation import Generating
from raypipe.objectives.masked import Masked
from raypipe.objectives.preference import Preference
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer

OBJECTIVES: dict[str, type[Objective]] = {
    "causal": Causal,
    "masked": Masked,
    "classification": Classification,
    "contrastive": Contrastive,
    "generation": Generating,
}


def choose_objective(config: Config, sources: Sequence[Source], tokenizer: Tokenizer | None) -> Objective:
    """A pipeline has one objective. The causal one becomes that of preference pairs where the sources hold those."""
    pairs = next((source for source in sources if source.kind in PAIR_KINDS), None)
    if not pairs or config.objective.type != "causal":
        return OBJECTIVES[config.objective.type].of(config, sources, tokenizer)
    if other := next((source for source in sources if source.kind not in PAIR_KINDS), None):
        raise ConfigError(
            f"Source {pairs.name!r} holds preference pairs, but {other.name!r} holds {KIND_NAMES[other.kind]}. A batch "
            "has pairs alone, so give each a pipeline of its own."
        )
    return Preference()
