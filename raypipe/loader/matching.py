"""Which of a state's sources each source of a config is."""

import logging
from collections.abc import Callable, Sequence

from raypipe.errors import StateError
from raypipe.loader.state_format import State, StoredSource
from raypipe.sources.catalog import UNSAMPLED

logger = logging.getLogger(__name__)

Matches = list[int | None]
"""For each source of the config, its number in the state. A new source has None."""


def match_sources(
    saved: State,
    sources: Sequence[StoredSource],
    is_mixture: bool,
    has_grown: Callable[[StoredSource, int], object],
    allow_changes: bool,
) -> Matches:
    """`has_grown` tells whether a saved source is an earlier generation of the source with this number."""
    was_mixture = bool(saved.settings.get("mixture"))
    names, old_names = [source.name for source in sources], [source.name for source in saved.sources]
    if not (was_mixture or is_mixture):
        if len(names) != len(old_names) or (names != old_names and sorted(names) == sorted(old_names)):
            remedy = (
                "To add a source, give all of them a weight, set order.epoch_steps, and pass allow_source_changes=True."
                if len(old_names) == 1
                else "Set them back, or start a new run."
            )
            raise StateError(
                f"The state was saved with the sources {old_names!s:.300}, and they are {names} now. Sources without "
                f"weights are shuffled as one, so their list and its order cannot change. {remedy}"
            )
        return list(range(len(sources)))
    if len(old_names) > 1 and not was_mixture:
        raise StateError(
            f"The sources {old_names!s:.300} had no weights when the state was saved. They were shuffled as one, so "
            "none has a place of its own to go on from. Remove the weights, or start a new run."
        )
    if len(names) > 1 and not is_mixture:
        raise StateError(
            f"The sources had weights when the state was saved, and {names} have none now, so they would be shuffled "
            "as one. Give each a weight, or keep only one of them and pass allow_source_changes=True."
        )
    unmatched = dict(enumerate(saved.sources))
    matches: Matches = [None] * len(sources)
    # A name may have come from a mount point, so data counts too.
    tests: list[Callable[[StoredSource, int], object]] = [
        lambda old, number: old.name == names[number] and old.has_data_of(sources[number]),
        lambda old, number: old.has_data_of(sources[number]),
        lambda old, number: old.name == names[number],
        has_grown,
    ]
    for is_match in tests:
        for number in range(len(sources)):
            if matches[number] is None and (alike := [n for n, old in unmatched.items() if is_match(old, number)]):
                if len(alike := [n for n in alike if unmatched[n].rules == sources[number].rules] or alike) > 1:
                    olds = [unmatched[n].name for n in alike]
                    raise refuse_doubt(olds, names[number], "those have the same data, so only a name can tell which")
                matches[number] = alike[0]
                del unmatched[alike[0]]
    added = [name for name, match in zip(names, matches) if match is None]
    removed = [source.name for source in unmatched.values()]
    changes = [f"Sources {how}: {its!s:.300}." for how, its in (("added", added), ("removed", removed)) if its]
    if was_mixture != is_mixture:
        changes.insert(0, "A mixture has become a lone source." if was_mixture else "A lone source has got a weight.")
    if changes and not allow_changes:
        raise StateError(
            f"The sources differ from the state's. {' '.join(changes)} Pass allow_source_changes=True to go on."
        )
    if changes:
        logger.warning("%s The sources that stay go on from where they were.", " ".join(changes))
    return matches


def is_surely_renamed(old: StoredSource, source: StoredSource) -> bool:
    """Token shards of other data often have the same names and sizes, so only a sample of the bytes can tell."""
    return old.contents == source.contents and old.contents not in (None, UNSAMPLED)


def refuse_doubt(olds: Sequence[str], name: str, cause: str, other: str = "") -> StateError:
    return StateError(
        f"Source {name!r} may be the state's source {' or '.join(f'{old!r:.99}' for old in olds)}, but {cause}. "
        f"To go on from where that one was, give the source its former name, as in `name: {olds[0]!r:.99}`.{other}"
    )
