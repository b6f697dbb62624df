"""The Ray executor. Ray is slow to import and to answer, so only the pool's threads do either."""

import importlib.util
import os
import sys
import threading
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from streamflow.engine.context import StageContext
from streamflow.engine.workers.backends import Backend
from streamflow.engine.workers.ray.inheritance import ray_connection
from streamflow.engine.workers.work import Outcomes, Task, Work
from streamflow.errors import UsageError, WorkerError, redact, refusal
from streamflow.forks import ForkSafeLock
from streamflow.system import usable_cores

if TYPE_CHECKING:
    from streamflow.engine.workers.ray.actors import StageActors
    from streamflow.engine.workers.ray.worker import Parcel

_TRIES = 3
_COUNTING_S = 0.5

_connecting = ForkSafeLock()


class RayBackend(Backend):
    label = "ray"
    sticky = True
    call_cost_s = 1e-3

    def __init__(self, work: Work, context: StageContext) -> None:
        super().__init__(work)
        if importlib.util.find_spec("ray") is None:
            raise refusal(context.name, 'executor="ray" needs Ray. Install streamflow with its `ray` extra')
        if ray_connection.inherited:
            advice = 'Use another executor here, or start this process with "spawn" in place of "fork"'
            raise refusal(context.name, f"this process was forked from one that had joined a Ray cluster. {advice}")
        self._resources = context.run.resources
        self._stage = context.name
        self._ranks = context.input.ranks
        self._guess = max(usable_cores(), context.input.slots or 0)
        self._cpus: int | None = None
        self._run_id = uuid.uuid4().hex
        self._prepared: tuple[StageActors, Parcel] | None = None
        self._interrupted = False
        self._lock = threading.Lock()

    def default_workers(self) -> int:
        """Return this rank's share of the cluster's CPUs, or a guess for as long as those are unknown."""
        if self._cpus is None:
            self._cpus = 0
            if "ray" in sys.modules:
                # The pool's size is needed at once. An answer takes a millisecond, but a lost head node gives none.
                counting = threading.Thread(target=self._count_cpus, name="streamflow-ray", daemon=True)
                counting.start()
                counting.join(_COUNTING_S)
        return max(1, self._cpus // self._ranks) if self._cpus else self._guess

    def run(self, worker: int, tasks: list[Task]) -> Outcomes:
        from streamflow.engine.workers.ray.actors import ActorLost, calling

        with calling() as check_ray:
            for attempt in range(_TRIES):
                sent = tasks[:1] if attempt else tasks  # alone, so that no task takes the blame for another
                try:
                    return self._call(worker, sent, check_ray) + [None] * (len(tasks) - len(sent))
                except ActorLost as lost:
                    error = WorkerError(f"a Ray worker was lost {_TRIES} times, the last with {lost}")
        if (outcome := self.work.after_crash(tasks[0], error)) is None:
            raise error
        return [outcome, *[None] * (len(tasks) - 1)]

    def interrupt(self) -> None:
        self._interrupted = True

    def finish(self) -> None:
        if self._prepared is not None:
            self._prepared[0].finish(self._run_id)

    def _call(self, worker: int, tasks: list[Task], check_ray: Callable[[], None]) -> Outcomes:
        from streamflow.engine.workers.ray.worker import unpack

        def check() -> None:
            check_ray()
            if self._interrupted:
                raise WorkerError("the pipeline has been closed")

        (actors, setup), parcel = self._prepare(), _pack(tasks, "the item")
        with actors.turn(worker, check) as actor:
            reply = actor.run(self._run_id, setup, parcel, check)
        if isinstance(outcomes := unpack(reply), BaseException):
            raise outcomes
        return outcomes  # type: ignore[no-any-return]

    def _prepare(self) -> "tuple[StageActors, Parcel]":
        from streamflow.engine.workers.ray.actors import StageActors

        with self._lock:
            if self._prepared is None:
                _connect()
                self._count_cpus()
                setup = _pack((self.work, os.getcwd()), self.work.label)
                self._prepared = self._resources.keep(f"actors of {self._stage}", StageActors), setup
            return self._prepared

    def _count_cpus(self) -> None:
        import ray

        if ray.is_initialized():
            self._cpus = int(ray.cluster_resources().get("CPU", 0))


def _connect() -> None:
    """Join a running cluster. One started here would have no more cores than threads do, and end with this thread."""
    import ray

    with _connecting:
        if not ray.is_initialized():
            try:
                ray.init(address="auto")
            except ConnectionError as error:
                raise WorkerError(
                    'executor="ray" found no cluster. Call ray.init() first, set RAY_ADDRESS, or run `ray start` on '
                    f"this machine. Ray says: {redact(str(error))}"
                ) from None


def _pack(value: Any, what: str) -> "Parcel":
    from streamflow.engine.workers.ray.worker import pack

    try:
        return pack(value)
    except Exception as error:
        raise UsageError(f"{what} can't be pickled for a Ray worker: {error}") from error
