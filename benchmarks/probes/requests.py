"""The requests that a window costs on S3, counted by a server on loopback that shows a local folder."""

import os
import threading
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from benchmarks.loaders import ours
from benchmarks.shape import GPT2, Figures
from raypipe import Pipeline

_WINDOWS = 3


def count(folder: Path) -> Figures:
    """Means over the first windows. The requests of the start are counted apart."""
    counts = Counter[str]()
    with ThreadingHTTPServer(("127.0.0.1", 0), _handler(folder, counts), bind_and_activate=False) as server:
        server.request_queue_size = 128
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ.update(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret", AWS_DEFAULT_REGION="us-east-1")
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
        config = ours.pipeline(folder, GPT2).config
        source = config.sources[0].model_copy(update={"path": "s3://bucket"})
        with Pipeline(source, GPT2, packing=config.packing, batch=config.batch).loader(read_ahead=0) as loader:
            at_start = counts["requests"]
            counts.clear()
            readings = set[float]()  # The time spent on reading rises whenever the loader receives a window.
            for _ in loader:
                readings.add(loader.metrics()["stage_seconds/read"])
                if len(readings) == _WINDOWS:
                    break
        server.shutdown()
    figures = {"requests": counts["requests"], "looks": counts["looks"], "read_mb": counts["bytes"] / 1e6}
    return {name: value / len(readings) for name, value in figures.items()} | {"start_requests": at_start}


def _handler(folder: Path, counts: Counter[str]) -> type[BaseHTTPRequestHandler]:
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_HEAD(self) -> None:
            path = self._locate()
            self._reply(200 if path.exists() else 404, path.stat().st_size if path.is_file() else 0, b"")

        def do_GET(self) -> None:
            if "list-type" in self.path:
                body = _listing([] if "prefix=" in self.path.replace("prefix=&", "") else sorted(folder.iterdir()))
                return self._reply(200, len(body), body)
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            with self._locate().open("rb") as file:
                body = os.pread(file.fileno(), last + 1 - first, first)
            return self._reply(206, len(body), body)

        def log_message(self, format: str, *arguments: object) -> None:
            pass

        def _locate(self) -> Path:
            return folder / unquote(self.path.removeprefix("/bucket")).lstrip("/")

        def _reply(self, status: int, size: int, body: bytes) -> None:
            with lock:
                counts.update(requests=1, looks=self.command == "HEAD", bytes=len(body))
            self.send_response(status)
            self.send_header("Content-Length", str(size))
            self.send_header("Last-Modified", formatdate(1, usegmt=True))
            self.end_headers()
            with suppress(ConnectionError):  # A loader that is closed gives up its requests.
                self.wfile.write(body)

    return Handler


def _listing(files: list[Path]) -> bytes:
    time = f"<LastModified>{datetime.fromtimestamp(1, UTC):%Y-%m-%dT%H:%M:%S}.000Z</LastModified>"
    entries = (f"<Contents><Key>{file.name}</Key><Size>{file.stat().st_size}</Size>{time}</Contents>" for file in files)
    return f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(entries)}</ListBucketResult>".encode()
