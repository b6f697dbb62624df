"""`batch`: gather items, and have workers write into their rows where they can."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import HOLE, LANE_END, ROUND, VALUE, Envelope, Sample
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.progress import Regrouping
from streamflow.engine.runtime.buffers import Buffers
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.spec import Batched, Spec
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError, check_count
from streamflow.items import Batch, Clip, split_rows
from streamflow.stages.batch import collate as collation
from streamflow.stages.batch.rows import FinishRows
from streamflow.stages.checks import need_decoded
from streamflow.stages.padding import FillBatches
from streamflow.stages.user.rows import take_rows

_CHEAP_BYTES = 256 * 1024
_CHEAP_S = 200e-6
_CHANNELS_FIRST = (
    "batch() takes a clip's frames for [T, H, W, C], but these seem to have their channels first, so its layout and "
    'later stages will mix up the axes. Leave the channels last, and give batch() a layout such as "BTCHW".'
)


def batch(
    size: int | None = None,
    layout: str = "BTHWC",
    drop_last: bool = False,
    timeout_s: float | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    *,
    pad: Callable[[Any], Any] | None = None,
    name: str | None = None,
) -> Pipeline:
    """Put clips into a `Batch`, or stack plain values, tuples and dicts.

    A clip that was skipped, or that a short shard lacks, becomes padding. Any other missing item leaves its batch
    shorter, and a batch is never empty. Where that would cost one of several ranks a step, the batch holds a repeat
    of one real item, which `stats()` counts.

    Args:
        size: The number of items in a batch. After `streams` it is the number of slots, and may be left out.
        layout: The axes of `frames`: the letters of "BTHWC" in any order.
        drop_last: Leave out the epoch's last batch if it is not full.
        timeout_s: Send on a batch that is not full, this long after its first item came. While later stages are
            busy it goes on filling, since it would only wait for them. The pipeline then has no `len`.
        collate: Makes the batch from a list of items, in place of stacking them.
        pad: For items that are not clips. It is given a copy of a real item, and returns padding that your loss
            ignores, which takes the place of the repeat. After `streams` it is required, and fills every slot that
            has no item.
        name: The name in stats and errors.
    """
    if pad is not None and not callable(pad):
        raise UsageError(f"pad must be a function from a real item to padding, not {pad!r}")
    if not isinstance(layout, str) or sorted(layout) != sorted(collation.ROW_MAJOR):
        raise UsageError(f"layout must be the letters BTHWC in any order, not {layout!r}")
    if timeout_s is not None and not 0 <= timeout_s < math.inf:
        raise UsageError(f"timeout_s must be 0 or more, not {timeout_s!r}")
    if collate is not None and layout != collation.ROW_MAJOR:
        raise UsageError("a collate function makes its own layout")
    if drop_last and timeout_s is not None:
        raise UsageError("timeout_s gives batches that aren't full, which drop_last would lose")
    size = None if size is None else check_count("size", size)
    return Pipeline(Batching(size, layout, bool(drop_last), timeout_s, collate, pad, name=name))


@dataclass(frozen=True, eq=False)
class Batching(Stage):
    kind = "batch"

    size: int | None
    layout: str
    drop_last: bool
    timeout_s: float | None
    collate: Callable[[list[Any]], Any] | None
    pad: Callable[[Any], Any] | None = None
    in_place: bool = False  # each item arrives with its frames in a row of its batch
    buffers: Callable[[], Buffers] = Buffers

    def describe(self, spec: Spec) -> Spec:
        size, count = self._checked_size(spec), spec.count
        timed = self.timeout_s is not None or spec.serving
        if timed:
            batches = spec.without_count(f"{self.title!r} has a time-out")
        else:
            batches = spec.but(count=count and (lambda: count() // size if self.drop_last else -(-count() // size)))
        item = Batch if spec.item is Clip and self.collate is None else object
        batch = Batched(size, spec, split_rows, take_rows, timed)
        return batches.but(item=item, shape=None, batch=batch, holes=spec.holes and spec.serving)

    def identity(self, output: Spec) -> dict[str, Any]:
        assert output.batch is not None
        return {"size": Regrouping(output.batch.size), "drop_last": self.drop_last}

    def build(self, context: StageContext) -> list[Step]:
        spec, batch = context.input, context.output.batch
        assert batch is not None
        timeout_s = 0.0 if spec.serving and self.timeout_s is None else self.timeout_s
        return [
            _Gather(spec, batch.size, self.drop_last, timeout_s),
            *([FillBatches(context, self.pad)] if spec.holes and not spec.serving else ()),
            FinishRows(context.counters, self.layout) if self.in_place else self._collating(context),
        ]

    def _checked_size(self, spec: Spec) -> int:
        if self.collate is None:
            need_decoded(self, spec)
        if spec.serving and (spec.batch or self.drop_last):
            raise self.refuse("serve() answers every request, from one batch: it takes no drop_last or second batch()")
        if spec.ranks > 1 and self.timeout_s is not None:
            raise self.refuse("with a time-out, ranks would get different numbers of batches")
        if not spec.slots or spec.batch:
            if self.size is None:
                raise self.refuse("it needs a size")
            return self.size
        if self.size not in (None, spec.slots) or self.timeout_s is not None:
            raise self.refuse(f"after streams() a batch is the {spec.slots} slots: it takes no other size or time-out")
        return spec.slots

    def _collating(self, context: StageContext) -> WorkerStep:
        work = _Collate(self, context.run.resources.keep("batch buffers", self.buffers))
        return WorkerStep(
            context, work, workers=1 if self.collate else "auto", jobs_per_worker=2, is_cheap=work.is_cheap
        )


class _Collate(Work):
    label = "the collate function"

    def __init__(self, stage: Batching, buffers: Buffers) -> None:
        self._recent_s = 0.0
        self._own = stage.collate
        self._layout = stage.layout
        self._buffers = buffers

    def is_cheap(self, envelope: Envelope) -> bool:
        # The user's function stays off the loop until it has shown itself to be quick.
        return envelope.nbytes < _CHEAP_BYTES and (self._own is None or 0 < self._recent_s < _CHEAP_S)

    def doubt(self, value: list[Any]) -> str | None:
        return _CHANNELS_FIRST if self._own is None and collation.looks_channels_first(value, self._layout) else None

    def run(self, task: Task) -> Any:
        start, items = time.perf_counter(), task.value
        result = self._own(items) if self._own else collation.collate(items, self._layout, self._buffers.empty)
        self._recent_s = max(time.perf_counter() - start, self._recent_s / 2)
        return result


class _Gather(Operator):
    """Puts the values of `size` envelopes into one, as a list."""

    def __init__(self, spec: Spec, size: int, drop_last: bool, timeout_s: float | None) -> None:
        super().__init__(None)
        self.gathers, self.timed = size, timeout_s is not None
        self._drop_last = drop_last
        self._timeout_s = timeout_s
        self._joins = (VALUE,) if spec.serving else (VALUE, HOLE)
        self._members: list[Envelope] = []
        self._lane_ends: list[Envelope] = []  # that must follow the batch which is being filled

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed, members, size, joins = [], self._members, self.gathers, self._joins
        for envelope in chunk:
            if envelope.kind not in joins:
                if envelope.kind is ROUND and self._timeout_s is not None and members:
                    passed += self._close(members)
                    members = []
                lanes = envelope.sample.lane, None
                waits = envelope.kind is LANE_END and any(each.sample.lane in lanes for each in members)
                (self._lane_ends if waits else passed).append(envelope)
            elif envelope.sample.alone:
                passed.append(_join([envelope]))
            else:
                members.append(envelope)
                if len(members) == size:
                    passed += self._close(members)
                    members = []
        if members is not self._members:
            self._members, self.deadline = members, None
        if members and self.deadline is None and self._timeout_s is not None:
            self.deadline = time.monotonic() + self._timeout_s
        return passed

    def finish(self) -> None:
        self._members = []

    def flush(self) -> list[Envelope]:
        members, self._members, self.deadline = self._members, [], None
        return self._close(members) if members and not self._drop_last else []

    def _close(self, members: list[Envelope]) -> list[Envelope]:
        passed = [_join(members), *self._lane_ends]
        self._lane_ends.clear()
        return passed


def _join(members: list[Envelope]) -> Envelope:
    values: list[Any] = []
    first = members[0]
    receipts = [receipt for member in members for receipt in member.sample.receipts]
    joined = Envelope(values, 0, first.arrival, Sample(first.sample.number, receipts=tuple(receipts)))
    joined.start, joined.end, joined.members = first.start, members[-1].end, members
    for member in members:
        if member.kind is VALUE:
            values.append(member.value)
            member.value = None
        if member.nbytes:
            joined.nbytes += member.nbytes
            joined.frames += member.frames
            if member.arrival < joined.arrival:
                joined.arrival = member.arrival
    return joined
