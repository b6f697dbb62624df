"""The Ray actors of a stage, and whose turn it is on each."""

import atexit
import contextlib
import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import ray

from streamflow.engine.workers.ray.inheritance import ray_connection
from streamflow.engine.workers.ray.worker import Parcel, StreamflowWorker
from streamflow.errors import WorkerError

CAPACITY_TIMEOUT_S = 120.0
_MOST_FAILED_STARTS = 3
_POLL_S = 0.05  # a wait in Ray can't be interrupted, only timed out

_lock = threading.RLock()  # the garbage collector may close a stage's actors in a thread that holds it
_actors: list["Actor"] = []  # of all stages
_callers: set[int] = set()
_exiting = threading.Event()


class ActorLost(WorkerError):
    """An actor, or its node, has gone."""


def session() -> tuple[str, str] | None:
    """Return what tells this connection to Ray from an earlier one. Any other call would start a cluster if need be."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


@functools.cache
def _actor_class() -> Any:
    return ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(StreamflowWorker)


class Actor:
    def __init__(self) -> None:
        self.session = session()
        self.turn = threading.Lock()  # one call at a time, so that a crash has one suspect
        self.node: str | None = None
        self.retired = False
        self.failure = ""
        self._runs: set[str] = set()
        self._handle = _actor_class().remote()
        self._greeting = self._handle.node.remote()
        _actors.append(self)

    def is_ready(self) -> bool:
        if self._greeting is not None and not self.retired and ray.wait([self._greeting], timeout=0)[0]:
            try:
                self.node, self._greeting = ray.get(self._greeting), None
            except ray.exceptions.RayError as error:
                self.failure = str(error)
                self.retire()
        return self._greeting is None and not self.retired

    def run(self, run_id: str, setup: Parcel, tasks: Parcel, check: Callable[[], None]) -> Parcel:
        """Call it, while holding its turn. `check` raises once the result is no longer wanted."""
        try:
            reply = self._handle.run.remote(run_id, None if run_id in self._runs else setup, tasks)
            self._runs.add(run_id)
            # Not `get` with a time-out: that drops the transfer, so a large reply would never arrive.
            while not ray.wait([reply], timeout=_POLL_S)[0]:
                check()
            return ray.get(reply)  # type: ignore[no-any-return]
        except ray.exceptions.RayError as error:
            self.retire()
            self._doubt_neighbours()
            raise ActorLost(f"{type(error).__name__}: {' '.join(str(error).split())}") from None
        except BaseException:
            self.retire()
            raise

    def finish(self, run_id: str) -> None:
        if run_id in self._runs and not self.retired and self.session == session():
            self._runs.remove(run_id)
            self._handle.finish.remote(run_id)

    def retire(self) -> None:
        """Give it no more calls, and end it now, or after the call that it is in."""
        with _lock:
            self.retired = True
            if self in _actors and not self.turn.locked():
                _actors.remove(self)
                if self.session == session():
                    ray.kill(self._handle)
                self._handle = self._greeting = None

    def _doubt_neighbours(self) -> None:
        """If its whole node has gone, a task must not use up its tries on the other actors there."""
        with _lock:
            for other in list(_actors):
                if other.node == self.node and other.session == self.session and other.is_ready():
                    other._greeting = other._handle.node.remote()


class StageActors:
    """One actor, and one CPU of the cluster, for each worker of a stage. They outlive an epoch that ran to its end.

    A worker whose actor has no CPU yet takes turns on another, of any stage. So a cluster that has shrunk, or that
    an idle training loader has filled, still serves.
    """

    def __init__(self) -> None:
        self._members: dict[int, Actor] = {}
        self._failed_starts: Counter[int] = Counter()
        self._closed = False

    @contextlib.contextmanager
    def turn(self, worker: int, check: Callable[[], None]) -> Iterator[Actor]:
        actor = self._wait_for_turn(worker, check)
        try:
            yield actor
        finally:
            _end_turn(actor)

    def finish(self, run_id: str) -> None:
        with _lock:
            self._failed_starts.clear()
            for actor in list(_actors):
                actor.finish(run_id)

    def close(self) -> None:
        with _lock:
            self._closed = True
            while self._members:
                self._members.popitem()[1].retire()

    def _wait_for_turn(self, worker: int, check: Callable[[], None]) -> Actor:
        deadline = time.monotonic() + CAPACITY_TIMEOUT_S
        while time.monotonic() < deadline:
            check()
            if (actor := self._choose(worker)) is None:
                time.sleep(_POLL_S)
                continue
            if actor.turn.acquire(timeout=_POLL_S):
                with _lock:
                    if actor.is_ready():
                        return actor
                _end_turn(actor)
            deadline = time.monotonic() + CAPACITY_TIMEOUT_S
        total, free = (each.get("CPU", 0) for each in (ray.cluster_resources(), ray.available_resources()))
        raise WorkerError(
            f"Ray has started no worker in {CAPACITY_TIMEOUT_S:g} s. Each needs a CPU, and {free:g} of the cluster's "
            f"{total:g} are free. Add nodes, or end the jobs that hold them."
        )

    def _choose(self, worker: int) -> Actor | None:
        with _lock:
            if self._closed:
                raise WorkerError("the pipeline has been closed")
            own, now = self._own_actor(worker), session()
            if own.is_ready():
                self._failed_starts[worker] = 0
                return own
            if ready := [actor for actor in list(_actors) if actor.session == now and actor.is_ready()]:
                return ready[worker % len(ready)]
            if own.failure and self._failed_starts[worker] >= _MOST_FAILED_STARTS:
                raise WorkerError(f"Ray can't start a worker. Is streamflow installed on every node? {own.failure}")
            return None

    def _own_actor(self, worker: int) -> Actor:
        own = self._members.get(worker)
        if own is not None and own.session != session():
            own.retire()
        if own is None or (own.retired and self._failed_starts[worker] < _MOST_FAILED_STARTS):
            self._failed_starts[worker] += 1  # until it answers
            own = self._members[worker] = Actor()
        return own


def _end_turn(actor: Actor) -> None:
    with _lock:
        actor.turn.release()
        if actor.retired:
            actor.retire()


@contextlib.contextmanager
def calling() -> Iterator[Callable[[], None]]:
    """Mark this thread as using Ray, and give a check that raises once it must not."""

    def check() -> None:
        if _exiting.is_set() or not ray.is_initialized():
            raise WorkerError("Ray was shut down while the pipeline was running")

    _callers.add(threading.get_ident())
    try:
        yield check
    finally:
        _callers.discard(threading.get_ident())


@atexit.register  # after Ray's own handler, so it runs before that: Ray aborts if it is shut down under a call
def _leave_ray() -> None:
    _exiting.set()
    deadline = time.monotonic() + 2
    while _callers and not ray_connection.inherited and time.monotonic() < deadline:
        time.sleep(_POLL_S)
