"""The errors that raypipe raises."""

import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

_USER = re.compile(r"(?<=://)(?:[^/?\s]+|[^/@:[\s]*:(?!:|\d+[/?])[^@\s]+)@")
"""A name and a password before a URL's host. The password may have a slash that should have been escaped."""
_QUERY = re.compile(r"""(://[^\s'"`?]{0,2000})\?[\w.%-]+=[^\s'"`\\]*?(?=[.,:]?(?:[\s'"`\\]|$))""")
_SIGNING = r"[?&][\w.-]{0,40}(?:sig|token|key|secret|passw|credential|auth\b|policy)[\w.-]{0,40}="
_SIGNATURE = re.compile(rf"""(?i)({_SIGNING}|Bearer (?=\S{{16}}))(?!hidden-)([^&\s'"`]+)""")


class RaypipeError(Exception):
    """The base of every error that raypipe raises on purpose. Its message shows no URL's credentials or query."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(RaypipeError):
    """A setting or an argument is wrong. The message names it."""


class DataError(RaypipeError):
    """A file, a record or an example is damaged, or cannot be used as it is. The message says where it is."""


class StateError(RaypipeError):
    """A loader cannot resume from the given state, or cannot reach the given step."""


class UnclearError(ConfigError, DataError):
    """A source's files or first records do not show how they are meant. The message names the data and a setting.

    `settings` holds the source's settings that the message suggests first. `raypipe inspect` writes them.
    """

    def __init__(self, message: str, **settings: Any) -> None:
        super().__init__(message)
        self.settings = settings


class UnavailableError(DataError):
    """A file cannot be reached, or is no longer the one that was listed. It may be sound, so it is never skipped."""


class StorageError(UnavailableError):
    """A remote store kept failing for longer than `storage.retry_seconds`.

    The loader stays where it was, so iterating again goes on with the batch that was due.
    """


class RecordError(DataError):
    """A fault in one record of a file, whose other records may be sound."""

    def __init__(self, message: str, record: int) -> None:
        super().__init__(message, record)
        self.record = int(record)

    def __str__(self) -> str:
        return self.args[0]


class SampleError(DataError):
    """A fault in one sample of many, found by code that does not know which file they came from."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = int(index)
        self.reason = reason

    def __str__(self) -> str:
        return f"Text {self.index} {self.reason}"


class DoubtError(SampleError):
    """A sample is well formed, but it does not show what it means.

    Among a source's first records it is refused. Later it is left out, as long as such records are rare. `remedy` holds
    source settings that answer the doubt, such as `ignore=["images"]`. They are added to the message, ready to paste.
    """

    def __init__(self, index: int, reason: str, **remedy: object) -> None:
        super().__init__(index, reason)
        self.remedy = remedy


def find_doubt(error: DataError) -> DoubtError | None:
    """Gives the doubt behind an error. Code that knows the file raises a `RecordError` while it handles the doubt."""
    return error.__context__ if isinstance(error.__context__, DoubtError) else None


OnFault = Callable[[RaypipeError, str], None]
"""A function that is given an error and its file or path. If it returns, opening goes on with the sound files."""


def refuse(error: RaypipeError, file: str) -> None:
    raise error


def excusing(on_fault: OnFault, files: Container[str]) -> OnFault:
    """Gives an `OnFault` that ignores the faults of these files."""
    return lambda error, file: None if file in files else on_fault(error, file)


SKIP_ADVICE = " To leave it out and go on, set `on_error: skip` on the source."


def advise_skipping(error: DataError) -> DataError:
    """Gives the same error, with the setting that would skip the fault added to its message."""
    if not isinstance(error, UnavailableError) and not str(error).endswith(SKIP_ADVICE):
        error.args = f"{str(error).removesuffix('.')}{'.' * (str(error)[-1] != '?')}{SKIP_ADVICE}", *error.args[1:]
    return error


def printable(text: str) -> str:
    """Escapes control characters. Names and text come from the data, and must not control a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def mask_signatures(text: str) -> str:
    """Replaces tokens, and the parameters that usually sign a link, by digests. Links that differed still do."""
    return _SIGNATURE.sub(lambda found: f"{found[1]}hidden-{sha256(ascii(found[2]).encode()).hexdigest()[:12]}", text)


def without_secrets(text: str) -> str:
    """Gives a message in which each URL lacks its credentials and its query."""
    return mask_signatures(_QUERY.sub(r"\1", _USER.sub("", text)))


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Cuts an error off from its causes if one of them quotes a secret, since a traceback would show them.

    A library's error then becomes an `OSError`.
    """
    try:
        yield
    except Exception as error:
        chain: list[BaseException] = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
            chain.append(cause)
        if all(without_secrets(text) == text for text in map(str, chain)):
            raise
        kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
        raise (error if isinstance(error, RaypipeError) else kind(without_secrets(str(error)))) from None
