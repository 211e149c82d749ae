"""The entries of a blocklist, as a config or a file spells them."""

import os
from collections.abc import Mapping
from numbers import Number
from typing import Any

from raypipe.config.section import brief

RECORD_BITS = 40
"""A record's number has at most so many bits."""


def read_entry(entry: Any) -> dict[str, Any]:
    """Gives `file` and any `record`, of a mapping, a segment of a batch or a bare name. A fault is a `ValueError`."""
    if isinstance(entry, str | os.PathLike):
        entry = {"file": entry}
    entry = entry._asdict() if hasattr(entry, "_asdict") else entry
    if not (isinstance(entry, Mapping) and isinstance(file := entry.get("file"), str | os.PathLike) and file):
        raise ValueError(f"the entry {brief(entry)} should have a `file`, and may have a `record`")
    if "record" not in entry:
        # Other keys are notes. But if one of them is meant as the record, a whole file would be blocked in silence.
        for key, value in entry.items():
            if isinstance(value, Number | list) or (isinstance(value, str) and "record" in str(key).lower()):
                raise ValueError(
                    f"the entry {brief(entry)} has {brief(key)} and no `record`. Call that key `record`, or add a "
                    "`record` of null to block the whole file"
                )
    if (record := entry.get("record")) is None:
        return {"file": os.fspath(file)}
    try:  # A table with nulls turns its integers into floats, and a spreadsheet into text.
        number = int(record)
        is_sound = not isinstance(record, bool) and number == float(record) and 0 <= number < 2**RECORD_BITS
    except (TypeError, ValueError, OverflowError):
        is_sound = False
    if not is_sound:
        raise ValueError(f"the `record` of the entry {brief(entry)} should be one whole number, counted from 0")
    return {"file": os.fspath(file), "record": number}
