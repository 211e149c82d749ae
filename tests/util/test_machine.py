"""A rank's share of its machine, and the threads that the local engine starts for it."""

import math
import os

import pytest

from raypipe.engine.local import LocalEngine
from raypipe.util.machine import read_limits, sharing_cores, spare_cores

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, (math.inf, math.inf)),
        ("0::/\n", {"cpu.max": "250000 100000\n", "memory.max": "4096\n"}, (2.5, 4096)),
        ("0::/job/step\n", {"job/cpu.max": "2 1", "job/step/cpu.max": "8 1", "job/step/memory.max": "7"}, (2, 7)),
        (  # A container sees its own group at the root.
            "4:cpu,cpuacct:/docker/a\n3:memory:/docker/a\n",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300",
                "cpu,cpuacct/cpu.cfs_period_us": "100",
                "memory/memory.limit_in_bytes": "9",
            },
            (3, 9),
        ),
        ("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, (math.inf, math.inf)),
    ],
)
def test_the_limits_of_control_groups_are_read(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_limits(tmp_path / "membership", tmp_path) == expected


def test_a_system_without_control_groups_has_no_limits(tmp_path):
    assert read_limits(tmp_path / "absent", tmp_path) == (math.inf, math.inf)


@pytest.fixture
def machine(monkeypatch):
    def pretend(cores, bound, memory, ranks=""):
        monkeypatch.setattr("raypipe.util.machine.own_limits", lambda: (math.inf, math.inf))
        monkeypatch.setattr(os, "cpu_count", lambda: cores)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(bound), raising=False)
        monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": memory * GIB // 4096, "SC_PAGE_SIZE": 4096}.get)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))

    return pretend


@pytest.mark.parametrize(
    ("cores", "bound", "memory", "ranks", "world_size", "threads"),
    [
        (12, 12, 512, "", 1, 12),
        (96, 96, 512, "", 1, 16),
        (96, 96, 512, 8, 2, 12),  # Tensor-parallel peers count as one rank in the world size.
        (96, 96, 512, "", 64, 12),
        (96, 6, 512, 8, 8, 6),
        (96, 96, 80, 8, 8, 5),
        (1, 1, 1, "", 1, 2),
    ],
)
def test_the_default_parallelism_is_a_ranks_share(machine, cores, bound, memory, ranks, world_size, threads):
    machine(cores, bound, memory, ranks)
    assert LocalEngine(None, None, world_size).parallelism == threads


def test_work_that_runs_side_by_side_divides_the_cores(machine):
    machine(16, 16, 64, ranks=2)
    with sharing_cores():
        assert spare_cores() == 8
        with sharing_cores():
            assert spare_cores() == 4
        assert spare_cores() == 8
