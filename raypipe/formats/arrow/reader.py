"""Arrow IPC, as a file or as the stream that Hugging Face's `save_to_disk` writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BaseModel, Field, TypeAdapter

from raypipe.config import SourceConfig
from raypipe.formats.arrow.headers import BATCH, DICTIONARY
from raypipe.formats.arrow.messages import FILE_MAGIC, Message, MessageDecoder, Messages, read_outline
from raypipe.formats.reader import Totals
from raypipe.formats.scans import Scanner
from raypipe.formats.slices import StoredBatch
from raypipe.formats.tables.columnar import ColumnarReader
from raypipe.formats.tables.expansion import expanded_size
from raypipe.storage.files import File
from raypipe.util.progress import Report

_Size = Annotated[int, Field(ge=0, le=2**50)]


class _Walked(BaseModel):
    batches: list[tuple[_Size, list[_Size]]]
    messages: list[tuple[bool, _Size, _Size]]


class ArrowReader(ColumnarReader):
    names = ("arrow",)
    suffixes = ".arrow", ".arrows", ".feather", ".ipc"
    magics = (FILE_MAGIC,)
    streams_whole_groups = True
    scan_shape = TypeAdapter(_Walked)

    @classmethod
    def scanned_bytes(cls, file: File, source: SourceConfig) -> int:
        """A local file is mapped, so that walking it loads little."""
        return file.size if file.scheme else 0

    @classmethod
    def open_bytes(cls, file: File) -> int:
        """One record batch may be all of the file."""
        return min(file.size, 2**27)

    def batches(self, record: int) -> Iterator[StoredBatch]:
        """Only a record batch's header tells its rows, so those before the record are walked past."""
        with self.file.open() as opened:
            messages, outline, decoder = Messages(opened), read_outline(self.file), None
            first, number, dictionaries = 0, 0, list[Message]()
            start = len(outline.schema) if outline.batches is None else 0
            for message in messages.each():
                if message.header.kind == DICTIONARY:
                    dictionaries.append(message)
                    continue
                number, rows = number + 1, message.header.rows
                stop = self.file.size * number // len(outline.batches) if outline.batches else message.stop
                if rows and not decoder:
                    self.use_schema(outline.read_schema(), has_records=True)
                    decoder = MessageDecoder(messages, outline, self._stored_names())
                if decoder and rows and first + rows > record:
                    decoder.add_dictionaries(dictionaries)
                    batch, dictionaries = decoder.decode(message), []
                    size = self._planned_size(batch)
                    self.check_expansion(expanded_size(batch), size, (stop - start) / self.file.size)
                    batch.validate(full=True)
                    yield StoredBatch(first, batch, size // rows, (start, stop))
                    del batch  # Otherwise two batches would be in memory at once.
                first, start = first + rows, stop
            self.check_place(record, first)

    def measure_parts(self) -> Iterator[tuple[float, int]]:
        with self.file.open() as opened:
            for _, batch in _decode_each(Messages(opened), self._stored_names()):
                if batch is not None:
                    yield expanded_size(batch), self._planned_size(batch)

    def _planned_size(self, batch: pa.RecordBatch) -> int:
        return sum(batch[name].get_total_buffer_size() for name in self._main_names())

    def _stored_names(self) -> list[str]:
        return list({field.names[0] for field in self.stored_fields})

    def _main_names(self) -> set[str]:
        return {self.fields[role].names[0] for role in self.sized_roles}

    def count(self, scanner: Scanner) -> Totals:
        """Neither form stores its row counts in one place, so the whole file is walked."""
        walked = scanner(self._walk)
        schema = (outline := read_outline(self.file)).read_schema()
        self._starts = outline.batches or [at for is_batch, at, _ in walked["messages"] if is_batch]
        self._dictionaries = [at for is_batch, at, _ in walked["messages"][1:] if not is_batch]
        if [len(sizes) for _, sizes in walked["batches"]] != [len(schema)] * len(self._starts):
            raise self.file.unavailable("has other record batches or columns than when it was counted.")
        self.use_schema(schema, any(rows for rows, _ in walked["batches"]))
        fields = [number for number, name in enumerate(schema.names) if name in self._main_names()]
        return self.set_parts([(rows, sum(sizes[field] for field in fields)) for rows, sizes in walked["batches"]])

    @contextmanager
    def _open(self) -> Iterator[Messages]:
        """A local file is mapped, so that only the columns and rows in use are ever loaded."""
        with self.file.open() as opened:
            yield Messages(opened, is_mapped=not self.file.scheme)

    def _walk(self, report: Report) -> dict[str, Any]:
        outline = read_outline(self.file)
        batches, places = [], [[False, 0, len(outline.schema)]]
        report(0)
        with self._open() as messages:
            for message, batch in _decode_each(messages, None, sizes_only=True):
                places.append([batch is not None, message.start, message.stop])
                if batch is not None:
                    batches.append([len(batch), [column.get_total_buffer_size() for column in batch.columns]])
                    report(message.stop)
        return {"batches": batches, "messages": places if outline.batches is None else []}

    def read_part(self, part: int, skip: int, count: int) -> pa.Table:
        outline, start = read_outline(self.file), self._starts[part]
        earlier = [at for at in self._dictionaries if at < start]
        with self._open() as messages:
            decoder = MessageDecoder(messages, outline, self._stored_names())
            decoder.add_dictionaries(messages.expect(at, DICTIONARY) for at in outline.dictionaries or earlier)
            batch = decoder.decode(messages.expect(start, BATCH))
            if len(batch) != self._parts[part, 0]:
                raise self.file.unavailable(f"has other rows in record batch {part} than when it was counted.")
            self.check_part(part, expanded_size(batch))
            (batch := batch.slice(skip, count)).validate(full=True)
            # The rows are copied, because a mapped file that changes later would take the process down.
            return pa.Table.from_batches([pa.concat_batches([batch])])


def _decode_each(
    messages: Messages, names: list[str] | None, sizes_only: bool = False
) -> Iterator[tuple[Message, pa.RecordBatch | None]]:
    decoder = MessageDecoder(messages, read_outline(messages.file), names)
    for message in messages.each():
        if message.header.kind == DICTIONARY:
            decoder.add_dictionaries([message])
        yield message, decoder.decode(message, sizes_only) if message.header.kind == BATCH else None
