"""A scan finds what only reading a whole file tells, such as where its records are. Its result is a JSON value."""

from collections.abc import Callable
from typing import Any

from raypipe.config.source import NAMED_ROLES
from raypipe.formats.records import ReadSettings
from raypipe.storage.files import File
from raypipe.util.cache import cached
from raypipe.util.progress import Report

Scan = Callable[[Report], Any]
"""A scan reads a file through, and reports how many of its stored bytes are done."""
Scanner = Callable[[Scan], Any]
"""A scanner gives a scan's result, by running the scan or from where the result was kept."""


def scan_key(file: File, settings: ReadSettings) -> object:
    """Gives the key of a file's scan in the local cache, without opening the file."""
    nested = [named for role in NAMED_ROLES if "." in str(named := getattr(settings.source, role))]
    syntax = [settings.source.format, settings.source.separator]
    return ["scan", syntax, file.version, settings.skips, nested]


def through_cache(file: File, settings: ReadSettings, report: Report = lambda done: None) -> Scanner:
    return lambda scan: cached(scan_key(file, settings), lambda: scan(report))
