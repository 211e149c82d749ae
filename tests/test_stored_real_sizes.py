"""A release's states go on exactly at real sizes. If one of these fails, mend the code and never the record."""

import json

import pytest

from tests.stored.real_sizes import WRITERS, corpora_in, digest_following, make_pipeline
from tests.support import ROOT

pytestmark = pytest.mark.slow

RECORDS = [
    json.loads(line)
    for path in sorted(ROOT.glob("tests/stored/real-sizes-*.jsonl"))
    for line in path.read_text().splitlines()
]


@pytest.fixture(scope="module")
def corpus(folder):
    return corpora_in(folder())


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: f"{record['state']['version']}-{record['case']}")
def test_a_state_is_followed_by_the_batches_that_its_release_gave(record, corpus):
    state = record["state"]
    with make_pipeline(record["case"], corpus).loader(engine="local") as loader:
        if record["writers"] != WRITERS:  # The first two words stand for the files' sizes and bytes.
            for saved, now in zip(state["sources"], loader.state_dict()["sources"]):
                saved["data"] = " ".join(now["data"].split()[:2] + saved["data"].split()[2:])
        loader.load_state_dict(state)
        assert digest_following(loader) == record["following"]
