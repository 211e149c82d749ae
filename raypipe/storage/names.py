"""The parts of a file's name: its stem, its suffix, and the suffix of any compression."""

import re

from raypipe.storage.compression import SUFFIXES

_SUFFIX = re.compile(rf"(\.[^./]+?)(?:{SUFFIXES})?$")


def suffix_of(name: str) -> str:
    """Gives the suffix in lower case, and from before any compression: `A.JSONL.gz` gives `.jsonl`."""
    found = _SUFFIX.search(name.lower())
    return found[1] if found else ""


def stem_of(name: str) -> str:
    """Gives a name without its suffix and any compression: `a.b.jsonl.gz` gives `a.b`."""
    found = _SUFFIX.search(name.lower())
    return name[: len(name) - len(found[0])] if found else name


def is_compressed(name: str) -> bool:
    return bool(re.search(f"{SUFFIXES}$", name.lower()))
