import itertools
import pickle
import threading
from wsgiref.simple_server import make_server

import pytest
from pyarrow import fs

from raypipe import StorageConfig
from raypipe.errors import refuse
from raypipe.storage.clients import latest_client
from raypipe.storage.listing import list_path, open_filesystem
from tests import writers
from tests.support import numbered, pipeline, plain, run


@pytest.mark.parametrize("kind", ["anonymous", "cli", "environment"])
def test_an_azure_file_system_keeps_its_kind_of_credential_on_the_way_to_a_task(kind):
    """It makes no request."""
    url = f"abfs://account@127.0.0.1:9/container/data?credential_kind={kind}&enable_tls=false"
    filesystem, _, path = open_filesystem(url)
    arrived = pickle.loads(pickle.dumps(filesystem))
    assert arrived.base_fs.equals(fs.FileSystem.from_uri(url)[0])
    assert (arrived.base_path, path) == ("", "container/data")


def test_an_anonymous_azure_file_system_asks_for_its_path_without_credentials():
    asked = []

    def reply(environ, start_response):
        asked.append((environ["PATH_INFO"], environ.get("HTTP_AUTHORIZATION")))
        start_response("404 Not Found", [("Content-Type", "text/plain")])
        return []

    with make_server("127.0.0.1", 0, reply) as server:
        url = f"abfs://account@127.0.0.1:{server.server_port}/container/data?credential_kind=anonymous&enable_tls=false"
        filesystem, _, path = open_filesystem(url)
        assert filesystem.base_fs.equals(fs.FileSystem.from_uri(url)[0])  # Any other kind would look for credentials.
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(FileNotFoundError):
            filesystem.open_input_file(path)
    assert asked == [("/account/container/data", None)]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_listed_file_that_is_denied_for_a_moment_is_read_with_a_new_client(s3, tmp_path, method):
    writers.parquet(tmp_path / "a.parquet", input_ids=numbered([5] * 20))
    source, tries = pipeline(s3.upload(tmp_path)), itertools.count()
    expected = list(map(plain, run(source)))
    s3.failure = lambda environ: environ["REQUEST_METHOD"] == method and next(tries) < 4 and "403 Forbidden"
    assert list(map(plain, run(source))) == expected
    assert next(tries) > 4


def test_a_denial_replaces_the_client_for_later_requests(s3, tmp_path):
    (file,) = list_path(s3.upload(writers.write(tmp_path / "a.txt", "a").parent), StorageConfig(), refuse).files
    tries = itertools.count()
    s3.failure = lambda environ: not next(tries) and "403 Forbidden"
    assert latest_client(file.filesystem) is file.filesystem
    assert file.head(1) == b"a"
    assert latest_client(file.filesystem) is not file.filesystem
