"""How much of a compressed file can be trusted. A decoder gives wrong bytes until it reaches the frame's checksum."""

from collections.abc import Callable
from typing import NamedTuple

from raypipe.errors import DataError
from raypipe.storage.compression import read_through
from raypipe.storage.files import File
from raypipe.util.cache import cached

_TAIL_BYTES = 16
_GARBLED_BYTES = 2**20
"""How far damage near its end may change the decoded size of a gzip frame."""


class Damage(NamedTuple):
    sound_bytes: int
    """The decoded bytes of the frames before the damaged one."""
    error: DataError


def find_damage(file: File, codec: str, check_cancelled: Callable[[], object] = lambda: None) -> Damage | None:
    """Decode all of a file, unless that was done before. None if it is sound, or only cut short."""

    def check() -> list[object]:
        ending = read_through(file, codec, check_cancelled)
        is_cut_short = ending.is_inside_frame and not _looks_complete(file, codec, ending.unchecked_bytes)
        file.check_unchanged()  # Or the verdict on a newer version could be stored as this one's.
        return [ending.checked_bytes, "" if is_cut_short else ending.damage]

    sound_bytes, reason = cached(["checksums", file.version], check)
    error = file.fault(f"cannot be read: its {codec} data is truncated or damaged ({reason}).")
    return Damage(sound_bytes, error) if reason else None


def _looks_complete(file: File, codec: str, frame_bytes: int) -> bool:
    """Damage can make a decoder miss a frame's end, and decode the checksum, or zeros that fill the file, as data.

    zstd and bz2 give nothing of a compressed block until they have all of it, so there that does no harm.
    """
    size = min(file.size, _TAIL_BYTES)
    with file.open() as opened:
        tail = opened.array(file.size - size, size, "u1").tobytes()
    if codec == "gzip":  # A frame ends with its decoded size, modulo 2**32.
        difference = (int.from_bytes(tail[-4:], "little") - frame_bytes) % 2**32
        return min(difference, 2**32 - difference) < _GARBLED_BYTES or not any(tail)
    return not any(tail) or (codec == "xz" and tail.endswith(b"YZ"))
