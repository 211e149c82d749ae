import os
import shutil

import pytest

from tests import writers
from tests.support import ROOT, python

pytestmark = pytest.mark.slow

LOOPS = """
import resource, sys
import numpy as np
from raypipe.util.compiled import compiled

@compiled
def first(values):
    return values[0]

if "full" in sys.argv:
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(first(np.array([-1], np.int16)), first(np.array([65535], np.uint16)), len(first.stats.cache_hits))
"""


def test_the_cache_of_compiled_loops_only_ever_costs_time(tmp_path):
    script = writers.write(tmp_path / "loops.py", LOOPS)

    def count_hits(*arguments):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
        *values, hits = map(int, python(script, *arguments, env=environment).split())
        assert values == [-1, 65535]
        return hits

    assert count_hits("full") == count_hits() == 0
    one, other = tmp_path.glob("cache/*/*")
    one.write_bytes(one.read_bytes()[:-9])
    assert count_hits() == 1
    shutil.copy(one, other)
    assert count_hits() == 1
    assert count_hits("full") == 2
    script.write_text(LOOPS + "# Another version of the source.\n")
    assert count_hits() == 0
