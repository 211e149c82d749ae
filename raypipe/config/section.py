"""What all sections of a config share: the types of values, and errors that name the setting."""

import difflib
import reprlib
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from raypipe.errors import ConfigError


class _Repr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to write out an integer of thousands of digits."""
        return repr(x) if x.bit_length() <= 128 else f"<a number of {x.bit_length():,} bits>"


_REPR = _Repr()
_REPR.maxlevel, _REPR.maxstring, _REPR.maxother = 2, 200, 200


def brief(value: object) -> str:
    """A setting's value for a message, however large it is."""
    return f"{_REPR.repr(value):.300}"


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _path_as_text(value: object) -> object:
    return fspath(value) if isinstance(value, PathLike) else value


Integer = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=-(2**63), lt=2**63)]
Natural = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(ge=1)]
Weight = Annotated[float, BeforeValidator(_refuse_bool), Field(ge=0, allow_inf_nan=False)]
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]

Overlong = Literal["split", "truncate", "drop", "error"]


class Section(BaseModel):
    """A group of settings that cannot be changed once it is made. Any wrong setting raises a `ConfigError`."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    prefix: ClassVar[str] = ""

    def __init__(self, /, **settings: Any) -> None:
        for key in settings:
            if key not in type(self).model_fields:
                raise ConfigError(f"Unknown setting {brief(self.prefix + key)}. {self._suggest(key)}")
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ConfigError(self._explain(error, settings)) from None

    @classmethod
    def of(cls, value: object) -> Self:
        """Makes the section from a mapping of its settings, or from a bare path if it has a `path`.

        A value that is such a section already is returned as it is.
        """
        if isinstance(value, cls):
            return value
        if isinstance(value, str | PathLike) and "path" in cls.model_fields:
            return cls(path=value)
        if isinstance(value, Mapping):
            return cls(**{brief(key) if isinstance(key, int) else str(key): item for key, item in value.items()})
        raise ConfigError(f"{cls.prefix[:-1] or 'The config'} is {brief(value)}, but should be a mapping of settings.")

    @classmethod
    def _suggest(cls, key: str) -> str:
        if nearest := difflib.get_close_matches(key, cls.model_fields, n=1):
            return f"Did you mean {nearest[0]!r}?"
        for section in Section.__subclasses__():
            if section.prefix and key in section.model_fields:
                return f"Did you mean {section.prefix + key!r}?"
        return f"The settings here are {', '.join(cls.model_fields)}."

    @classmethod
    def _explain(cls, error: ValidationError, settings: Mapping[str, Any]) -> str:
        # A union fails once for each member. The member of the right type has the useful complaint.
        fault = min(error.errors(), key=lambda fault: fault["type"].endswith("_type"))
        key = str(fault["loc"][0])
        if fault["type"] == "missing":
            return f"{cls.prefix}{key} is required."
        reason = fault["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        return f"{cls.prefix}{key} is {brief(settings[key])}, but {reason[0].lower()}{reason[1:]}."


def check_schedule(value: Any) -> Any:
    if isinstance(value, dict):
        if 0 not in value:
            raise ValueError("a schedule should start at step 0")
        return dict(sorted(value.items()))
    return value


def anchor(path: str, base: Path) -> str:
    return path if "://" in path else str(base / Path(path).expanduser())
