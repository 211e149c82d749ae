"""Weights that `set_weights` has set: the schedule that they make, and their form in a state."""

import logging
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raypipe.config import Config
from raypipe.config.section import brief
from raypipe.deal.schedule import Schedule, weight_schedules
from raypipe.errors import ConfigError, StateError
from raypipe.loader.matching import Matches
from raypipe.loader.state_format import State
from raypipe.sources.source import source_name
from raypipe.util.digest import digest

logger = logging.getLogger(__name__)


class NewWeights(NamedTuple):
    """One call of `set_weights`."""

    step: int
    weights: tuple[float, ...]
    """One for each source."""


def read_call(config: Config, step: int, given: Mapping[str, Any]) -> NewWeights:
    """A source that is not named keeps the weight that it has at this step."""
    if not config.is_mixture:
        raise ConfigError("set_weights needs a mixture. Give every source a weight, and set order.epoch_steps.")
    if not isinstance(given, Mapping):
        raise ConfigError(f"set_weights takes a mapping from the sources' names to weights, not {brief(given)}.")
    weights = {source_name(one): its.at(step) for one, its in zip(config.sources, weight_schedules(config))}
    for name, weight in given.items():
        if name not in weights:
            raise ConfigError(f"set_weights names {brief(name)}, but the sources are {list(weights)}.")
        try:
            weights[name] = math.nan if isinstance(weight, str | bytes | bool) else float(weight) + 0.0
        except (TypeError, ValueError, OverflowError, RuntimeError):
            weights[name] = math.nan
        if not 0 <= weights[name] < math.inf:
            raise ConfigError(
                f"set_weights gives {name!r} the weight {brief(weight)}. It should be a number from 0 up."
            )
    call = NewWeights(step, tuple(weights.values()))
    weight_schedules(reweighted(config, [call]))  # It refuses weights that are all 0.
    return call


def in_force(calls: Sequence[NewWeights], step: int) -> list[NewWeights]:
    """Gives the calls that may decide a step from this one on."""
    return list(calls[max(bisect_right(calls, step, key=lambda call: call.step) - 1, 0) :])


def reweighted(config: Config, calls: Sequence[NewWeights]) -> Config:
    """Gives the config with the calls written into its schedules. Any source's next entry ends a call for all."""
    if not calls:
        return config
    schedules = weight_schedules(config)
    starts = {start for schedule in schedules for start in schedule.starts}
    stages = sorted(({start: tuple(its.at(start) for its in schedules) for start in starts} | dict(calls)).items())
    sources = [
        source.model_copy(update={"weight": {step: weights[number] for step, weights in stages}})
        for number, source in enumerate(config.sources)
    ]
    return config.model_copy(update={"sources": tuple(sources)})


def store_weights(config: Config, source: int, calls: Sequence[NewWeights]) -> list[str]:
    return [_digest(config, source), *(f"{step}:{weights[source]!r}" for step, weights in calls)] if calls else []


def restore_weights(config: Config, saved: State, matches: Matches) -> list[NewWeights]:
    if not any(source.weights for source in saved.sources):
        return []
    words = [[] if match is None else saved.sources[match].weights for match in matches]
    if len(matches) != len(saved.sources) or any(its[:1] != [_digest(config, n)] for n, its in enumerate(words)):
        logger.warning("The config's weights were edited, so they replace those that set_weights had set.")
        return []
    calls, names = [], list(map(source_name, config.sources))
    try:
        for call in zip(*(its[1:] for its in words), strict=True):
            steps, weights = zip(*(word.split(":") for word in call), strict=True)
            calls.append(read_call(config, int(steps[0]), dict(zip(names, map(float, weights)))))
    except (ValueError, ConfigError):
        raise StateError("The state is damaged: it has weights that set_weights cannot have set.") from None
    return sorted(calls)


def _digest(config: Config, source: int) -> str:
    return digest(vars(Schedule(config.sources[source].weight or 0.0)))[:6]
