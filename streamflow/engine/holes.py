"""Turns holes into padding, so that every position reaches the consumer."""

from typing import Any

from streamflow.engine.envelope import HOLE, VALUE, Envelope
from streamflow.engine.runtime.steps import Operator
from streamflow.items import Batch, Clip, blank_like


class FillHoles(Operator):
    """Gives each hole a blank like the last real item. Holes before the first real item wait for it."""

    def __init__(self, shape: tuple[int | None, ...] | None, remembered: list[Any]) -> None:
        super().__init__(None)
        self._shape = shape
        self._remembered = remembered  # a blank from an earlier epoch, if there was one
        self._last: list[Any] = list(remembered)
        self._waiting: list[Envelope] = []

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed: list[Envelope] = []
        for envelope in chunk:
            if envelope.kind is VALUE:
                self._last = [envelope.value]
            if envelope.stand_in:
                continue
            if envelope.kind is HOLE:
                self._waiting.append(envelope)
            if self._waiting and (self._last or envelope.kind is not HOLE):
                passed += self.flush()
            if envelope.kind is not HOLE:
                passed.append(envelope)
        return passed

    def finish(self) -> None:
        self._last = []

    def flush(self) -> list[Envelope]:
        holes, self._waiting = self._waiting, []
        for hole in holes:
            own = hole.value.padding(self._shape) if hasattr(hole.value, "padding") else hole.value
            if not self._last:
                hole.value = own
                continue
            hole.value = blank_like(self._last[0])
            self._remembered[:] = [hole.value]
            if isinstance(hole.value, Clip) and isinstance(own, Clip):
                hole.value = hole.value.replace(path=own.path, video_id=own.video_id, first=own.first)
            elif isinstance(hole.value, Batch) and isinstance(own, Batch):
                hole.value = own
        return holes
