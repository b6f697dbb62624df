"""`VideoReader`."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamflow.compat.decord.arrays import Device, cpu
from streamflow.compat.decord.bridge import bridged
from streamflow.compat.opening import ReadError, as_read_errors, choose_stream, open_video
from streamflow.errors import UsageError
from streamflow.video.io.inputs import describe


class VideoReader:
    """The RGB frames of a video, `[H, W, 3]` each, by number or in order.

    Args:
        uri: A path, a URL, or a binary file, which is read whole.
        ctx: Only `cpu()`. A GPU raises `UsageError`.
        width: Resizes to this, as FFmpeg's bicubic scaling does. -1 keeps the video's own.
        height: The same for the height.
        num_threads: How many threads share one read, each from a keyframe on. 0 takes the cores that are free.
        fault_tol: Only -1, for no limit: damage is hidden as a player would hide it, with a `VideoWarning`.
    """

    def __init__(
        self,
        uri: Any,
        ctx: Device = cpu(),  # noqa: B008
        width: int = -1,
        height: int = -1,
        num_threads: int = 0,
        fault_tol: float = -1,
    ) -> None:
        if not str(ctx).startswith("cpu"):
            raise UsageError(f"streamflow decodes on the CPU, not on {ctx}. Pass ctx=cpu(), and move the frames")
        if float(fault_tol) != -1:
            raise UsageError("fault_tol can only be -1. To refuse damaged files, make an error of VideoWarning")
        source = uri.read() if hasattr(uri, "read") else uri
        try:
            header, _ = choose_stream(source, "video")
        except UsageError as error:
            raise ReadError(describe(source), str(error)) from None
        self._video = video = open_video(source, header, num_threads)
        self._rate = float(header.rate or video.rate)
        size = width if width > 0 else video.width, height if height > 0 else video.height
        self._filters = [] if size == (video.width, video.height) else ["scale={}:{}".format(*size)]
        self._next = 0
        self._num_frame = len(video)  # private in decord, but training code reads it

    def __len__(self) -> int:
        return len(self._video)

    def __getitem__(self, idx: int | slice) -> Any:
        if isinstance(idx, slice):
            return self.get_batch(range(len(self))[idx])
        return bridged(self._read([operator.index(idx)])[0])

    def get_batch(self, indices: Sequence[int]) -> Any:
        """Return the frames of these numbers, `[N, H, W, 3]`. They may come in any order, and repeat."""
        return bridged(self._read(np.asarray(indices).astype(np.int64).ravel()))

    def next(self) -> Any:
        """Return the frame after the last that was read, or raise `StopIteration`."""
        if self._next >= len(self):
            raise StopIteration
        return self[self._next]

    def seek(self, pos: int) -> None:
        """Make this frame the next. Unlike decord's, it is exact."""
        if not 0 <= pos < len(self):
            raise AssertionError(f"the video has {len(self)} frames, so there is no frame {pos}")
        self._next = operator.index(pos)

    seek_accurate = seek

    def skip_frames(self, num: int = 1) -> None:
        """Pass over so many frames, without decoding any."""
        if num < 1:
            raise AssertionError(f"the frames to skip must be 1 or more, not {num}")
        self._next += num

    def get_frame_timestamp(self, idx: Any) -> np.typing.NDArray[np.float32]:
        """Return when each of these frames starts and ends, in seconds from the first."""
        chosen = idx if isinstance(idx, slice) else np.asarray(idx).astype(np.int64)
        starts = self._video.times[chosen]
        return np.stack([starts, starts + self._video.durations[chosen]], axis=-1).astype(np.float32)

    def get_key_indices(self) -> list[int]:
        """Return the frames that decoding can start at."""
        return list(map(int, self._video.keyframes))

    def get_avg_fps(self) -> float:
        """Return the frames a second that the file's header states."""
        return self._rate

    def _read(self, numbers: Any) -> np.typing.NDArray[np.uint8]:
        with as_read_errors():
            frames = self._video.read(numbers, filters=self._filters)
        if len(numbers):
            self._next = int(numbers[-1]) % len(self) + 1
        return frames
