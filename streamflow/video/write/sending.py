"""The program that sends one stream to a server.

PyAV keeps the GIL while it connects or hangs up, so in the pipeline's own process a silent server would stop every
thread.

Its input is the URL, and then frames, each pickled. It answers each frame with a line: empty, or why it wasn't sent.
"""

import contextlib
import faulthandler
import io
import pickle
import signal
import sys
import time
from typing import cast

import av

from streamflow.video.write.encoder import EncodedFrame
from streamflow.video.write.muxer import Muxer

TIMEOUT_S = 5

_OPTIONS = {  # by scheme. To RTMP, `timeout` would mean that we are the server
    "rtsp": {"rtsp_transport": "tcp", "timeout": str(TIMEOUT_S * 10**6)},
    "rtmp": {"rw_timeout": str(TIMEOUT_S * 10**6), "flvflags": "no_duration_filesize", "flush_packets": "1"},
}


class _ServerConnection:
    def __init__(self, url: str) -> None:
        self._url = url
        self._muxer: Muxer | None = None
        self._form: object = None

    def send(self, frame: EncodedFrame) -> None:
        form = frame.size, frame.sound and (frame.sound.rate, len(frame.sound.samples))
        if self._muxer is None or self._form != form:
            self.close()
            scheme = self._url.partition(":")[0]
            format = "flv" if scheme == "rtmp" else "rtsp"
            container = av.open(self._url, "w", format=format, container_options=_OPTIONS[scheme])
            self._muxer, self._form = Muxer(container, frame), form
        self._muxer.add(frame)

    def close(self) -> None:
        muxer, self._muxer = self._muxer, None
        if muxer is not None:
            with contextlib.suppress(av.FFmpegError):
                muxer.close()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then closes the input
    source = cast(io.BufferedReader, sys.stdin.buffer)
    connection = _ServerConnection(pickle.load(source))
    while source.peek(1):
        frame, cause, began = pickle.load(source), "", time.monotonic()
        # This ends the process without the GIL, wherever FFmpeg waits past its own time-out.
        faulthandler.dump_traceback_later(2 * TIMEOUT_S, exit=True)
        try:
            connection.send(frame)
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
