import copyreg

import pytest
from pyarrow import fs

from raypipe.storage import retrying


def s3_without_retries(options):
    return fs.S3FileSystem(**options | {"retry_strategy": fs.AwsStandardS3RetryStrategy(max_attempts=1)})


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    """Neither raypipe nor Arrow waits before another try. raypipe reads S3 through copies of Arrow's file system."""
    monkeypatch.setattr(retrying, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setitem(copyreg.dispatch_table, fs.S3FileSystem, lambda own: (s3_without_retries, own.__reduce__()[1]))
