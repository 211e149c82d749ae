"""The guide to a run that goes wrong. Its blocks run in order, and each output that it shows is the real one."""

import pytest

from tests import guide

pytestmark = pytest.mark.model


def test_the_guide_runs_and_shows_what_it_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide.follow(guide.read("incidents"))
