"""One camera: what is known of it, and the thread that reads it and connects again."""

import logging
import threading
import time
from typing import Literal, Protocol

from streamflow.errors import VideoError
from streamflow.sources.live.options import ReadingSettings
from streamflow.video.live.address import Address
from streamflow.video.live.connection import Connector
from streamflow.video.live.network.interrupt import Interrupter
from streamflow.video.live.pictures import LiveFrame, Stillness
from streamflow.video.live.recording.event_clip import EventClip
from streamflow.video.live.recording.history import PacketHistory
from streamflow.video.live.recording.writer import WritingCounts
from streamflow.video.live.stream import LiveStream
from streamflow.video.live.timing import backoff_s

CameraState = Literal["stopped", "connecting", "live", "reconnecting", "ended", "failed"]

_STEADY_S = 3.0  # a connection that lasted this long starts the back-off anew
_SNAPSHOT_FPS = 5.0  # where no `fps` says how often to ask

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
        self.frames = self.received = self.reconnections = 0
        self.last_frame = time.monotonic()
        self.still_s = 0.0
        self.writing = WritingCounts()
        self._up: tuple[float, float | None] = 0.0, None  # the seconds so far, and since when it is live

    @property
    def up_s(self) -> float:
        seconds, since = self._up
        return seconds if since is None else seconds + time.monotonic() - since

    def enter(self, state: CameraState, error: str | None) -> None:
        self._up = self.up_s, time.monotonic() if state == "live" else None
        self.state, self.error, self.still_s = state, error, 0.0
        self.has_connected |= state == "live"


class Listener(Protocol):
    """A branch's end of a camera. The camera's threads call it."""

    blocks: bool
    keeps_latest: bool
    fps: float | None

    def offer(self, frame: LiveFrame) -> None: ...

    def miss(self) -> None:
        """Count a frame that could not be decoded in time."""

    def interrupt(self) -> None:
        """Note that a connection is over, or that no other will follow."""


class CameraReader:
    """Offers each frame to its listeners, on its own thread. A fault in a file ends it; all else is tried again."""

    def __init__(self, camera: Camera) -> None:
        settings, name = camera.settings, f"streamflow-camera-{camera.number}"
        self.camera = camera
        self.listeners: tuple[Listener, ...] = ()
        self.wants_pictures = self.wants_only_latest = False
        self.history = PacketHistory(
            camera.name, settings.history_s, settings.history_bytes, camera.writing, realtime=settings.stream.realtime
        )
        self._stop = Interrupter()
        self._is_retired = False  # the camera may belong to the next run by now
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        connector = Connector(camera.address, settings.stream, self._stop, self._snapshot_fps)
        self._stream = LiveStream(connector, self.history, self, f"{name}-decoder")
        self._stillness = Stillness()
        self._live_since: float | None = None  # in this attempt
        self._state_lock = threading.RLock()

    def listen(self, listener: Listener) -> None:
        self._serve([*self.listeners, listener])

    def leave(self, listener: Listener) -> None:
        self._serve([each for each in self.listeners if each is not listener])

    def start(self) -> None:
        self.camera.has_connected = False
        self._enter("connecting")
        self._thread.start()

    def stop(self) -> None:
        """Disconnect, once its recorders, which have been told to stop, have their last frames."""
        with self._state_lock:
            if self.camera.state not in ("ended", "failed"):
                self._enter("stopped", self.camera.error)
            self._is_retired = True
        unfinished = [recorder for recorder in self.history.recorders if not recorder.done.done()]
        if unfinished:
            unfinished[0].done.add_done_callback(lambda _: self.stop())
        else:
            self._stop.set()
            self.history.close(forget=True)

    def threads(self) -> dict[threading.Thread, str]:
        """Return those that still run, apart from a recording's."""
        threads = {each.thread: each.label for each in self.history.writers if isinstance(each, EventClip)}
        threads[self._thread] = f"reading the camera {self.camera.name!r}"
        return {thread: label for thread, label in threads.items() if thread.is_alive()}

    @property
    def is_disconnecting(self) -> bool:
        return self._stop.is_set()

    def note_packet(self, now: float, *, missed: bool) -> None:
        self.camera.received += 1
        self.camera.last_frame = now
        if self._live_since is None and not (self.wants_pictures and self._stream.decodes_as_it_reads):
            self._come_up()
        for listener in self.listeners if missed else ():
            listener.miss()

    def offer(self, frame: LiveFrame) -> None:
        camera = self.camera
        camera.frames += 1
        if self._live_since is None and self._stream.decodes_as_it_reads:
            self._come_up()
        if frame.picture.frame.key_frame:
            camera.still_s = self._stillness.after(frame)
        for listener in self.listeners:
            listener.offer(frame)

    def interrupt(self) -> None:
        for listener in self.listeners:
            listener.interrupt()

    def _serve(self, listeners: list[Listener]) -> None:
        # Those that may hold the thread up come last, so that the others have had the frame by then.
        self.listeners = tuple(sorted(listeners, key=lambda each: each.blocks))
        self.wants_pictures, self.wants_only_latest = bool(listeners), all(each.keeps_latest for each in listeners)

    def _snapshot_fps(self) -> float:
        return max((listener.fps or _SNAPSHOT_FPS for listener in self.listeners), default=_SNAPSHOT_FPS)

    def _enter(self, state: CameraState, error: str | None = None) -> None:
        with self._state_lock:
            if not self._is_retired:
                self.camera.enter(state, error)

    def _run(self) -> None:
        try:
            cause = self._keep_connected()
            self.history.close(forget=False)
        finally:
            self._stream.finish()
        if cause is not None and not self._stop.is_set():
            _log.error("Camera %r has failed: %s", self.camera.name, cause)
        self._enter("ended" if cause is None else "failed", cause)
        self.interrupt()

    def _keep_connected(self) -> str | None:
        """Return why a file has failed, if it has."""
        camera, failures = self.camera, 0
        while not self._stop.is_set():
            cause = self._attempt()
            if cause is None and camera.settings.loop:
                continue
            if cause is None or camera.address.kind == "file" or self._stop.is_set():
                return cause
            self.history.note_outage()
            steady = self._live_since is not None and time.monotonic() - self._live_since > _STEADY_S
            failures = 1 if steady else failures + 1
            # A camera that is away for a night should not fill the log.
            level = logging.DEBUG if cause == camera.error else logging.WARNING
            _log.log(level, "Camera %r is down, and will be tried again: %s", camera.name, cause)
            self._enter("reconnecting" if camera.has_connected else "connecting", cause)
            self._stop.wait(backoff_s(failures, camera.settings.max_backoff_s))
        return None

    def _attempt(self) -> str | None:
        """Read one connection to its end, and return what went wrong."""
        self._live_since = None
        try:
            self._stream.read()
        except VideoError as error:
            return error.cause
        except Exception as error:  # its text may quote the URL
            return f"reading it raised {type(error).__name__}."
        return None

    def _come_up(self) -> None:
        camera = self.camera
        if camera.state != "live" and not self._is_retired:
            camera.reconnections += camera.has_connected
            _log.info("Camera %r is live", camera.name)
            self._enter("live")
        self._live_since = time.monotonic()
