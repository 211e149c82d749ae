"""How other processes read a source's object: from an actor on the node of a process that has it.

So the files of a `Dataset` need only be on that node, and a table is copied once, into that node's object store.
The actor is named by the object's content. If it is lost with its owner, any rank that has the object starts another.
"""

import copy
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pyarrow as pa
import ray
from ray import cloudpickle
from ray.exceptions import ActorAlreadyExistsError, ActorDiedError, RayActorError, RayTaskError

from raypipe.config import Config
from raypipe.engine.ray_data.attempts import on_this_node
from raypipe.engine.ray_data.start import job_name
from raypipe.errors import UnavailableError, printable
from raypipe.formats.tables.seekable import copy_rows
from raypipe.objects.rows import Description, Rows

_NAMESPACE = "raypipe"
_THREADS, _RETRIES = 4, 3
_OUT_OF_REACH = (
    "A source's object is held by the process that made the pipeline, which has ended or is not on this Ray cluster. "
    "Keep that process running, or make the pipeline where it is used."
)

_by_name: "weakref.WeakValueDictionary[str, SharedRows]" = weakref.WeakValueDictionary()
_sent: set[Rows] = set()
"""The rows of pipelines that were pickled. Nothing tells when their copies are done with them."""
_started: dict[str, str] = {}
"""For each name, the `repr` of the last holder that this process started. A handle would keep that holder alive."""


class Holder:
    def __init__(self, parcel: list[Any] | bytes) -> None:
        """The parcel is a list of one reference to the rows, and may be pickled.

        The holder lets go of the reference at once, because Ray can deadlock while it ends an actor that still borrows
        one. If the rows cannot be unpickled on this node, the future keeps the error for `take` to raise.
        """
        (reference,) = cloudpickle.loads(parcel) if isinstance(parcel, bytes) else parcel
        with ThreadPoolExecutor(1) as pool:
            self._rows: Future[Rows] = pool.submit(ray.get, reference)

    def take(self, runs: Sequence[range], names: Sequence[str]) -> pa.Table:
        return copy_rows(self._rows.result().take(runs, names))


class SharedRows(Rows):
    """Rows that are pickled as their holder's name."""

    own: Rows | None = None
    """The object's rows, if this process has them."""
    _holder: Any = None
    _owned: Any = None

    def __init__(self, name: str, description: Description) -> None:
        self._name, self._description = name, description

    def __reduce__(self) -> tuple[Any, ...]:
        if self.own and not ray.is_initialized():
            return copy.copy, (self.own,)
        return _find, (self._name, self._description)

    def describe(self) -> Description:
        return self._description

    def take(self, runs: Sequence[range], names: Sequence[str]) -> pa.Table:
        if self.own:
            return self.own.take(runs, names)
        if not ray.is_initialized():
            raise UnavailableError(_OUT_OF_REACH)
        if not (holder := (known := self._holder) or self._look_up()):
            raise ActorDiedError  # The loader treats it as any loss, and asks again.
        try:
            return ray.get(holder.take.remote(runs, names))
        except RayTaskError as error:
            cause = printable(str(error.cause).strip().splitlines()[-1])
            raise UnavailableError(f"A source's object cannot be read on the node that holds it: {cause}") from None
        except RayActorError:
            self._holder = None
            if not known:
                raise
        return self.take(runs, names)  # A worker may remember the holder of an earlier pipeline with the same rows.

    def ensure_holder(self, for_good: bool) -> None:
        # The holder of a pipeline that was just dropped can still be found, although Ray is about to end it.
        while self._look_up() and not self._owned and repr(self._holder) == _started.get(self._name):
            ray.kill(self._holder)
        if self._holder:
            return
        if not self.own:
            raise UnavailableError(_OUT_OF_REACH)
        options = on_this_node() | {"name": self._name, "namespace": _NAMESPACE, "max_concurrency": _THREADS}
        parcel: list[Any] | bytes = [ray.put(self.own)]
        if for_good:  # No rank could start another, so Ray does. Pickling a reference pins its object for that.
            parcel = cloudpickle.dumps(parcel)
            options |= {"max_restarts": -1, "max_task_retries": _RETRIES}
        with suppress(ActorAlreadyExistsError):  # Another rank was quicker.
            self._owned = ray.remote(Holder).options(**options, enable_task_events=False).remote(parcel)
            _started[self._name] = repr(self._owned)

    def _look_up(self) -> Any:
        try:
            self._holder = ray.get_actor(self._name, _NAMESPACE)
        except ValueError:
            self._holder = None
        return self._holder


def share_objects(config: Config, for_good: bool = False) -> None:
    """Makes sure that each of the sources' objects has a holder, and is pickled as its name from now on."""
    for splits in (source.data.splits for source in config.sources if source.data):
        for split, rows in splits.items():
            if own := (rows.own if isinstance(rows, SharedRows) else rows):
                rows = splits[split] = _find(f"holder-{job_name()}-{own.description.digest}", own.description)
                rows.own = rows.own or own
            assert isinstance(rows, SharedRows)
            rows.ensure_holder(for_good)
            if for_good:
                _sent.add(rows)


def share_objects_for_good(config: Config) -> None:
    """Ray may be pickling the pipeline on this thread, and its serialiser must not be entered twice."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(share_objects, config, for_good=True).result()


def _find(name: str, description: Description) -> SharedRows:
    return _by_name.setdefault(name, SharedRows(name, description))
