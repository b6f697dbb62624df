"""What becomes of holes, in a batch or at the end of the line.

A clip's hole becomes padding. Any other is left out, unless that would cost one of several ranks a step: then a real
item is repeated. The rows of `streams` keep their slots, with the user's own padding.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import ERROR, HOLE, PADDING, VALUE, Envelope
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.spec import Shape, Spec
from streamflow.errors import UsageError
from streamflow.items import Batch, Clip, copy_arrays
from streamflow.stages.blanks import blank_like
from streamflow.stages.user.rows import take_rows
from streamflow.video.limits import check_clip_size
from streamflow.video.request import ClipRequest

_POLL_S = 0.01
_NEEDS_PAD = (
    "after streams() each row must keep its slot, also when that has no clip. These items are not clips, so give "
    "batch() pad=, a function that turns a real item into padding, or put batch() before your own stages"
)
_NOTHING_REAL = "this rank needs a real item to repeat, to stay in step with the others, but no item has come through"


def make_hole(envelope: Envelope) -> Envelope:
    """Take away an item that was skipped or rejected. A clip's hole still says of which video, and where in it."""
    item = envelope.value
    if not isinstance(item, Clip | Batch):
        return envelope.empty(item if isinstance(item, ClipRequest) else None)
    blank = blank_like(item)
    blank.last = item.last
    return envelope.empty(blank)


@dataclass(frozen=True, eq=False)
class Padding(Stage):
    """Ends a line that has holes."""

    kind = "padding"

    only_real: bool = False  # passes on nothing that is all padding

    def describe(self, spec: Spec) -> Spec:
        return spec.but(holes=False)

    def build(self, context: StageContext) -> list[Step]:
        return [] if context.input.serving else [_OnlyReal(None) if self.only_real else FillHoles(context)]


class FillHoles(Operator):
    """Fills each hole by the model of a real item. Holes that come before the first wait for it."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(None)
        self._context, self._spec = context, context.input
        self._model: list[Any] = []  # a blank of the first real clip or batch, or else an item to repeat
        self._wants_model = True  # also after a repeat, so that the next is of another item
        self._waiting: list[Envelope] = []
        self._search: _SearchForItem | None = None

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed: list[Envelope] = []
        for envelope in chunk:
            if self._wants_model and (real := self._real_items(envelope)):
                self._learn(real[-1])
            (self._waiting if envelope.kind in (VALUE, HOLE, ERROR) else passed).append(envelope)
            if self._model or envelope.kind is ERROR:
                passed += self._release()
        return passed

    def flush(self) -> list[Envelope]:
        """If no real item has come, there may be one before the position that the run began at, or on another rank."""
        run = self._context.run
        if self._waiting and (self._spec.ranks > 1 or run.start or run.outputs_to_skip or run.past.deals):
            self._search = self._search or _SearchForItem(self._context)
            self.deadline = None if self._search.found.done() else time.monotonic() + _POLL_S
            if self.deadline is not None:
                return []
            if (error := self._search.found.exception()) is not None:
                return [self._waiting[0].fail(error, self._context.name, "looking for a real item to fill its place")]
            for item in self._search.found.result():
                self._learn(item)
        return self._release()

    def finish(self) -> None:
        self._model, self._waiting = [], []
        if self._search is not None:
            self._search.close()

    def _real_items(self, envelope: Envelope) -> list[Any]:
        return [envelope.value] if envelope.kind is VALUE else []

    def _learn(self, item: Any) -> None:
        self._wants_model = False
        if isinstance(item, Clip | Batch):
            self._model = [blank_like(item)]
        else:  # a copy, since the user's code may change the item in place
            self._model = [copy_arrays(item) if self._spec.ranks > 1 or self._spec.slots else None]

    def _release(self) -> list[Envelope]:
        waiting, passed, self._waiting = self._waiting, [], []
        for envelope in waiting:
            try:
                if envelope.kind is ERROR or self._fill(envelope):
                    passed.append(envelope)
            except Exception as error:
                passed.append(envelope.fail(error, self._context.name, "filling the place of a missing item"))
        return passed

    def _fill(self, envelope: Envelope) -> bool:
        """Return whether anything goes on."""
        if envelope.kind is VALUE:
            return True
        if isinstance(model := self._model_for(envelope), Clip | Batch):
            envelope.value = _padding_for(envelope, model)
        elif self._spec.ranks > 1:
            envelope.value = self._repeat()
            self._context.run.counters.stages[self._context.earlier[-1].name].repeats += 1
        else:
            return False
        envelope.kind = PADDING
        return True

    def _model_for(self, hole: Envelope) -> Any:
        if self._model:
            return self._model[0]
        # The whole dataset has no real item, so only the spec can say what one would have been.
        if self._spec.item not in (Clip, Batch):
            return None
        own = hole.value or ClipRequest("")
        return _black_clip(own, self._spec.shape) if isinstance(own, ClipRequest) else own

    def _repeat(self) -> Any:
        if not self._model:
            raise UsageError(_NOTHING_REAL)
        self._wants_model = True
        return copy_arrays(self._model[0])


class FillBatches(FillHoles):
    """The same for gathered items, whose envelope holds the list of the real ones."""

    def __init__(self, context: StageContext, pad: Callable[[Any], Any] | None) -> None:
        super().__init__(context)
        self._pad = pad
        self._in_slots = bool(self._spec.slots) and not self._spec.batch

    def _real_items(self, envelope: Envelope) -> list[Any]:
        return envelope.value if envelope.kind is VALUE else []

    def _fill(self, envelope: Envelope) -> bool:
        real, members = envelope.value, envelope.members or []
        model = real[-1] if real else self._model_for(members[0])
        of_clips = isinstance(model, Clip | Batch)
        if self._in_slots and not of_clips and self._pad is None and self._model:
            raise UsageError(_NEEDS_PAD)
        if len(real) == len(members):
            return True
        holes = [member for member in members if member.kind is HOLE]
        if of_clips:
            filling = [_padding_for(hole, model) for hole in holes]
        elif self._in_slots and self._model:
            filling = [self._repeat() for _ in holes]
        else:
            filling = [self._repeat()] if not real and self._spec.ranks > 1 else []
        for hole in holes[: len(filling)]:
            hole.kind = PADDING
        reals, fills = iter(real), iter(filling)
        envelope.value = [next(reals if member.kind is VALUE else fills) for member in envelope.rows]
        return bool(envelope.value)

    def _repeat(self) -> Any:
        if self._pad is not None:
            return self._pad(super()._repeat())
        self._context.counters.repeats += 1
        return super()._repeat()


def _black_clip(request: ClipRequest, shape: Shape | None) -> Clip:
    count, *sizes = shape or (None, None, None, 3)
    count = count or (request.sampler and request.sampler.count) or 1
    check_clip_size(request.path, full := (count, *(size or 1 for size in sizes)))
    return Clip(np.broadcast_to(np.uint8(0), full), label=request.label, meta=request.meta)


def _padding_for(hole: Envelope, model: Clip | Batch) -> Clip | Batch:
    """Return a blank in the form of `model`, which says of which video the hole is, and where in it."""
    own, blank = hole.value, blank_like(model)
    if isinstance(blank, Batch):
        return _with_rows_of(own, blank) if isinstance(own, Batch) else blank
    if isinstance(own, ClipRequest):
        last = own.ends_video and bool(own.path)
    elif isinstance(own, Clip):
        last = own.last
    else:
        own, last = ClipRequest("", first=False), bool(hole.sample.row and hole.sample.row.fields.get("last"))
    return blank.replace(path=own.path, video_id=own.video_id, first=own.first, last=last)  # type: ignore[no-any-return]


def _with_rows_of(own: Batch, model: Batch) -> Batch:
    """Return a blank batch for the rows of one that was skipped, which may be more or fewer."""
    blank: Batch = take_rows(model, [0] * len(own), len(model))
    blank.paths = own.paths
    for name in ("video_ids", "first", "last"):
        like, rows = getattr(blank, name), getattr(own, name).tolist()
        setattr(blank, name, np.array(rows, like.dtype) if isinstance(like, np.ndarray) else like.new_tensor(rows))
    return blank


class _SearchForItem:
    """Reads the stages before a place once more, unsharded and from the start of the epoch, up to their first item."""

    def __init__(self, context: StageContext) -> None:
        source, *stages = (stage for stage in context.earlier if stage.kind != "write")
        source = replace(source, shard=False) if context.input.ranks > 1 else source
        self._pipeline = Pipeline(source, *stages, Padding(only_real=True))
        self._pipeline.set_epoch(context.input.epoch)
        self._closed = False
        self._thread = ThreadPoolExecutor(1, "streamflow-search")
        self.found: Future[list[Any]] = self._thread.submit(self._read)
        self._thread.shutdown(wait=False)

    def close(self) -> None:
        self._closed = True
        self._pipeline.close()

    def _read(self) -> list[Any]:
        with self._pipeline:
            for item in () if self._closed else self._pipeline:
                return [item]
        return []


class _OnlyReal(Operator):
    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        return [envelope for envelope in chunk if envelope.kind is ERROR or _is_real(envelope)]


def _is_real(envelope: Envelope) -> bool:
    return envelope.kind is VALUE and (not envelope.members or any(map(_is_real, envelope.members)))
