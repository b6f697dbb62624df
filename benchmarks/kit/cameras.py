"""Stand-ins for IP cameras: an RTSP server on loopback, and files that are sent to it in real time."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import Any, Self

import av

from streamflow.errors import StreamflowError

_START_S = 20
_RETRY_S = 0.1
_OTHER_LISTENERS = ("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class RtspServer:
    """`mediamtx`, with nothing on but RTSP over TCP on loopback, unless `settings` say more."""

    def __init__(self, program: str, folder: Path, **settings: Any) -> None:
        self.port = free_port()
        self.process: subprocess.Popen[bytes] | None = None
        self._program = program
        self._folder = folder
        self._settings = settings

    def url(self, path: str) -> str:
        return f"rtsp://127.0.0.1:{self.port}/{path}"

    def start(self, **settings: Any) -> None:
        own = {"rtspAddress": f"127.0.0.1:{self.port}", "rtspTransports": ["tcp"], "paths": {"all_others": {}}}
        file, log = (self._folder / f"mediamtx-{self.port}.{ending}" for ending in ("yml", "log"))
        file.write_text(json.dumps(dict.fromkeys(_OTHER_LISTENERS, False) | own | self._settings | settings))
        # Its MTX_ variables would overrule the file, and could open other listeners.
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("MTX_", "RTSP_"))}
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [self._program, file], stdout=output, stderr=output, cwd=self._folder, env=environment
            )
        deadline = time.monotonic() + _START_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
                return
            time.sleep(0.02)
        self.kill()
        raise StreamflowError(f"mediamtx did not start: {log.read_text()[-500:]}")

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Publisher:
    """Sends the packets of `videos`, which have no B-frames, round and round. It connects again as a camera would."""

    def __init__(self, url: str, *videos: Path, rate: float, phase: float = 0.0) -> None:
        self.silent = False  # the connection stays open, but nothing is sent
        self._url = url
        self._videos = videos
        self._interval_s = 1 / rate
        self._phase = phase  # the share of a frame's interval by which it sends later than the clock's tick
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="publisher", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop.is_set():
            with contextlib.suppress(av.FFmpegError):
                self._send()
            self._stop.wait(_RETRY_S)

    def _send(self) -> None:
        options = {"rtsp_transport": "tcp", "timeout": "2000000"}
        with av.open(self._url, "w", format="rtsp", container_options=options) as output:
            with av.open(f"file:{self._videos[0]}") as first:
                stream = output.add_stream_from_template(first.streams.video[0])
            output.start_encoding()
            begin = int(time.monotonic() / self._interval_s) + 1
            ticks = itertools.count(begin)
            for video in itertools.cycle(self._videos):
                with av.open(f"file:{video}") as file:
                    for packet in (each for each in file.demux(video=0) if each.size):
                        tick = next(ticks)
                        if self._stop.wait(max(0.0, (tick + self._phase) * self._interval_s - time.monotonic())):
                            return
                        if not self.silent:
                            packet.pts = packet.dts = round((tick - begin) * self._interval_s / packet.time_base)
                            packet.stream = stream
                            output.mux(packet)
