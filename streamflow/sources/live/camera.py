"""One camera: what is known of it, and the thread that reads it and connects again."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from streamflow.engine.envelope import Lane
from streamflow.errors import VideoError
from streamflow.video.live.address import Address
from streamflow.video.live.stream import LiveFrame, StreamSettings, read_live
from streamflow.video.live.timing import Thinner, backoff_s

CameraState = Literal["stopped", "connecting", "live", "reconnecting", "ended", "failed"]

_STEADY_S = 3.0  # a connection that lasted this long starts the back-off anew

_log = logging.getLogger("streamflow")


@dataclass(frozen=True)
class CameraStatus:
    """A reading of one camera. Its counts go on from run to run."""

    state: CameraState
    error: str | None  # why it is not live
    frames: int  # decoded
    delivered: int  # clips that reached the consumer
    drops: int  # clips that a slow consumer missed
    reconnections: int  # times that it came back
    frame_age_s: float  # of the last delivered frame, at its delivery
    since_last_frame_s: float


class Camera:
    def __init__(self, name: str, number: int, address: Address) -> None:
        self.name = name
        self.number = number
        self.address = address
        self.state: CameraState = "stopped"
        self.error: str | None = None
        self.frames = self.delivered = self.drops = self.reconnections = 0
        self.frame_age_s = 0.0
        self.last_frame = time.monotonic()

    def status(self) -> CameraStatus:
        counts = self.frames, self.delivered, self.drops, self.reconnections
        since_s = max(0.0, time.monotonic() - self.last_frame)
        return CameraStatus(self.state, self.error, *counts, self.frame_age_s, since_s)


class CameraLane(Lane):
    """Frames of one connection, and of one size."""

    def __init__(self, camera: Camera) -> None:
        super().__init__(camera.name)
        self.camera = camera


@dataclass(frozen=True)
class ReadingSettings:
    stream: StreamSettings
    fps: float | None
    loop: bool
    max_backoff_s: float
    window: int = 1
    step: int = 1


class CameraReader:
    """Hands each clip to `post`, on a thread of its own. A fault in a file ends it; all else is tried again."""

    def __init__(
        self,
        camera: Camera,
        settings: ReadingSettings,
        post: Callable[[CameraLane, list[LiveFrame]], None],
        on_end: Callable[[], None],
    ) -> None:
        self.camera = camera
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name=f"streamflow-camera-{camera.number}", daemon=True)
        self.decoding_s = 0.0
        self._settings = settings
        self._post = post
        self._on_end = on_end
        self._live_since: float | None = None  # in this attempt
        self._was_live = False
        self._state_lock = threading.Lock()

    def start(self) -> None:
        self._enter("connecting")
        self.thread.start()

    def stop(self) -> None:
        with self._state_lock:
            if not self.stopping.is_set() and self.camera.state not in ("ended", "failed"):
                self.camera.state = "stopped"
            self.stopping.set()

    def _enter(self, state: CameraState, error: str | None = None) -> None:
        with self._state_lock:
            if not self.stopping.is_set():  # the camera may belong to the next run by now
                self.camera.state, self.camera.error = state, error

    def _run(self) -> None:
        camera, failures = self.camera, 0
        while True:
            cause = self._attempt()
            if self.stopping.is_set():
                return
            if cause is None and self._settings.loop:
                continue
            if cause is None or camera.address.kind == "file":
                break
            steady = self._live_since is not None and time.monotonic() - self._live_since > _STEADY_S
            failures = 1 if steady else failures + 1
            # A camera that is away for a night should not fill the log.
            level = logging.DEBUG if cause == camera.error else logging.WARNING
            _log.log(level, "Camera %r is down, and will be tried again: %s", camera.name, cause)
            self._enter("reconnecting", cause)
            if self.stopping.wait(backoff_s(failures, self._settings.max_backoff_s)):
                return
        if cause is not None:
            _log.error("Camera %r has failed: %s", camera.name, cause)
        self._enter("ended" if cause is None else "failed", cause)
        self._on_end()

    def _attempt(self) -> str | None:
        """Read one connection to its end, and return what went wrong."""
        self._live_since = None
        try:
            self._read()
        except VideoError as error:
            return error.cause
        except Exception as error:  # its text may quote the URL
            return f"reading it raised {type(error).__name__}."
        return None

    def _read(self) -> None:
        camera, settings = self.camera, self._settings
        thinner = Thinner(settings.fps) if settings.fps else None
        recent: deque[LiveFrame] = deque(maxlen=settings.window)
        lane, size, to_go = CameraLane(camera), None, settings.window
        with contextlib.closing(read_live(camera.address, settings.stream, self.stopping)) as frames:
            for frame in frames:
                camera.frames += 1
                camera.last_frame = frame.arrival
                self.decoding_s += frame.decoding_s
                if self._live_since is None:
                    self._come_up()
                if thinner is not None and not thinner.keeps(frame.time_s):
                    continue
                if size != (size := (frame.picture.height, frame.picture.width)):
                    lane, to_go = CameraLane(camera), settings.window  # a tracker's old coordinates mean nothing now
                recent.append(frame)
                if not (to_go := to_go - 1):
                    to_go = settings.step
                    self._post(lane, list(recent))

    def _come_up(self) -> None:
        camera = self.camera
        if camera.state != "live":
            camera.reconnections += self._was_live
            _log.info("Camera %r is live", camera.name)
            self._enter("live")
        self._live_since, self._was_live = time.monotonic(), True
