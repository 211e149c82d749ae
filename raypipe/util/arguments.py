"""Checks on the arguments of public functions."""

from numbers import Integral
from typing import Any, get_args

from raypipe.errors import ConfigError


def check_integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        shown = "huge" if isinstance(value, int) and value.bit_length() > 256 else f"{value!r:.200}"
        raise ConfigError(f"{name} is {shown}, but it should be a whole number from {least} to {most}.")
    return int(value)


def check_choice(name: str, value: object, literal: object) -> None:
    if value not in (choices := get_args(literal)):
        raise ConfigError(f"{name} is {value!r}, but it should be one of {', '.join(map(repr, choices))}.")
