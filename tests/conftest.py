import gc
import os
import re

# Before anything imports Ray or an S3 client: no test may reach outside this machine for either.
os.environ.pop("RAY_ADDRESS", None)
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "AWS_EC2_METADATA_DISABLED": "true"}
# Nor may any process of a test ask the real hub for a data set, as a mistyped path would. `tests/hub.py` lifts this
# only while its own server is the endpoint. `datasets` would also report each load to a counter of downloads.
os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that is made.
if "PYTEST_XDIST_WORKER" in os.environ:  # Idle threads of torch and NumPy would spin on the other process's core.
    os.environ |= {"MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

import pytest
from hypothesis import HealthCheck, settings

import raypipe

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=5)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["RAYPIPE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def stopped_requests():
    """Stops requests for data sets that would leave this machine. `huggingface_hub` ignores HF_DATASETS_OFFLINE."""
    from httpx2 import HTTPTransport

    from tests.hub import keeping_data_sets_on_loopback

    HTTPTransport.handle_request = keeping_data_sets_on_loopback(HTTPTransport.handle_request, stopped := [])
    yield
    assert not stopped


@pytest.fixture(autouse=True, scope="session")
def ask_the_hub_once():
    """Remembers what the real hub says of each file. Each load of a tokenizer by name would wait for seven answers."""
    from huggingface_hub import constants, errors, file_download

    ask, real_hub, answers = file_download.get_hf_file_metadata, f"{constants.ENDPOINT}/", {}

    def ask_once(url, **options):
        if not url.startswith(real_hub):  # The tests' own servers change their answers.
            return ask(url, **options)
        if url not in answers:
            try:
                answers[url] = ask(url, **options)
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise
                answers[url] = error
        if isinstance(answers[url], Exception):
            raise answers[url].with_traceback(None)
        return answers[url]

    file_download.get_hf_file_metadata = ask_once


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Makes a new empty folder at each call, as property tests need."""
    return lambda: tmp_path_factory.mktemp("data")


@pytest.fixture
def s3(monkeypatch):
    from tests.s3 import serve

    with serve(monkeypatch) as server:
        yield server


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    from tests.hub import Hub, lead_to

    with Hub().running() as server:
        lead_to(server.url, tmp_path_factory.mktemp("hub"), monkeypatch)
        yield server


@pytest.fixture(scope="session")
def gpt2():
    return raypipe.load_tokenizer("openai-community/gpt2")


def pytest_ignore_collect(collection_path, config):
    """`make quick` does not even import the files that it would leave out, as some take seconds to."""
    if "not slow" in config.option.markexpr and collection_path.name.startswith("test_") and collection_path.is_file():
        return bool(re.search(rb"(?m)^pytestmark = pytest.mark.(model|slow)$", collection_path.read_bytes())) or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector away from imported modules, which it would spend seconds looking through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Tests that use Ray go last, so that the others run without it."""
    items.sort(key=lambda item: {"cluster": 1, "drills": 2}.get(item.path.parent.name, 0))
