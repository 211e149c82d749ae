"""A quick run of the fuzzer, in a process of its own, as a fault may be a crash."""

import re

import pytest

from tests.support import python

pytestmark = pytest.mark.slow

SEEDS = {"thrift_structs": 1000, "parquet": 150, "arrow": 150, "mds": 150, "tokens": 150, "states": 80, "manifests": 80}


def test_a_mutation_gives_a_short_raypipe_error_or_a_right_result():
    printed = python("-m", "tests.fuzz", *(f"{name}=0:{count}" for name, count in SEEDS.items()))
    assert re.findall(r"(?m)^(\w+): [1-9]\d* read, \d+ refused, 0 faults$", printed) == list(SEEDS), printed
