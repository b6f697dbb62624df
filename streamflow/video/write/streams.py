"""Streams to RTSP and RTMP servers. Each has a queue and a thread, so that no server can hold up the pipeline."""

import contextlib
import logging
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from streamflow.errors import UsageError
from streamflow.video.live.timing import backoff_s
from streamflow.video.write import sending
from streamflow.video.write.encoder import CLOCK, USUAL_RATE, EncodedFrame
from streamflow.video.write.target import shown_stream

_MOST_BEHIND = 5 * CLOCK  # then a camera's frames are given up
_MOST_AHEAD = CLOCK // 2  # then a recording waits
_LINGER_S = 5.0  # for a camera to come back, before its viewers are cut off
_MAX_BACKOFF_S = 5.0
_STEADY_S = 3.0
_CATCH_UP_S = 0.5
_CLOSE_S = 1.0

_log = logging.getLogger("streamflow")


class _SendingProcess:
    def __init__(self, url: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", sending.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,
        )
        self._greeting = pickle.dumps(url)  # not on the command line, where all users could read its password

    def send(self, frame: EncodedFrame) -> str | None:
        """Return why the frame wasn't sent, which is empty if it was, or None if the process has ended."""
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            self._process.stdin.write(self._greeting + pickle.dumps(frame))
            self._process.stdin.flush()
        except OSError:
            return None
        self._greeting = b""
        return answer.decode(errors="replace").strip() if (answer := self._process.stdout.readline()) else None

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.communicate(timeout=_CLOSE_S)
        self.kill()
        with contextlib.suppress(OSError), self._process:  # closes the pipes, and waits
            pass


class OutgoingStream:
    """One URL. It outlasts a camera's connection or a video, and its clock goes on from one to the next."""

    def __init__(self, url: str, *, paced: bool, count_unsent: Callable[[int], None]) -> None:
        self.name = shown_stream(url)
        self.subject: str | None = None  # whose frames it takes now
        self._url = url
        self._paced = paced
        self._count_unsent = count_unsent
        self._changed = threading.Condition()
        self._queue: deque[EncodedFrame] = deque()
        self._thread: threading.Thread | None = None
        self._process: _SendingProcess | None = None
        self._stopping = self._sending = False
        self._needs_keyframe = True
        self._offset: int | None = None
        self._began = -math.inf  # when tick 0 was due
        self._last_tick, self._last_put = 0, time.monotonic()
        self._cause, self._failures, self._retry_at, self._up_since = "", 0, 0.0, time.monotonic()

    @property
    def unused(self) -> bool:
        return self.subject is None and self._thread is None

    def add(self, frames: list[EncodedFrame]) -> None:
        with self._changed:
            for frame in frames:
                if self._offset is None:
                    away = 0 if self._paced else round((time.monotonic() - self._last_put) * CLOCK)
                    self._offset = self._last_tick + max(away, CLOCK // USUAL_RATE) - frame.tick
                self._last_tick = frame.tick + self._offset
                if self._paced:
                    self._changed.wait_for(lambda: self._stopping or self._waiting_ticks() <= _MOST_AHEAD)
                elif self._waiting_ticks() > _MOST_BEHIND and len(self._queue) > 1:
                    self._report("it takes them too slowly, or doesn't answer")
                    self._give_up_queue()
                self._queue.append(frame._replace(tick=self._last_tick))
                self._last_put = time.monotonic()
                if self._thread is None:
                    self._thread = threading.Thread(target=self._run, name="streamflow-stream", daemon=True)
                    self._thread.start()
                self._changed.notify_all()

    def close(self) -> None:
        """End one camera's or video's turn. The last frames of a recording are waited for."""
        with self._changed:
            self._changed.wait_for(lambda: not self._paced or self._stopping or not (self._queue or self._sending))
            self.subject = self._offset = None
            self._changed.notify_all()

    def hurry(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def finish(self, deadline: float) -> None:
        """Send what is waiting until `deadline`, and then end the thread and the process."""
        with self._changed:
            self.subject, thread = None, self._thread
        self.hurry()
        if thread is None or thread is threading.current_thread():
            return
        thread.join(max(0.0, deadline - time.monotonic()))
        with self._changed:
            if self._queue or self._sending:
                self._report("the pipeline stopped before the server took the last ones")
            self._give_up_queue()
            self._retry_at = math.inf
        while thread.is_alive() and time.monotonic() < deadline + 3 * _CLOSE_S:
            if (process := self._process) is not None:
                process.kill()
            thread.join(0.05)

    def _waiting_ticks(self) -> int:
        return self._last_tick - self._queue[0].tick if self._queue else 0

    def _give_up_queue(self) -> None:
        self._count_unsent(len(self._queue))
        self._queue.clear()
        self._needs_keyframe = True

    def _run(self) -> None:
        try:
            self._send_until_idle()
        except BaseException:
            self.hurry()  # or the pipeline would wait for this thread for ever
            raise

    def _send_until_idle(self) -> None:
        while True:
            while (frame := self._next_frame()) is not None:
                self._send(frame)
            self._end_process()
            with self._changed:
                self._needs_keyframe = True
                if not self._queue:
                    self._thread = None
                    return

    def _next_frame(self) -> EncodedFrame | None:
        with self._changed:
            self._sending = False
            while True:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue or self.subject is None)
                if not self._changed.wait_for(lambda: self._queue or self._stopping, _LINGER_S) or not self._queue:
                    return None
                if self._paced:
                    time_s, now = self._queue[0].tick / CLOCK, time.monotonic()
                    if now - self._began - time_s > _CATCH_UP_S:  # after a hold-up it goes on from there
                        self._began = now - time_s
                    self._changed.wait_for(lambda: self._stopping, self._began + time_s - now)
                    if not self._queue:
                        continue
                frame = self._queue.popleft()
                if not self._needs_keyframe or (frame.is_keyframe and time.monotonic() >= self._retry_at):
                    self._needs_keyframe, self._sending = False, True
                    return frame
                self._count_unsent(1)

    def _send(self, frame: EncodedFrame) -> None:
        try:
            self._process = self._process or _SendingProcess(self._url)
            cause = self._process.send(frame)
        except OSError as error:
            cause = f"no process to send them can start: {error.strerror}"
        if cause is None:
            self._end_process()
            cause = f"no answer within {2 * sending.TIMEOUT_S} s"
        with self._changed:
            now = time.monotonic()
            if cause:
                self._count_unsent(1)
                self._failures += 1
                self._needs_keyframe, self._up_since = True, math.inf
                if self._retry_at != math.inf:
                    self._retry_at = now + backoff_s(self._failures, _MAX_BACKOFF_S)
                    self._report(cause)
                if not self._paced and (newest := self._newest_keyframe()):  # what has waited is stale
                    self._count_unsent(newest)
                    for _ in range(newest):
                        self._queue.popleft()
            elif self._up_since > now:
                self._up_since = now
            elif self._cause and now - self._up_since > _STEADY_S:
                self._cause, self._failures = "", 0
                _log.info("%s takes frames again", self.name)

    def _newest_keyframe(self) -> int:
        return max((at for at, frame in enumerate(self._queue) if frame.is_keyframe), default=0)

    def _report(self, cause: str) -> None:
        # A server that is away for a night should not fill the log.
        level = logging.DEBUG if self._cause else logging.WARNING
        self._cause, self._up_since = cause, math.inf
        _log.log(level, "Frames for %s are lost until it is reached again: %s", self.name, cause)

    def _end_process(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None


class OutgoingStreams:
    """The streams of one stage, in one run. `paced` plays frames in real time, as a camera's come by themselves."""

    def __init__(self, *, paced: bool, count_unsent: Callable[[int], None]) -> None:
        self._paced = paced
        self._count_unsent = count_unsent
        self._streams: dict[str, OutgoingStream] = {}
        self._stopping = False
        self._lock = threading.RLock()

    def take(self, url: str, subject: str) -> OutgoingStream:
        with self._lock:
            self._streams = {own: stream for own, stream in self._streams.items() if not stream.unused}
            if url not in self._streams:
                self._streams[url] = OutgoingStream(url, paced=self._paced, count_unsent=self._count_unsent)
            stream = self._streams[url]
            if stream.subject is not None:
                raise UsageError(
                    f"{stream.subject!r} and {subject!r} would both be sent to {stream.name}: "
                    "put {camera} or {video} in the URL"
                )
            stream.subject = subject
            if self._stopping:
                stream.hurry()
            return stream

    def hurry(self) -> None:
        """Let nothing wait for a server or for its time any longer."""
        with self._lock:
            self._stopping = True
            for stream in self._streams.values():
                stream.hurry()

    def close(self) -> None:
        self.hurry()
        deadline = time.monotonic() + _CLOSE_S
        for stream in list(self._streams.values()):
            stream.finish(deadline)
