"""Turns holes into padding, so that every position reaches the consumer. Padding is never a sample in disguise."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import HOLE, VALUE, Envelope
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.stand_ins import StandIns
from streamflow.engine.runtime.steps import Operator, Step
from streamflow.engine.spec import Spec
from streamflow.errors import UsageError, VideoError
from streamflow.items import IGNORED_LABEL, Array, Batch, Clip, blank_like, convert_arrays, is_array
from streamflow.stages.user.facts import ENDS_VIDEO, SAMPLE
from streamflow.stages.user.rows import take_rows
from streamflow.video.request import ClipRequest

SKIPPED = "skipped"  # among the facts of a hole: a stage of the user's raised on its item

_UNMARKED = (
    "this place needs padding, since a shard has run out or an item was skipped or rejected, but nothing in these "
    "items could mark it, so it would pass for a real sample. Keep them as clips, or give each an integer label "
    '(padding has -100) or a "valid" that is true. A batch() of plain items leaves such rows out, unless it '
    "follows streams()"
)


@dataclass(frozen=True, eq=False)
class Padding(Stage):
    """Ends a line that has holes."""

    kind = "padding"

    def describe(self, spec: Spec) -> Spec:
        return spec.but(holes=False)

    def build(self, context: StageContext) -> list[Step]:
        return fill_holes(context, for_batch=False)


def fill_holes(context: StageContext, *, for_batch: bool) -> list[Step]:
    """Return the steps, if any are needed, that give each hole in a stage's input a value."""
    return [_FillHoles(context, for_batch)] if context.input.holes and not context.input.serving else []


def in_place_of(item: Any) -> Any:
    """Return the blank for an item that was skipped or rejected. It still says that its video has ended."""
    blank = blank_like(item)
    if isinstance(item, Clip | Batch):
        blank.last = item.last
    return blank


class _FillHoles(Operator):
    """Gives each hole a blank like the last real item. Holes before the first real item wait for it."""

    def __init__(self, context: StageContext, for_batch: bool) -> None:
        super().__init__(None)
        self._spec = spec = context.input
        self._name, self._for_batch = context.name, for_batch
        self._may_leave_row_out = for_batch and not (spec.slots and not spec.batch)
        self._may_drop = spec.count is None and spec.ranks == 1 and not spec.slots  # nobody relies on its place
        # The blank of the last real item, and whether it is empty where that is not. It is kept between epochs.
        self._model: list[tuple[Any, bool]] = context.run.resources.keep(f"blank of {context.name}", list)
        self._last: list[Any] = []  # a real item that is newer than the model
        self._waiting: list[Envelope] = []
        self._stand_ins = StandIns() if context.run.stand_ins.fillers else context.run.stand_ins
        self._stand_ins.wanted = not self._model
        context.run.stand_ins.fillers += 1
        self._filled_later = _later_filler(context)

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed: list[Envelope] = []
        for envelope in chunk:
            if envelope.kind is VALUE:
                self._last = [envelope.value]
            elif envelope.kind is HOLE and not envelope.stand_in:
                self._waiting.append(envelope)
            is_final = envelope.kind is not HOLE and not envelope.stand_in
            if self._waiting and (self._last or self._model or is_final):
                passed += self.flush()
            if self._stand_ins.wanted and (envelope.kind is VALUE or envelope.stand_in):
                self._stand_ins.answer(wanted=bool(self._waiting))
            if is_final or (envelope.kind is VALUE and self._filled_later()):
                passed.append(envelope)
        return passed

    def finish(self) -> None:
        self._last = []

    def flush(self) -> list[Envelope]:
        holes, self._waiting = self._waiting, []
        if holes and self._last:
            real, blank = self._last[0], blank_like(self._last.pop())
            self._model[:] = [(blank, any(map(_is_emptied, _parts(real), _parts(blank))))]
        return [hole for hole in holes if self._fill(hole)]

    def _fill(self, hole: Envelope) -> bool:
        """Return whether the hole goes on."""
        try:
            if isinstance(hole.value, ClipRequest):
                hole.value = hole.value.padding(self._spec.shape)
            ends_video = _ends_video(hole)
            blank = hole.value = self._blank(hole.value)
        except VideoError as error:  # it would be too large
            return bool(hole.fail(error, self._name))
        if isinstance(blank, Clip):
            blank.last = ends_video
        elif ends_video:
            hole.facts = (hole.facts or {}) | {ENDS_VIDEO: True}
        if _is_marked(blank):
            return True
        skipped = not self._for_batch and SKIPPED in (hole.facts or ())
        if self._may_leave_row_out:
            hole.rowless = True
        elif not skipped and (not self._model or self._model[0][1]):
            pass  # no real item looks like it
        elif any(map(_is_signed, _parts(blank))):
            hole.value = convert_arrays(blank, lambda array: array + IGNORED_LABEL if _is_signed(array) else array)
        elif self._may_drop:
            return False
        elif skipped:
            hole.value = None
        else:
            hole.fail(UsageError(_UNMARKED), self._name)
        return True

    def _blank(self, own: Any) -> Any:
        if self._spec.item is Clip and not self._model and not isinstance(own, Clip):
            own = ClipRequest("", first=False).padding(self._spec.shape)
        if not self._model:
            conversions = self._spec.conversions if isinstance(own, Clip) else ()
            return functools.reduce(lambda blank, convert: convert(blank), conversions, own)
        blank = blank_like(self._model[0][0])  # each has arrays of its own
        if isinstance(blank, Batch) and isinstance(own, Batch):
            return _with_rows_of(own, blank)
        if not isinstance(blank, Clip):
            return blank
        own = own if isinstance(own, Clip) else ClipRequest("", first=False)
        return blank.replace(path=own.path, video_id=own.video_id, first=own.first)


def _ends_video(hole: Envelope) -> bool:
    """Return whether the hole stands for the last clip of a video, whatever the user's stages have made of clips."""
    own, facts = hole.value, hole.facts or {}
    if isinstance(own, Clip):
        return own.last
    return ENDS_VIDEO in facts or (not hole.members and bool(facts.get(SAMPLE, {}).get("last")))


def _with_rows_of(own: Batch, model: Batch) -> Batch:
    """Return a blank batch for the rows of one that was skipped, which may be more or fewer."""
    blank: Batch = take_rows(model, [0] * len(own), len(model))
    blank.paths = own.paths
    for name in ("video_ids", "first", "last"):
        like, rows = getattr(blank, name), getattr(own, name).tolist()
        setattr(blank, name, np.array(rows, like.dtype) if isinstance(like, np.ndarray) else like.new_tensor(rows))
    return blank


def _later_filler(context: StageContext) -> Callable[[], bool]:
    """Return a function that tells, once all is built, whether a step after this place fills holes."""
    stand_ins, so_far = context.run.stand_ins, context.run.stand_ins.fillers
    return lambda: stand_ins.fillers > so_far


class OfferStandIn(Operator):
    """Follows a filter. If that has kept no item, one that it rejected goes on, to model later padding on."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(None)
        self._filled_later = _later_filler(context)
        self._needed = True
        self._spare: Envelope | None = None

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        for envelope in chunk:
            if envelope.rejected is not None:
                if self._needed and _is_real(envelope.rejected) and self._filled_later():
                    self._spare = envelope.rejected
                envelope.rejected = None
            elif self._needed and _is_real(envelope):
                self._needed, self._spare = False, None
        return chunk

    def flush(self) -> list[Envelope]:
        spare, self._spare = self._spare, None
        if spare is None:
            return []
        spare.stand_in = True
        return [spare]

    def finish(self) -> None:
        self._spare = None


def _is_real(envelope: Envelope) -> bool:
    return envelope.kind is VALUE and (not envelope.members or any(map(_is_real, envelope.members)))


def _is_marked(blank: Any) -> bool:
    """Return whether a loss can tell this blank from a real item. That depends on its form alone."""
    if isinstance(blank, dict):
        return any(
            _is_marked(part) or (key == "valid" and _dtype(part).startswith("bool")) for key, part in blank.items()
        )
    if isinstance(blank, list | tuple):
        return any(map(_is_marked, blank))
    ndim, dtype = getattr(blank, "ndim", 0), _dtype(blank)
    return isinstance(blank, Clip | Batch) or (ndim == 0 and dtype.startswith("int")) or (ndim == 1 and dtype == "bool")


def _parts(value: Any) -> list[Any]:
    if not isinstance(value, dict | list | tuple):
        return [value]
    return [part for each in (value.values() if isinstance(value, dict) else value) for part in _parts(each)]


def _is_emptied(real: Any, blank: Any) -> bool:
    return (blank is None and real is not None) or (isinstance(real, str | bytes) and bool(real))


def _is_signed(array: Array) -> bool:
    return is_array(array) and _dtype(array).startswith("int")


def _dtype(value: Any) -> str:
    has_one = is_array(value) or isinstance(value, np.generic)
    return str(value.dtype).removeprefix("torch.") if has_one else type(value).__name__
