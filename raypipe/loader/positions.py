"""Refusing a saved position that no run over this data can have reached.

Step sizes and weights may have been others for most of the run, so each check holds for all of them.
"""

from collections.abc import Sequence

from raypipe.config import Config
from raypipe.deal.dealer import Position
from raypipe.errors import StateError
from raypipe.formats.records import RECORD_LIMIT
from raypipe.plan.base import Plan
from raypipe.plan.tasks import Cursor

_MOST_CREDIT_ROWS = 1000
"""A mixture keeps each source within about one row of its share."""


def check_position(position: Position, config: Config, plans: Sequence[Plan], was_changed: bool) -> None:
    """A run that `was_changed` may have dealt rows twice, so its cursors set no limit to its steps and tokens."""
    seq_len = max(config.packing.lengths)
    counts = position.step, position.epoch, *(n for each in position.cursors for n in each[:3])
    tokens = position.tokens or 0, sum(account.tokens for account in position.accounts)
    _require(max(counts) <= 2**63 and max(tokens) <= 2**62, "a count is too large")
    _require(position.epoch_step <= position.step, "its epoch has had more steps than the whole run")
    for plan, cursor, account in zip(plans, position.cursors, position.accounts):
        _check_repacking(plan, cursor, config.packing.lengths)
        rows = _most_rows_before(plan, cursor, config)
        if config.is_mixture:
            rows += cursor.epoch * _most_rows(plan, plan.size, config)
            is_possible = was_changed or account.tokens <= rows * seq_len
            _require(is_possible, "a source has given more tokens than lie before its cursor")
            is_near = abs(account.credit) <= _MOST_CREDIT_ROWS * seq_len
            _require(is_near, f"a source is over {_MOST_CREDIT_ROWS:,} rows from its share")
        else:
            _require(cursor.epoch == position.epoch, "its cursor is in another epoch than its step")
            _require(was_changed or position.epoch_step <= rows, "its epoch has had more steps than rows")
            _require(not any(account), "it has accounts, but the sources have no weights")


def check_cursor(plan: Plan, cursor: Cursor, config: Config) -> None:
    _require(max(cursor[:3]) <= 2**63, "a count is too large")
    _most_rows_before(plan, cursor, config)


def check_order(origin: Position, position: Position) -> None:
    """From the origin on, the stream has only been dealt, with no jumps."""
    steps = position.step - origin.step
    if origin.epoch == position.epoch:
        _require(steps == position.epoch_step - origin.epoch_step >= 0, _unreachable(position))
    else:
        _require(origin.epoch < position.epoch and steps >= position.epoch_step, _unreachable(position))


def check_distance(origin: Position, position: Position, config: Config, plans: Sequence[Plan]) -> None:
    """Check a position against an origin since which the settings have stayed as they are now."""
    if isinstance(config.order.sampler, str):  # A user's sampler makes each epoch as long as it likes.
        epoch_steps = config.order.epoch_steps or _most_rows(plans[0], plans[0].size, config)
        most = (position.epoch - origin.epoch) * epoch_steps + position.epoch_step
        _require(position.step - origin.step <= most, _unreachable(position))
    is_onwards = all(_place(before) <= _place(now) for before, now in zip(origin.cursors, position.cursors))
    _require(is_onwards, "a cursor lies before the place where it started")


def _place(cursor: Cursor) -> tuple[int, ...]:
    return cursor.epoch, cursor.window, len(cursor.repacking.used) if cursor.repacking else 0, cursor.row


def _check_repacking(plan: Plan, cursor: Cursor, lengths: list[int]) -> None:
    """A length at which no row was dealt yet may be one that the schedule has lost since."""
    if cursor.repacking:
        seq_len, used, done = cursor.repacking
        dealt_at = {stage[0] for stage in used} | ({seq_len} if cursor.row else set())
        _require(dealt_at <= set(lengths), "it has rows of a length that seq_len never had")
        _require(done <= plan.size, "it has used more than its data holds")


def _is_one_row_each(plan: Plan, config: Config) -> bool:
    return plan.is_chunked and min(config.packing.lengths) == max(config.packing.lengths)


def _most_rows(plan: Plan, size: int, config: Config) -> int:
    """Bound the rows of so much of a plan. A chunk is one row, and other samples have a token in each of theirs."""
    return size if _is_one_row_each(plan, config) else (size + 1) * RECORD_LIMIT


def _most_rows_before(plan: Plan, cursor: Cursor, config: Config) -> int:
    """Count within the cursor's epoch. Where only packing tells a window's rows, its `Stream` checks the row."""
    plan.check(cursor)
    if not cursor.has_begun:  # A user's sampler may have no such epoch, and is not asked for it yet.
        return _most_rows(plan, 0, config)
    extent = plan.locate(cursor)
    if extent is None or cursor.row >= _most_rows(plan, extent.size, config):
        raise StateError(
            f"The state points at row {cursor.row} of window {cursor.window} of epoch {cursor.epoch}, which this data "
            "does not have. The files agree with the state, so the state is damaged."
        )
    return _most_rows(plan, extent.before + (cursor.row if _is_one_row_each(plan, config) else extent.size), config)


def _unreachable(position: Position) -> str:
    return f"step {position.step} cannot be step {position.epoch_step} of epoch {position.epoch}"


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise StateError(f"The state is damaged: {otherwise}.")
