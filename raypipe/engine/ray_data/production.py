"""How the hub has a request's new windows made. It plans and waits, while readers decode and tasks do the rest."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray

from raypipe.engine.ray_data.execution import JobQueue, TaskJob
from raypipe.engine.ray_data.protocol import Parcel
from raypipe.engine.ray_data.readers import RayReaders, ReaderPool
from raypipe.engine.ray_data.slabs import cut_for
from raypipe.engine.ray_data.task_result import portable
from raypipe.plan.handover import Handover
from raypipe.plan.lanes import Readers
from raypipe.plan.tasks import Cursor, Window
from raypipe.util.threads import cancellable, check_unset


class Production:
    """The making of one window."""

    def __init__(self, place: int, before: "Production | None") -> None:
        self.place, self.closed = place, threading.Event()
        self.handover: Handover = Handover(before.handover if before else None)
        self.queue: JobQueue = before.queue if before else JobQueue()
        self.started = Future[tuple[Window | None, list[Future[Any]]] | Exception]()
        """What reading told of the window and a future for each task's result, or else an error."""

    def close(self) -> None:
        self.closed.set()


def produce(productions: list[Production], parcel: Any, pool: ReaderPool, hub: Any) -> None:
    """Read the windows that need it, and then queue all of their tasks together. This runs on a thread of its own."""
    try:
        fetched: Parcel = ray.get(parcel)
    except Exception as error:  # The rank that asked may have died since.
        for production in productions:
            production.handover.abandon()
            production.started.set_result(portable(error))
        return
    jobs = [job for production in productions for job in _plan_jobs(production, fetched, pool)]
    productions[0].queue.add(jobs, fetched.parallelism, hub)


def _plan_jobs(production: Production, parcel: Parcel, pool: ReaderPool) -> list[TaskJob]:
    def read(cursor: Cursor, readers: Readers) -> Iterator[Window]:
        return ray.get(parcel.plan).read(cursor, readers)

    planned, cut = parcel.windows[production.place], parcel.cut
    readers = RayReaders(pool, parcel.metadata, parcel.parallelism)
    try:
        window = cancellable(production.handover.run, partial(check_unset, production.closed))(planned, read, readers)
        tasks = window.tasks if window else []
    except Exception as error:
        production.started.set_result(portable(error))
        return []
    jobs = [TaskJob(parcel.metadata, task, cut and cut_for(cut, task, tasks), production.closed) for task in tasks]
    told = window.without_tasks() if window and not isinstance(planned, Window) else None
    production.started.set_result((told, [job.result for job in jobs]))
    return jobs
