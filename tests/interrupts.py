"""Interrupts a loader again and again, and checks that it still delivers its stream. It prints how often it did."""

import itertools
import random
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from tests import writers
from tests.support import numbered, pipeline, plain, random_lengths, run


class PreemptedError(Exception):
    """What a job's handler of SIGTERM may raise. Unlike `KeyboardInterrupt`, `except Exception` would catch it."""


def sources(folder, count):
    ids = numbered(random_lengths(count, 8))
    table = writers.parquet(folder / "a.parquet", 5, input_ids=ids)
    lines = {"path": writers.jsonl(folder / "b.jsonl", [{"input_ids": each} for each in ids]), "stream": True}
    yield pipeline(table, window_bytes=400, micro_size=2)
    yield pipeline([{"path": table, "weight": 1}, lines | {"weight": 1}], window_bytes=400, epoch_steps=count // 8)


def in_loader(frame):
    while frame and not frame.f_globals.get("__name__", "").startswith("raypipe"):
        frame = frame.f_back
    return bool(frame)


def everywhere(folder):
    """Raises once at each place where Python could run a handler: as a function starts, and after a call into C."""
    seen = set()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and frame.f_globals is not globals() and in_loader(frame):
            place = event, frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti
            if place not in seen:
                seen.add(place)
                raise PreemptedError

    sys.unraisablehook = lambda ignored: sys.setprofile(interrupt)  # Python unsets a profiler that has raised.
    for source in sources(folder, 60):
        expected, found = list(map(plain, run(source))), []
        with source.loader(engine="local") as loader:
            while not loader.epoch:
                try:
                    sys.setprofile(interrupt)
                    for batch in loader:
                        found.append(batch)
                        loader.has_next(3)
                except PreemptedError:
                    pass
                finally:
                    sys.setprofile(None)
        assert list(map(plain, found)) == expected
    return len(seen)


def signals(folder, engine="local", least=100, longest=0.002):
    """A timer sends a real signal so many times for each source, each at most `longest` seconds after a batch."""
    raised, caught, steps, found, generator = [], [], [], [], random.Random(0)
    errors = itertools.cycle([KeyboardInterrupt, PreemptedError, SystemExit])

    def interrupt(number, frame):
        if in_loader(frame) and len(raised) < goal:
            steps.append((loader.state_dict()["position"]["step"], sum(batch.ends_step for batch in found)))
            raised.append(next(errors)())
            raise raised[-1]

    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
        stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = lambda ignored: caught.append(ignored.exc_value)  # Python drops what a finalizer raises.
        for source in sources(folder, 1000):
            run(source, engine=engine)  # An interrupt in an import or a compilation is not the loader's to mend.
            found.clear()
            with source.loader(engine=engine) as loader:
                goal = len(raised) + least
                while len(raised) < goal or not loader.epoch:
                    try:
                        for batch in loader:
                            found.append(batch)
                            if len(raised) < goal and not signal.getitimer(signal.ITIMER_REAL)[0]:
                                signal.setitimer(signal.ITIMER_REAL, generator.uniform(longest / 100, longest))
                    except (KeyboardInterrupt, PreemptedError, SystemExit) as error:
                        caught.append(error)
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert list(map(plain, found)) == list(map(plain, run(source, found[-1].epoch + 1)))[: len(found)]
    assert caught == raised
    assert all(saved == delivered for saved, delivered in steps)
    return len(raised)


if __name__ == "__main__":
    print({"everywhere": everywhere, "signals": signals}[sys.argv[1]](Path(sys.argv[2])))
