"""`batch`: gather items, and have workers write into their rows where they can."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.envelope import HOLE, ROUND, VALUE, Envelope
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Plan, Stage
from streamflow.engine.runtime.steps import Operator
from streamflow.engine.runtime.worker_step import Call
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError, check_count
from streamflow.items import arrange
from streamflow.stages.batch import collate as collation
from streamflow.stages.decode.work import DecodeWork
from streamflow.video.limits import MAX_CLIP_BYTES

_CHEAP_BYTES = 256 * 1024
_CHEAP_S = 200e-6


def batch(
    size: int | None = None,
    layout: str = "BTHWC",
    drop_last: bool = False,
    timeout_s: float | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    *,
    name: str | None = None,
) -> Pipeline:
    """Put `size` clips into a `Batch`, or stack plain values, tuples and dicts. After `streams` it needs no size.

    With `timeout_s`, a batch that is not full goes on that long after its first item came.
    """
    if not isinstance(layout, str) or sorted(layout) != sorted(collation.ROW_MAJOR):
        raise UsageError(f"layout must be the letters BTHWC in any order, not {layout!r}")
    if timeout_s is not None and not 0 <= timeout_s < math.inf:
        raise UsageError(f"timeout_s must be 0 or more, not {timeout_s!r}")
    if collate is not None and layout != collation.ROW_MAJOR:
        raise UsageError("a collate function makes its own layout")
    if drop_last and timeout_s is not None:
        raise UsageError("timeout_s gives batches that aren't full, which drop_last would lose")
    size = None if size is None else check_count("size", size)
    return Pipeline(Batching(size, layout, bool(drop_last), timeout_s, collate, name))


@dataclass(eq=False)
class Batching(Stage):
    kind = "batch"

    size: int | None
    layout: str
    drop_last: bool
    timeout_s: float | None
    collate: Callable[[list[Any]], Any] | None
    name: str | None

    def compile(self, plan: Plan) -> None:
        size = self._checked_size(plan)
        timeout_s = 0.0 if plan.serving and self.timeout_s is None else self.timeout_s
        in_place = timeout_s is None and self._reserve_rows(plan, size)
        plan.notes["before batch"] = plan.item, plan.shape, plan.count, plan.has_holes
        plan.fill_holes()
        plan.add(_Gather(plan, size, self.drop_last, timeout_s))
        if in_place:
            plan.add(_FinishRows(plan.counters, self.layout))
        else:
            self._add_collating(plan)
        if plan.batch_size is None:
            plan.batch_size, plan.batch_timeout_s = size, timeout_s
        if timeout_s is not None:
            plan.lose_count(f"{plan.counters.name!r} has a time-out")
        elif (count := plan.count) is not None:
            plan.count = lambda: count() // size if self.drop_last else -(-count() // size)
        plan.identify(size=size, drop_last=self.drop_last)
        plan.item = "batch" if plan.item == "clip" and self.collate is None else "value"
        plan.shape, plan.batched = None, True

    def _checked_size(self, plan: Plan) -> int:
        if self.collate is None:
            plan.need_decoded()
        if plan.serving and (plan.batched or self.drop_last):
            raise plan.refuse("serve() answers every request, from one batch: it takes no drop_last or second batch()")
        if plan.ranks > 1 and self.timeout_s is not None:
            raise plan.refuse("with a time-out, ranks would get different numbers of batches")
        if not plan.slots or plan.batched:
            if self.size is None:
                raise plan.refuse("it needs a size")
            return self.size
        if self.size not in (None, plan.slots) or self.timeout_s is not None:
            raise plan.refuse(f"after streams() a batch is the {plan.slots} slots: it takes no other size or time-out")
        return plan.slots

    def _reserve_rows(self, plan: Plan, size: int) -> bool:
        """Where nothing but decoding stands before the batch, let the workers write straight into it."""
        call, shape = plan.steps[-1], plan.shape
        if not isinstance(call, Call) or not isinstance(call.work, DecodeWork) or not call.backend.fills_rows:
            return False
        if self.collate or plan.on_demand or not plan.settings.fuse or shape is None or None in shape:
            return False
        batch_shape = collation.laid_out(size, shape, self.layout)
        if math.prod(batch_shape) > size * MAX_CLIP_BYTES:  # decoding refuses such clips, and names the file
            return False
        rows = _Rows(lambda: (call.backend.row_buffers() or plan.host_buffers()).empty(batch_shape), self.layout)
        call.reserve_row = rows.reserve
        return True

    def _add_collating(self, plan: Plan) -> None:
        work = _Collate(self.collate or (lambda items: collation.collate(items, self.layout, allocate)))

        def allocate(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
            return plan.host_buffers().empty(shape, dtype)

        call = Call(plan, work, workers=1 if self.collate else "auto")
        call.jobs_per_worker = 2
        # The user's function stays off the loop until it has shown itself to be quick.
        quick = (lambda: 0 < work.recent_s < _CHEAP_S) if self.collate else (lambda: True)
        call.is_cheap = lambda envelope: envelope.nbytes < _CHEAP_BYTES and quick() and call.idle
        plan.add(call)


class _Collate(Work):
    label = "the collate function"

    def __init__(self, fn: Callable[[list[Any]], Any]) -> None:
        self.recent_s = 0.0
        self._fn = fn

    def run(self, task: Task) -> Any:
        start = time.perf_counter()
        result = self._fn(task.value)
        self.recent_s = max(time.perf_counter() - start, self.recent_s / 2)
        return result


class _Gather(Operator):
    """Puts the values of `size` envelopes into one, as a list."""

    def __init__(self, plan: Plan, size: int, drop_last: bool, timeout_s: float | None) -> None:
        super().__init__(None)
        self.gathers = size
        self._drop_last = drop_last
        self._timeout_s = timeout_s
        self._on_demand = plan.on_demand  # then the source keeps the time, and ends each batch with a round
        self._joins = (VALUE,) if plan.serving else (VALUE, HOLE)
        self._members: list[Envelope] = []

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed, members, size, joins = [], self._members, self.gathers, self._joins
        for envelope in chunk:
            if envelope.kind not in joins:
                if envelope.kind is ROUND and self._timeout_s is not None and members:
                    passed.append(_join(members))
                    members = []
                passed.append(envelope)
            elif envelope.alone:
                passed.append(_join([envelope]))
            else:
                members.append(envelope)
                if len(members) == size:
                    passed.append(_join(members))
                    members = []
        if members is not self._members:
            self._members, self.deadline = members, None
        if members and self.deadline is None and self._timeout_s is not None and not self._on_demand:
            self.deadline = time.monotonic() + self._timeout_s
        return passed

    def finish(self) -> None:
        self._members = []

    def flush(self) -> list[Envelope]:
        members, self._members, self.deadline = self._members, [], None
        return [_join(members)] if members and not self._drop_last else []


def _join(members: list[Envelope]) -> Envelope:
    joined = Envelope([member.value for member in members], 0, members[0].arrival)
    joined.start, joined.end, joined.members = members[0].start, members[-1].end, members
    for member in members:
        member.value = None
        if member.nbytes:
            joined.nbytes += member.nbytes
            joined.frames += member.frames
            joined.arrival = min(joined.arrival, member.arrival)
    return joined


class _Row(NamedTuple):
    batch: NDArray[np.uint8]
    frames: NDArray[np.uint8]


class _Rows:
    def __init__(self, allocate: Callable[[], NDArray[np.uint8]], layout: str) -> None:
        self._allocate = allocate
        self._layout = layout
        self._free: list[_Row] = []

    def reserve(self) -> _Row:
        if not self._free:
            frames = self._allocate()
            self._free = [_Row(frames, row) for row in arrange(frames, self._layout)[::-1]]
        return self._free.pop()


class _FinishRows(Operator):
    stage: StageCounters

    def __init__(self, stage: StageCounters, layout: str) -> None:
        super().__init__(stage)
        self._layout = layout

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        axis = self._layout.index("B")
        for envelope in chunk:
            if envelope.kind is not VALUE or not (members := envelope.members):
                continue
            frames = members[0].row.batch
            for member in members:
                if member.kind is HOLE:
                    member.row.frames[...] = 0
                member.row = None
            if len(members) < frames.shape[axis]:
                frames = frames.take(range(len(members)), axis) if axis else frames[: len(members)]
            envelope.carry(collation.batch_of(envelope.value, frames, self._layout))
        return chunk
