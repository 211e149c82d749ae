"""Turning a state of an earlier version into one of the current version."""

import logging
from collections.abc import Mapping
from itertools import combinations
from typing import Any

from raypipe.loader.state_format import VERSION, State, digest_items, digest_rules
from raypipe.plan.shuffle import Shuffle

logger = logging.getLogger(__name__)

_INHERITED = {"holdout_copies": "holdout", "empty_replies": "chat_template"}
"""The settings whose new default would move rows, each with the rule that shows whether it concerns a run."""


def upgrade(saved: State, meanings: Mapping[int, Mapping[str, Any]]) -> None:
    """Changes the state in place. `meanings` has, for each of its sources that goes on, what the config now says of it.

    Earlier versions hold only the first part of the tokenizer's name, and parts that a state lacks are never compared.
    """
    logger.warning("The state is from an earlier release of raypipe. CHANGELOG.md tells what may differ from here on.")
    rules = {rule for number in meanings for rule in saved.sources[number].rules}
    for number, meaning in meanings.items():
        source = saved.sources[number]
        source.shuffle = Shuffle(salt=1 if saved.settings.get("mixture") else 0)
        source.inherited = [name for name, rule in _INHERITED.items() if rule in rules]
        # Versions 1 and 2 store some of these settings as keys of the rules. A distributed checkpoint has dropped
        # such keys by now, so only the digest tells whether the rules had any others.
        moved = [name for name, rule in source.rules.items() if name in meaning and meaning[name] == rule]
        source.meaning |= {name: digest_items(source.rules.pop(name)) for name in moved}
        subsets = (dict(some) for count in range(len(meaning) + 1) for some in combinations(meaning.items(), count))
        if any(digest_rules(source.rules | some) == source.rules_digest for some in subsets):
            source.rules_digest = digest_rules(source.rules)
    saved.version = VERSION
