"""A file as a manifest has it. That may be long ago, and the data may since have been copied elsewhere."""

import platform
from dataclasses import dataclass, fields, replace

from raypipe.errors import DataError, StorageError
from raypipe.storage.files import File
from raypipe.util.digest import digest_bytes

_SAMPLE_BYTES = 4096
"""Manifests store digests of samples, so this must never change."""
REMEDY = (
    "Restore it, or put it on the source's `blocklist` to go on without it, or delete the manifest and run "
    "`raypipe index` for a new run."
)


@dataclass(frozen=True)
class PinnedFile(File):
    """Its `listed_on` is empty if it now lies at another path or in another store, where its time says nothing."""

    sample: str | None = None
    """What `sample_of` gave. It is None if the file was only listed."""

    @property
    def version(self) -> list[object]:
        return [*super().version, self.sample]

    @property
    def shows_changes(self) -> bool:
        """Whether `compare` would refuse a replacement. Without a sample, only a store's own time or tag can tell."""
        is_stamped = self.listed_on and self.scheme and bool(self.mtime_ns) != bool(self.tag)
        return bool(self.sample or is_stamped)

    def check_unchanged(self) -> None:
        self.current()

    def current(self) -> File:
        if (now := self.sibling(self.basename)) is None:
            raise self.unavailable(
                f"is in the source's manifest, but is gone, or not visible from this machine. {REMEDY}"
            )
        self.compare(now)
        return now

    def sibling(self, *basenames: str) -> File | None:
        """A file as it is here and now, of which the manifest says nothing."""
        values = {field.name: getattr(self, field.name) for field in fields(File)}
        return replace(File(**values), listed_on=platform.node()).sibling(*basenames)

    def compare(self, now: File) -> None:
        """A copy has a time of its own, so there its bytes decide. They also do if only the file's tag differs."""
        if now.size != self.size:
            raise self.changed(f"it had {self.size} bytes, and has {now.size}")
        is_copy = not self.listed_on or (not self.scheme and self.listed_on != platform.node())
        if not is_copy:
            if self.mtime_ns and not self.has_time_of(now):
                raise self.changed("it has another modification time")
            if self.has_other_contents(now.tag):
                raise self.changed("it has other contents")
        is_untouched = not is_copy and (self.mtime_ns or self.tag) and self.tag == now.tag
        if self.sample and not is_untouched and self.sample != sample_of(now):
            raise self.changed("it has other contents")

    def changed(self, sign: str) -> DataError:
        return self.unavailable(f"changed since the source's manifest was written: {sign}. {REMEDY}")


def is_lost(file: File) -> bool:
    """Tells whether it is a manifest's file that is gone or has changed."""
    try:
        if isinstance(file, PinnedFile):
            file.check_unchanged()
    except StorageError:
        raise
    except DataError:
        return True
    return False


def sample_of(file: File) -> str:
    """A digest of its start, its middle and its end."""
    size = min(_SAMPLE_BYTES, file.size)
    offsets = sorted({(file.size - size) * half // 2 for half in range(3)})
    with file.open() as opened:
        return digest_bytes(b"".join(opened.array(offset, size, "u1").tobytes() for offset in offsets))
