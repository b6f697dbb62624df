"""The OpenCV back end: `cv2.VideoCapture`, held to the frame numbers of our index."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import av
import numpy as np

from streamflow.errors import StreamflowError, VideoError
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.inputs import identity
from streamflow.video.io.storage import CHANGED, LocalFile, Storage

_SEEK_RUN_UP = 16  # OpenCV starts a seek at the keyframe before this many frames back
_USE_PYAV = 'Use backend="pyav".'

# OpenCV opens a file under a lock of its own, which would stay locked for ever in a child forked meanwhile.
_opening = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


def load_opencv() -> ModuleType:
    """Import `cv2`, with an error that says what to install if that fails."""
    try:
        import cv2
    except ImportError as error:
        advice = "Install it with pip install opencv-python-headless."
        if "libGL" in str(error) or "libg" in str(error):
            advice = "It needs libGL: run `apt-get install libgl1 libglib2.0-0`, or use opencv-python-headless."
        raise StreamflowError(f"OpenCV can't be loaded ({error}). {advice}") from error
    return cv2


class OpenCVFrames:
    """Counts frames from the start, and seeks only where the timestamp can show that the seek was right."""

    def __init__(self, storage: Storage, index: VideoIndex, quality: str) -> None:
        if not isinstance(storage, LocalFile):
            raise VideoError(storage.name, f"the OpenCV back end reads only local files. {_USE_PYAV}")
        if index.losses and not index.from_timestamps:  # nothing would show a frame that OpenCV counts differently
            raise VideoError(
                storage.name, f"the OpenCV back end can't number the frames of this damaged file. {_USE_PYAV}"
            )
        self.position = 0
        self.decoded = 0
        self.damaged = False  # OpenCV does not tell
        self.read_seconds = 0.0
        self._cv2 = load_opencv()
        self._storage = storage
        self._index = index
        self._capture: Any = None
        self._first_ms = 0.0
        steady = np.allclose(index.times, np.arange(len(index)) / index.rate, rtol=0, atol=0.002)
        self._may_seek = steady and index.from_timestamps and index.decoder.stateless and len(index.keyframes) > 1

    def frames(self, wanted: Sequence[int], final: bool, check_stop: Callable[[], None]) -> Iterator[av.VideoFrame]:
        for number in wanted:
            if self._capture is None:
                self._open()
            key = self._index.keyframe_for(max(number - _SEEK_RUN_UP, 0))
            behind = number < self.position - 1
            if self._may_seek and key and (behind or key > self.position):
                self._seek(number)
            elif behind:
                self._open()
            while self.position <= number:
                check_stop()
                if not self._grab():
                    self.close()
                    raise VideoError(self._storage.name, f"OpenCV can't reach frame {number} exactly. {_USE_PYAV}")
            found, pixels = self._capture.retrieve()
            self._storage.read(0, 1)  # raises if the file has changed
            if not found:
                raise VideoError(self._storage.name, f"OpenCV can't decode frame {number}. {_USE_PYAV}")
            yield av.VideoFrame.from_numpy_buffer(pixels, "bgr24")

    def close(self) -> None:
        if self._capture is not None:
            self._capture.release()
            self._capture = None

    def _open(self) -> None:
        """Open the file anew, and grab its first frame."""
        self.close()
        cv2, name, began = self._cv2, self._storage.name, time.perf_counter()
        with _opening:
            capture = cv2.VideoCapture(os.path.abspath(name), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        self.read_seconds += time.perf_counter() - began
        if identity(name) != self._storage.identity:
            raise VideoError(name, CHANGED)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
        if not capture.grab():
            raise VideoError(name, f"OpenCV can't decode this {self._index.codec} file. {_USE_PYAV}")
        self._capture = capture
        self._first_ms = capture.get(cv2.CAP_PROP_POS_MSEC)
        self.position = 1
        self.decoded += 1

    def _seek(self, number: int) -> None:
        self._capture.set(self._cv2.CAP_PROP_POS_FRAMES, number)
        self.position = number
        if not self._grab():
            self._may_seek = False
            self._open()

    def _grab(self) -> bool:
        """Decode the frame at `position`, and return whether it is that frame, as far as its time can tell."""
        if not self._capture.grab():
            return False
        self.decoded += 1
        self.position += 1
        if not self._index.from_timestamps:
            return True
        time_s = (self._capture.get(self._cv2.CAP_PROP_POS_MSEC) - self._first_ms) / 1000
        return bool(abs(time_s - self._index.times[self.position - 1]) < 0.002)
