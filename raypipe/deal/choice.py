"""Which dealer a config needs."""

from raypipe.config import Config
from raypipe.deal.dealer import Dealer, EpochDealer, Position
from raypipe.deal.stream import Stream


def make_dealer(config: Config, streams: list[Stream], position: Position) -> Dealer:
    if not config.is_mixture:
        return EpochDealer(config, streams, position)
    from raypipe.deal.mixture import MixtureDealer  # These load Numba.
    from raypipe.deal.turns import TurnDealer

    return (MixtureDealer if config.objective.mixes_within_steps else TurnDealer)(config, streams, position)
