"""One camera: what is known of it, and the thread that reads it and connects again."""

import contextlib
import logging
import threading
import time
from typing import Literal, Protocol

from streamflow.errors import VideoError
from streamflow.sources.live.options import ReadingSettings
from streamflow.video.live.address import Address
from streamflow.video.live.history import PacketHistory
from streamflow.video.live.stream import LiveFrame, LiveStream
from streamflow.video.live.timing import backoff_s

CameraState = Literal["stopped", "connecting", "live", "reconnecting", "ended", "failed"]

_STEADY_S = 3.0  # a connection that lasted this long starts the back-off anew

_log = logging.getLogger("streamflow")


class Camera:
    """What all branches share."""

    def __init__(
        self, name: str, number: int, address: Address, settings: ReadingSettings, fps: dict[int, float | None]
    ) -> None:
        self.name = name
        self.number = number
        self.address = address
        self.settings = settings
        self.fps = fps  # by the number of the branch, where it is not that branch's own
        self.state: CameraState = "stopped"
        self.error: str | None = None
        self.has_connected = False  # in this run
        self.frames = self.reconnections = 0
        self.last_frame = time.monotonic()


class Listener(Protocol):
    """A branch's end of a camera. The camera's thread calls it."""

    blocks: bool

    def offer(self, frame: LiveFrame) -> None: ...

    def interrupt(self) -> None:
        """Note that a connection is over, or that no other will follow."""


class CameraReader:
    """Offers each frame to its listeners, on its own thread. A fault in a file ends it; all else is tried again."""

    def __init__(self, camera: Camera) -> None:
        settings = camera.settings
        self.camera = camera
        self.listeners: tuple[Listener, ...] = ()
        self.history = PacketHistory(camera.name, settings.history_s, settings.history_bytes)
        self.stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"streamflow-camera-{camera.number}", daemon=True)
        history = self.history if settings.history_s else None
        self._stream = LiveStream(camera.address, settings.stream, history, self.stopping)
        self._live_since: float | None = None  # in this attempt
        self._state_lock = threading.RLock()

    def listen(self, listener: Listener) -> None:
        # Those that may hold the thread up come last, so that the others have had the frame by then.
        self.listeners = tuple(sorted((*self.listeners, listener), key=lambda each: each.blocks))

    def leave(self, listener: Listener) -> None:
        self.listeners = tuple(each for each in self.listeners if each is not listener)

    def start(self) -> None:
        self.camera.has_connected = False
        self._enter("connecting")
        self._thread.start()

    def stop(self) -> None:
        with self._state_lock:
            if not self.stopping.is_set() and self.camera.state not in ("ended", "failed"):
                self.camera.state = "stopped"
            self.stopping.set()
        self.history.close(forget=True)

    def threads(self) -> dict[threading.Thread, str]:
        threads = {clip.thread: f"saving {clip.path}" for clip in self.history.clips()}
        return threads | ({self._thread: f"reading the camera {self.camera.name!r}"} if self._thread.is_alive() else {})

    def _enter(self, state: CameraState, error: str | None = None) -> None:
        with self._state_lock:
            if not self.stopping.is_set():  # the camera may belong to the next run by now
                self.camera.state, self.camera.error = state, error
                self.camera.has_connected |= state == "live"

    def _run(self) -> None:
        camera, failures = self.camera, 0
        while True:
            cause = self._attempt()
            if self.stopping.is_set():
                return
            self._interrupt_listeners()
            if cause is None and camera.settings.loop:
                continue
            if cause is None or camera.address.kind == "file":
                break
            steady = self._live_since is not None and time.monotonic() - self._live_since > _STEADY_S
            failures = 1 if steady else failures + 1
            # A camera that is away for a night should not fill the log.
            level = logging.DEBUG if cause == camera.error else logging.WARNING
            _log.log(level, "Camera %r is down, and will be tried again: %s", camera.name, cause)
            self._enter("reconnecting" if camera.has_connected else "connecting", cause)
            if self.stopping.wait(backoff_s(failures, camera.settings.max_backoff_s)):
                return
        if cause is not None:
            _log.error("Camera %r has failed: %s", camera.name, cause)
        self.history.close(forget=False)
        self._enter("ended" if cause is None else "failed", cause)
        self._interrupt_listeners()

    def _interrupt_listeners(self) -> None:
        for listener in self.listeners:
            listener.interrupt()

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
        camera = self.camera
        with contextlib.closing(self._stream.read()) as frames:
            for frame in frames:
                camera.frames += 1
                camera.last_frame = frame.arrival
                if self._live_since is None:
                    self._come_up()
                for listener in self.listeners:
                    listener.offer(frame)

    def _come_up(self) -> None:
        camera = self.camera
        if camera.state != "live":
            camera.reconnections += camera.has_connected
            _log.info("Camera %r is live", camera.name)
            self._enter("live")
        self._live_since = time.monotonic()
