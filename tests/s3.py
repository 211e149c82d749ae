"""A real S3 server on loopback, behind a proxy that counts what it sends and fails on request."""

import itertools
import logging
import socket
import struct
import uuid
from collections import Counter
from contextlib import contextmanager

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from tests.serving import in_background

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_DEFAULT_REGION": "us-east-1"}

REPLIES = {
    "503 Slow Down": "SlowDown",
    "500 Oops": "InternalError",
    "502 Bad Gateway": None,
    "429 Too Many Requests": None,
    "400 Expired": "ExpiredToken",
    "400 Bad Name": "InvalidBucketName",
    "403 Forbidden": "AccessDenied",
}
"""With S3's code, or None for a gateway's page."""
PASSING = [*list(REPLIES)[:5], "reset", "silence", "stalled body", "cut body", "short body"]


class S3:
    def __init__(self):
        self.app = DomainDispatcherApplication(create_backend_app)
        self.sent, self.requests = Counter(), Counter()
        self.failure = lambda environ: None
        self.on_get = lambda: None
        self.listed_milliseconds = 0

    def __call__(self, environ, start_response):
        self.requests[environ["REQUEST_METHOD"]] += 1
        if (fault := self.failure(environ)) in REPLIES:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(fault, [("Content-Type", "application/xml")])
            code = REPLIES[fault]
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>" if code else "<html>Sorry</html>"
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [error.encode()]
        if fault:
            return self._break_off(fault, environ, start_response)
        if "HTTP_RANGE" in environ:
            self.on_get()
        body = b"".join(self.app(environ, start_response))
        body = body.replace(b".000Z</LastModified>", b".%03dZ</LastModified>" % self.listed_milliseconds)
        self.sent[environ["PATH_INFO"]] += len(body)
        return [body]

    def _break_off(self, fault, environ, start_response):
        """The store does its work, and the reply is lost or spoilt."""
        heads, connection = [], environ["werkzeug.socket"]
        body = b"".join(self.app(environ, lambda *head: heads.append(head)))
        (status, headers), half = heads[0], body[: len(body) // 2]
        if fault == "short body" and "HTTP_RANGE" in environ:
            start_response(status, [(name, value) for name, value in headers if name != "Content-Length"])
            return [half]
        if fault.endswith("body") and half:
            connection.sendall(f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + half)
        if fault in ("silence", "stalled body"):
            connection.recv(1)  # Until the client gives up.
        if fault == "reset":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError

    def fail_each_kind(self, faults, times=4):
        """The first request of each kind that follows fails so many times, which is more than Arrow's own tries."""
        chosen, faults, self.faults = {}, itertools.cycle(faults), Counter()

        def failure(environ):
            method, query = environ["REQUEST_METHOD"], environ["QUERY_STRING"]
            kind = method, "list-type" in query, "HTTP_X_AMZ_COPY_SOURCE" in environ
            request = environ["PATH_INFO"], query, environ.get("HTTP_RANGE")
            first, fault = chosen.get(kind) or chosen.setdefault(kind, (request, next(faults)))
            if first != request or self.faults[kind] >= times:
                return None
            self.faults[kind] += 1
            return fault

        self.failure = failure

    def with_options(self, url):
        """For processes that have not got this one's environment."""
        return f"{url.replace('://', '://key:secret@')}?region=us-east-1&scheme=http&endpoint_override={self.endpoint}"

    def upload(self, folder, bucket=None):
        bucket = bucket or uuid.uuid4().hex
        self.client.create_bucket(Bucket=bucket)
        for path in folder.rglob("*"):
            if path.is_file():
                self.client.put_object(Bucket=bucket, Key=f"data/{path.relative_to(folder)}", Body=path.read_bytes())
        return f"s3://{bucket}/data"


@contextmanager
def serve(monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3()
    server = make_server("127.0.0.1", 0, s3, threaded=True)
    s3.endpoint = f"127.0.0.1:{server.port}"
    for name, value in (CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://{s3.endpoint}"}).items():
        monkeypatch.setenv(name, value)
    s3.client = boto3.client("s3", endpoint_url=f"http://{s3.endpoint}")
    with in_background(server):
        yield s3
