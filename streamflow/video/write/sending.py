"""The program that sends one stream to a server.

PyAV keeps the GIL while it connects or hangs up, so in the pipeline's own process a silent server would stop every
thread. This file is run by its path, and imports nothing of the package, so that it starts quickly.

Its input is a line with the URL, and then frames. It answers each frame with a line: empty, or why it wasn't sent.
"""

import contextlib
import faulthandler
import signal
import struct
import sys
import time
from fractions import Fraction
from typing import Any

import av

HEADER = struct.Struct("<IqHH?")  # the frame's bytes, tick, height, width, and whether it is a keyframe
TIMEOUT_S = 5

_CLOCK = Fraction(1, 90_000)
_OPTIONS = {  # by scheme. To RTMP, `timeout` would mean that we are the server
    "rtsp": {"rtsp_transport": "tcp", "timeout": str(TIMEOUT_S * 10**6)},
    "rtmp": {"rw_timeout": str(TIMEOUT_S * 10**6), "flvflags": "no_duration_filesize", "flush_packets": "1"},
}


class _ServerConnection:
    def __init__(self, url: str) -> None:
        self._url = url
        self._container: Any = None
        self._size = 0, 0

    def send(self, data: bytes, tick: int, height: int, width: int, is_keyframe: bool) -> None:
        if self._container is None or self._size != (height, width):
            self.close()
            scheme = self._url.partition(":")[0]
            format = "flv" if scheme == "rtmp" else "rtsp"
            self._container = av.open(self._url, "w", format=format, container_options=_OPTIONS[scheme])
            self._stream = self._container.add_mux_stream("h264", height=height, width=width)
            self._size, self._first_tick = (height, width), tick
        packet = av.Packet(data)
        packet.stream, packet.time_base, packet.is_keyframe = self._stream, _CLOCK, is_keyframe
        packet.pts = packet.dts = tick - self._first_tick
        self._container.mux(packet)

    def close(self) -> None:
        container, self._container = self._container, None
        if container is not None:
            with contextlib.suppress(av.FFmpegError):
                container.close()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then closes the input
    source = sys.stdin.buffer
    connection = _ServerConnection(source.readline().decode().strip())
    while len(header := source.read(HEADER.size)) == HEADER.size:
        count, *details = HEADER.unpack(header)
        data, cause, began = source.read(count), "", time.monotonic()
        # This ends the process without the GIL, wherever FFmpeg waits past its own time-out.
        faulthandler.dump_traceback_later(2 * TIMEOUT_S, exit=True)
        try:
            connection.send(data, *details)
        except av.FFmpegError as error:
            cause = error.strerror or "an unknown error"  # the rest of its text holds the URL
            if time.monotonic() - began >= TIMEOUT_S:  # which RTSP calls invalid data
                cause = f"no answer within {TIMEOUT_S} s"
            connection.close()
        faulthandler.cancel_dump_traceback_later()
        print(cause, flush=True)
    faulthandler.dump_traceback_later(TIMEOUT_S, exit=True)
    connection.close()


if __name__ == "__main__":
    main()
