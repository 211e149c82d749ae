"""Arrow IPC, as a file or as the stream that Hugging Face's `save_to_disk` writes. A piece is a record batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from raypipe.read.scans import Scanner
from raypipe.read.shard import ReadSettings
from raypipe.read.storage.files import File
from raypipe.read.tables.columnar import ColumnarShard, ColumnarTable, StoredBatch
from raypipe.util.progress import Report

FILE_MAGIC = b"ARROW1"
_BUFFER_BYTES = 2**20
_NO_END_MARKER = "is truncated or still being written: its stream has no end marker."


class ArrowTable(ColumnarTable):
    def __init__(self, file: File, settings: ReadSettings) -> None:
        super().__init__(file, "arrow", settings)
        self._is_stream = file.head(len(FILE_MAGIC)) != FILE_MAGIC

    def batches(self, record: int) -> Iterator[StoredBatch]:
        """From the first, as only reading a record batch tells its rows. The first that has any decides the columns."""
        with self.file.open() as opened:
            reader, is_stream = self._reader(handle := opened.buffered(_BUFFER_BYTES)), self._is_stream
            first, start = 0, handle.tell() if is_stream else 0
            for number, batch in enumerate(_each_batch(reader), 1):
                stop = handle.tell() if is_stream else self.file.size * number // reader.num_record_batches
                if len(batch) and not first:
                    self.use_schema(batch.schema, has_records=True)
                if len(batch):
                    batch = batch.select(self._stored_names())
                    batch.validate(full=first + len(batch) > record)
                    size = sum(batch[name].get_total_buffer_size() for name in self._main_names())
                    yield StoredBatch(first, batch, size // len(batch), (start, stop))
                first, start = first + len(batch), stop
            if is_stream and handle.tell() == start:
                raise self.file.fault(_NO_END_MARKER)

    def _reader(self, source: Any) -> Any:
        return pa.ipc.open_stream(source) if self._is_stream else pa.ipc.open_file(source)

    def _stored_names(self) -> list[str]:
        return list({field.names[0] for field in self.stored_fields})

    def _main_names(self) -> set[str]:
        return {self.fields[role].names[0] for role in self.sized_roles}


class ArrowShard(ArrowTable, ColumnarShard):
    def __init__(self, file: File, settings: ReadSettings, scanner: Scanner) -> None:
        super().__init__(file, settings)
        # Neither form stores its row counts in one place, so the whole file is walked.
        self._index = scanner(self._walk)
        self.num_samples = sum(rows for rows, _ in self._index["batches"])
        with self._open() as handle:
            schema = self._reader(handle).schema
        self.use_schema(schema, bool(self.num_samples))
        fields = [number for number, name in enumerate(schema.names) if name in self._main_names()]
        self.set_parts([(rows, sum(sizes[field] for field in fields)) for rows, sizes in self._index["batches"]])

    @contextmanager
    def _open(self) -> Iterator[pa.NativeFile]:
        """A local file is mapped, so that only the columns and rows in use are ever loaded."""
        with self.file.open() as opened:
            yield opened.handle if self.file.scheme else pa.memory_map(self.file.path)

    def _walk(self, report: Report) -> dict[str, Any]:
        index: dict[str, Any] = {"batches": [], "messages": []}
        report(0)
        with self._open() as handle:
            reader = self._reader(handle)
            for number, batch in enumerate(_each_batch(reader), 1):
                index["batches"].append(_measure(batch))
                # A stream is walked twice.
                report(handle.tell() // 2 if self._is_stream else self.file.size * number // reader.num_record_batches)
            if self._is_stream:
                handle.seek(0)
                start = 0
                for message in pa.ipc.MessageReader.open_stream(handle):
                    index["messages"].append([message.type == "record batch", start, start := handle.tell()])
                    report((self.file.size + start) // 2)
                if handle.tell() == start:
                    raise self.file.fault(_NO_END_MARKER)
            return index

    def _load(self, part: int, skip: int, count: int) -> pa.Table:
        with self._open() as handle:
            batch = self._batch_of_stream(handle, part) if self._is_stream else self._reader(handle).get_batch(part)
            batch = batch.select(self._stored_names()).slice(skip, count)
            batch.validate(full=True)
            # Copied, because a mapped file that changes later would take the process down.
            return pa.Table.from_batches([pa.concat_batches([batch])])

    def _batch_of_stream(self, handle: pa.NativeFile, number: int) -> pa.RecordBatch:
        def read(start: int, stop: int) -> pa.Buffer:
            handle.seek(start)
            return handle.read_buffer(stop - start)

        messages = self._index["messages"]
        _, start, stop = [message for message in messages if message[0]][number]
        schema, *dictionaries = [read(at, end) for is_batch, at, end in messages if not is_batch and at < start]
        if not dictionaries:
            return pa.ipc.read_record_batch(read(start, stop), pa.ipc.read_schema(schema))
        return pa.ipc.open_stream(b"".join([schema, *dictionaries, read(start, stop)])).read_next_batch()


def _each_batch(reader: Any) -> Iterator[pa.RecordBatch]:
    is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
    return map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader


def _measure(batch: pa.RecordBatch) -> list[Any]:
    batch.validate()
    return [len(batch), [column.get_total_buffer_size() for column in batch.columns]]
