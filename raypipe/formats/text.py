"""Text files, that are one document each."""

import io

import pyarrow as pa

from raypipe.formats.records import RECORD_LIMIT, ReadSettings, Shard
from raypipe.formats.tables.strings import explain_not_utf8
from raypipe.storage.compression import find_codec, open_stream
from raypipe.storage.files import File

HOLDS_NUL = "holds a NUL byte, so it is binary or UTF-16. Save it as UTF-8, or leave it out."
_TOO_LARGE = (
    f"beyond the limit of {RECORD_LIMIT:,} bytes in one record. If it holds many documents, set the source's "
    'separator to what stands between them, as in `separator: "\\n\\n"`.'
)


class TextShard(Shard):
    kind = "text"

    def __init__(self, file: File, settings: ReadSettings) -> None:
        super().__init__(file, "text")
        if file.size > RECORD_LIMIT:
            raise file.fault(f"is one document of {file.size:,} bytes, {_TOO_LARGE}")
        self.set_groups([(1, file.size)])

    def _read(self, start: int, stop: int) -> list[bytes]:
        with open_stream(self.file, find_codec(self.file), buffer_size=2**16) as stream:
            data = stream.read(RECORD_LIMIT + 1)
        if len(data) > RECORD_LIMIT:
            raise self.file.fault(f"unpacks to one document {_TOO_LARGE}")
        return [data]

    def parse(self, loaded: list[bytes]) -> pa.Table:
        return pa.table({"text": pa.array(map(self._decode, loaded), pa.large_string())})

    def _decode(self, data: bytes) -> str:
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        except UnicodeDecodeError as error:
            raise self.file.fault(explain_not_utf8(error)) from None
        if "\0" in text:
            raise self.file.fault(HOLDS_NUL)
        return text
