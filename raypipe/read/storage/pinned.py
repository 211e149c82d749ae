"""A file as a manifest has it. That may be long ago, and the data may since have been copied elsewhere."""

import platform
from dataclasses import dataclass, fields, replace

from raypipe.errors import DataError
from raypipe.read.storage.files import File
from raypipe.util.digest import digest_bytes

_SAMPLE_BYTES = 4096
"""Manifests store digests of samples, so this must never change."""
REMEDY = "Restore it, or delete the manifest and run `raypipe index` for a new run."


@dataclass(frozen=True)
class PinnedFile(File):
    """Its `listed_on` is empty if it now lies at another path, where its time says nothing."""

    sample: str | None = None
    """What `sample_of` gave. None if the file was only listed."""

    def check_unchanged(self) -> None:
        self.current()

    def current(self) -> File:
        listed = File(**{field.name: getattr(self, field.name) for field in fields(File)})
        if (now := listed.sibling(self.basename)) is None:
            raise self.unavailable(
                f"is in the source's manifest, but is gone, or not visible from this machine. {REMEDY}"
            )
        self.compare(now)
        return replace(now, listed_on=platform.node())

    def compare(self, now: File) -> None:
        """A copy has a time of its own, so there its bytes decide."""
        if now.size != self.size:
            raise self.changed(f"it had {self.size} bytes, and has {now.size}")
        if not self.has_time_of(now) or not self.mtime_ns:
            is_copy = not self.listed_on or (not self.scheme and self.listed_on != platform.node())
            if self.mtime_ns and not is_copy:
                raise self.changed("it has another modification time")
            if self.sample and self.sample != sample_of(now):
                raise self.changed("it has other contents")

    def changed(self, sign: str) -> DataError:
        return self.unavailable(f"changed since the source's manifest was written: {sign}. {REMEDY}")


def sample_of(file: File) -> str:
    """A digest of its start, its middle and its end."""
    size = min(_SAMPLE_BYTES, file.size)
    offsets = sorted({(file.size - size) * half // 2 for half in range(3)})
    with file.open() as opened:
        return digest_bytes(b"".join(opened.array(offset, size, "u1").tobytes() for offset in offsets))
