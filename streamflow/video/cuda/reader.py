"""Reading clips into GPU memory: with NVDEC where that gives the CPU's very frames, and else on the CPU."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

import av
import numpy as np
import torch

from streamflow.video.cuda.frames import NvdecFrames
from streamflow.video.cuda.nvdec import NotForNvdec, decoder_pool
from streamflow.video.cuda.ordering import empty_frames, on_side_stream
from streamflow.video.cuda.pixels import Coding, StepTaker, frame_converter
from streamflow.video.decode.clip_reader import ClipReader, PendingClip
from streamflow.video.decode.output import Output
from streamflow.video.decode.reader import Reader
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.decode.spans import byte_spans
from streamflow.video.io.inputs import VideoInput
from streamflow.video.pixels.geometry import Canvas, Scale, Size, after
from streamflow.video.pixels.kernels import within_limits
from streamflow.video.pixels.plan import Seconds
from streamflow.video.pixels.planes import Pixels

_STREAMS = 8
_PIXELS_AT_ONCE = 2**23  # converting takes some 20 bytes for each
_FRAMES_AT_ONCE = 32


class GpuReader(Reader):
    """A reader whose outputs' rows are tensors on `device`. They are complete when `read_into` returns."""

    def __init__(self, source: VideoInput, device: torch.device) -> None:
        super().__init__(source)
        self.refusal: str | None = None  # why the CPU decodes it
        self.device = device
        self._frames: NvdecFrames | None = None
        self._decoded, self._read_seconds = 0, 0.0  # by NVDEC, once that is closed

    @property
    def decoding_path(self) -> str:
        return "NVDEC" if self.refusal is None else f"the CPU, since {self.refusal}"

    @property
    def decoded(self) -> int:
        return super().decoded + (self._frames.decoded if self._frames else self._decoded)

    @property
    def read_seconds(self) -> float:
        return super().read_seconds + (self._frames.read_seconds if self._frames else self._read_seconds)

    def read_into(
        self, outputs: Sequence[Output], *, final: bool = False, check_stop: Callable[[], None] = lambda: None
    ) -> float:
        if self.refusal is None:
            try:
                return self._read_with_nvdec(outputs, final, check_stop)
            except NotForNvdec as refusal:
                self.refusal = str(refusal)
                self._close_frames()
        on_host = [output._replace(rows=np.empty(output.rows.shape, np.uint8)) for output in outputs]
        seconds = super().read_into(on_host, final=final, check_stop=check_stop)
        with _on_workers_stream(self.device):
            for output, filled in zip(outputs, on_host, strict=True):
                _tensor(output.rows).copy_(torch.from_numpy(filled.rows))
        return seconds

    def close(self) -> None:
        self._close_frames()
        super().close()

    def _close_frames(self) -> None:
        frames, self._frames = self._frames, None
        if frames is not None:
            self._decoded, self._read_seconds = frames.decoded, frames.read_seconds
            frames.close()

    def _read_with_nvdec(self, outputs: Sequence[Output], final: bool, check_stop: Callable[[], None]) -> float:
        self._begin_call()
        for _, viewport, _, _ in outputs:
            if viewport.resizes and not within_limits(viewport.region[2:], viewport.size, viewport.interpolation):
                raise NotForNvdec('the GPU resizes only by "area" or "bilinear", and shrinks at most 32 times')
            if not viewport.resizes and self.index.decoder.pix_fmt == "yuv420p10le":
                raise NotForNvdec("the GPU takes 10-bit video only if it is resized")
        numbers = np.unique(np.concatenate([output.numbers for output in outputs]))
        wanted, seconds = numbers[numbers >= 0].tolist(), 0.0
        if not wanted:
            return seconds
        self._frames = self._frames or NvdecFrames(self._storage, self.index, decoder_pool(self.device))
        if self._storage.remote:
            self._storage.expect(byte_spans(self.index, numbers, final=final))
        size = (self.index.height, self.index.width)[:: -1 if self.index.orientation.transpose else 1]
        count, held = _frames_at_once(size), {}
        for number, frame in zip(wanted, self._frames.frames(wanted, final), strict=True):
            check_stop()
            coding, held[number] = self._frames.nvdec.coding_of(frame), frame
            if (frame.height, frame.width) != size:
                raise NotForNvdec("the size or format of its frames changes")
            if len(held) == count or number == wanted[-1]:
                began = perf_counter()
                self._convert(held, coding, outputs, count)
                held, seconds = {}, seconds + perf_counter() - began
        return seconds

    def _convert(self, frames: dict[int, av.VideoFrame], coding: Coding, outputs: Sequence[Output], most: int) -> None:
        """Fill the rows that show one of `frames`, which are by number."""
        assert self._frames is not None
        in_use = []
        with _on_workers_stream(self.device):
            for numbers, viewport, color, rows in outputs:
                shown = numbers.tolist()
                for run in _runs([row for row, number in enumerate(shown) if number in frames], most):
                    viewport.clear_bars(rows[run])
                    if 0 not in viewport.window[2:]:
                        in_use.append(frame_converter(viewport, self.index.orientation, color, coding, self.device))
                        planes = self._frames.nvdec.planes_of([frames[number] for number in shown[run]], coding.bits)
                        window = viewport._replace(mirrored=False).inside(rows[run])
                        _tensor(window).copy_(in_use[-1].convert(*planes))


class _PendingGpuClip(PendingClip):
    def __init__(self, device: torch.device, *arguments: Any) -> None:
        self._device = device
        super().__init__(*arguments)

    def finish(self, seconds: Seconds) -> None:
        frames, real = self.clip.frames, int((self.clip.indices >= 0).sum())  # blank rows come last
        if not self.plan.second_pass and real == len(frames):
            return
        rows = _tensor(self.outputs[0].rows)
        with _on_workers_stream(self._device):
            if self.plan.second_pass and self._gpu_can_finish():
                taker = StepTaker([step for _, step in self.plan.second_pass], self._device)
                for run in _runs(range(real), _frames_at_once(max(rows.shape[1:3], frames.shape[1:3], key=math.prod))):
                    frames[run] = taker.take(rows[run])
            elif self.plan.second_pass:
                self.plan.finish(rows.cpu().numpy(), finished := np.empty(frames.shape, np.uint8), seconds)
                frames.copy_(torch.from_numpy(finished))
            frames[real:] = 0

    def _gpu_can_finish(self) -> bool:
        canvas = Canvas(*self.plan.first_pass.result)
        for _, step in self.plan.second_pass:
            if isinstance(step, Scale) and not within_limits(canvas[:2], step.size, step.interpolation):
                return False
            canvas = after(canvas, step)
        return True

    def _allocate(self, size: Size, make: Callable[..., Pixels] = np.empty) -> Pixels:
        return super()._allocate(size, lambda shape, _: empty_frames(self._device, shape))


class GpuClipReader(ClipReader):
    def __init__(self, reader: GpuReader, settings: FrameSettings, seconds: Seconds) -> None:
        super().__init__(reader, settings, seconds)
        self.pending_clip = functools.partial(_PendingGpuClip, reader.device)  # type: ignore[assignment]


def _on_workers_stream(device: torch.device) -> AbstractContextManager[None]:
    return on_side_stream(device, f"converting {threading.get_native_id() % _STREAMS}")


def _frames_at_once(size: Sequence[int]) -> int:
    return max(1, min(_FRAMES_AT_ONCE, _PIXELS_AT_ONCE // math.prod(size)))


def _runs(rows: Sequence[int], most: int) -> list[slice]:
    """Return ascending `rows` as slices of up to `most`."""
    runs: list[slice] = []
    for row in rows:
        joins = runs and runs[-1].stop == row and row - runs[-1].start < most
        runs.append(slice(runs.pop().start if joins else row, row + 1))
    return runs


def _tensor(rows: Any) -> torch.Tensor:
    """The seam speaks of NumPy's arrays, and these have the same slicing."""
    return rows  # type: ignore[no-any-return]
