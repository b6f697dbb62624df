"""Batches that are allocated ahead, so that each decoding worker writes straight into its row."""

from typing import Any, NamedTuple

import numpy as np

from streamflow.engine.envelope import PADDING, VALUE, Envelope
from streamflow.engine.runtime.buffers import Buffers
from streamflow.engine.runtime.steps import Operator
from streamflow.engine.stats.counters import StageCounters
from streamflow.items import Array, arrange
from streamflow.stages.batch.collate import batch_of


class BatchShape(NamedTuple):
    shape: tuple[int, ...]
    layout: str


class RowSupply:
    def __init__(self, batch: BatchShape, dtype: Any, buffers: Buffers) -> None:
        self._batch = batch
        self._dtype = dtype
        self._buffers = buffers

    def __call__(self, shared: Buffers | None) -> list[tuple[Array, Array]]:
        """Return a new batch with each of its rows. It lies in the `shared` memory if the workers need one."""
        frames = (shared or self._buffers).empty(self._batch.shape, self._dtype)
        return [(frames, row) for row in arrange(frames, self._batch.layout)]


class FinishRows(Operator):
    """Makes a `Batch` of gathered clips whose frames lie in it already."""

    stage: StageCounters

    def __init__(self, stage: StageCounters, layout: str) -> None:
        super().__init__(stage)
        self._layout = layout

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        axis = self._layout.index("B")
        for envelope in chunk:
            if envelope.kind is not VALUE or not (members := envelope.members):
                continue
            frames = members[0].place[0]
            for member in members:
                if member.kind is PADDING:
                    member.place[1][...] = 0
                member.place = None
            if len(members) < frames.shape[axis]:
                frames = frames[(slice(None),) * axis + (slice(len(members)),)]
                frames = np.ascontiguousarray(frames) if isinstance(frames, np.ndarray) else frames.contiguous()
            envelope.carry(batch_of(envelope.value, frames, self._layout))
        return chunk
