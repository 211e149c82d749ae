"""A real S3 server on loopback, which counts what it sends and fails on request."""

import logging
import threading
from collections import Counter
from contextlib import contextmanager

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_DEFAULT_REGION": "us-east-1"}


class S3:
    def __init__(self):
        self.app = DomainDispatcherApplication(create_backend_app)
        self.sent, self.requests = Counter(), Counter()
        self.failure = lambda environ: None
        self.on_get = lambda: None
        self.listed_milliseconds = 0

    def __call__(self, environ, start_response):
        self.requests[environ["REQUEST_METHOD"]] += 1
        if status := self.failure(environ):
            code = {"503 Slow Down": "SlowDown", "500 Oops": "InternalError", "403 Forbidden": "AccessDenied"}[status]
            start_response(status, [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        if "HTTP_RANGE" in environ:
            self.on_get()
        body = b"".join(self.app(environ, start_response))
        body = body.replace(b".000Z</LastModified>", b".%03dZ</LastModified>" % self.listed_milliseconds)
        self.sent[environ["PATH_INFO"]] += len(body)
        return [body]

    def upload(self, folder, bucket):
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
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    try:
        yield s3
    finally:
        server.shutdown()
        thread.join()
