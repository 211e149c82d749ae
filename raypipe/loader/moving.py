"""Carrying a state's position and orders over to a config whose sources may have changed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from raypipe.config import Config, OrderConfig
from raypipe.deal.dealer import Account, Position
from raypipe.errors import StateError
from raypipe.loader.positions import check_cursor
from raypipe.loader.state_format import State, StoredSource
from raypipe.plan.base import Plan
from raypipe.plan.cursors import restart_window, without_splits
from raypipe.plan.growth import grow
from raypipe.plan.tasks import Cursor
from raypipe.sources.catalog import Catalog, Generation
from raypipe.stages.metadata import Metadata


@dataclass
class Continued:
    """A source of the config that goes on from one of the state."""

    old: StoredSource
    stored: StoredSource
    """What later states will say of it."""
    catalog: Catalog
    """The counts on which its order rests."""
    earlier: Generation | None
    """Its files as the state knows them, if its manifest has gained others since."""
    restarts: bool = False
    """Whether it selects other records now, so that its open window must start again."""
    until_epoch: int | None = None
    """The stream's epoch at which the gained files join, if that is still to come."""


class Mover:
    def __init__(
        self, config: Config, metadata: Metadata, plans: list[Plan], continued: Mapping[int, Continued]
    ) -> None:
        """`plans` are those of a new run. `continued` has the sources that go on, by their numbers in the config."""
        self._config, self._plans, self._continued = config, plans, continued
        sources = [
            replace(source, catalog=continued[number].catalog) if number in continued else source
            for number, source in enumerate(metadata.sources)
        ]
        self._metadata = replace(metadata, sources=sources)
        kept = {config.stream_of(number): one.old.shuffle for number, one in continued.items()}
        self._shuffles = self._metadata.shuffles(config.order, kept)

    def move(self, saved: State, position: Position) -> tuple[Position, list[Plan]]:
        """`position` has the state's cursor for each stream that goes on, and a first one for any other."""
        config, cursors, plans = self._config, list(position.cursors), []
        splits = saved.settings.get("order.splits")
        if not (isinstance(splits, int) and 1 <= splits < 2**63):
            raise StateError("The state is damaged: its order.splits is no count.")
        for stream, cursor in enumerate(position.cursors):
            own = {number: one for number, one in self._continued.items() if config.stream_of(number) == stream}
            # A pass that is under way keeps its files. One that has not begun takes the new ones at once.
            held_until = (one.old.until_epoch or 0 for one in own.values() if one.earlier)
            passes = -(-max([cursor.epoch + cursor.has_begun, *held_until]) // splits)
            passes *= cursor.epoch < passes * splits
            plans.append(self._plan(stream, own, config.order, passes))
            for one in own.values():
                one.until_epoch = passes * config.order.splits if one.earlier and passes else None
            if own and splits != config.order.splits:
                split = self._plan(stream, own, config.order.model_copy(update={"splits": splits}), passes)
                check_cursor(split, cursor, config)
                cursors[stream] = without_splits(split, plans[stream], cursor)
            if any(one.restarts for one in own.values()):
                check_cursor(plans[stream], cursors[stream], config)
                cursors[stream] = restart_window(plans[stream], cursors[stream])

        moved, was_mixture = position._replace(cursors=tuple(cursors)), bool(saved.settings.get("mixture"))
        if config.is_mixture and not was_mixture:
            tokens = [(position.tokens or 0) * (number in self._continued) for number in range(len(cursors))]
            moved = moved._replace(accounts=tuple(map(Account, tokens)))
        elif not config.is_mixture and (was_mixture or moved != position or not self._continued):
            moved = self._alone(moved, plans[0], was_mixture)
        return moved, plans

    def _plan(self, stream: int, own: Mapping[int, Continued], order: OrderConfig, held_passes: int) -> Plan:
        """Gives a stream's plan, in which so many passes from the run's first lack the files that were gained."""
        plan, shuffle = self._plans[stream], self._shuffles[stream]
        if (
            plan.shuffle != shuffle
            or order is not self._config.order
            or any(one.stored.counted_as for one in own.values())
        ):
            plan = self._metadata.plan(order, stream, {}, shuffle)
        if (grown := {number: one.earlier for number, one in own.items() if one.earlier}) and held_passes:
            return grow(self._metadata.plan(order, stream, grown, shuffle), plan, held_passes * order.splits)
        return plan

    def _alone(self, position: Position, plan: Plan, was_mixture: bool) -> Position:
        """Outside a mixture, the run's epoch and its progress are those of the one cursor."""
        (cursor,), epoch_step, splits = position.cursors, position.epoch_step, plan.order.splits
        if not self._continued:
            cursor, epoch_step = Cursor(0 if was_mixture else -(-position.epoch // splits) * splits), 0
        elif was_mixture:
            epoch_step = min(position.step, int(cursor.has_begun))
        extent = plan.locate(cursor) if cursor.has_begun else None
        progress = min(extent.before / max(extent.epoch_size, 1), 1.0) if extent else 0.0
        return position._replace(
            epoch=cursor.epoch, epoch_step=epoch_step, progress=progress, cursors=(cursor,), accounts=(Account(),)
        )
