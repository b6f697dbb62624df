"""What a decoding worker does when its clips are to lie on a GPU. Only such a pipeline imports this, and torch."""

from typing import Any

from streamflow.engine.workers.work import Outcome, Task
from streamflow.errors import UsageError
from streamflow.stages.decode.work import DecodeWork
from streamflow.stages.device import move_arrays
from streamflow.video.cuda.reader import GpuClipReader, GpuReader
from streamflow.video.decode.reader import Reader
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.pixels.plan import Seconds
from streamflow.video.request import ClipRequest


class GpuDecodeWork(DecodeWork):
    always_returns = True
    clip_reader = GpuClipReader

    def __init__(self, device: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._device = device

    def _read_cameras(self, *_: Any, **__: Any) -> Outcome:
        raise UsageError("samples with cameras are decoded on the CPU: give decode() no device, and add to_device()")

    def _open(self, request: ClipRequest, settings: FrameSettings) -> Reader:
        return GpuReader(request.video, self._device)

    def _warnings(self, reader: Reader) -> list[tuple[str, Warning]]:
        warnings = super()._warnings(reader)
        if isinstance(reader, GpuReader) and reader.refusal is not None:
            text = f"{reader.name} is decoded on the CPU, since {reader.refusal}. stats() gives the share of such."
            warnings.append((reader.refusal, UserWarning(text)))
        return warnings

    def _without_reading(self, task: Task, seconds: Seconds) -> Outcome:
        outcome = super()._without_reading(task, seconds)
        if outcome.error is None:
            outcome.value = outcome.value.replace(frames=move_arrays(outcome.value.frames, self._device))
        return outcome
