"""What FFmpeg can fetch but not open by itself: snapshots, loose MJPEG, and HLS behind a certificate."""

import contextlib
import errno
import io
import re
from collections.abc import Callable, Generator, Mapping
from typing import Any, Literal

import av

from streamflow.video.io.container import opening_with

Body = Literal["picture", "pictures", "playlist"]

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG"
_NEXT_JPEG = re.compile(rb"\xff\xd9\s*\xff\xd8\xff")
_HEADER_BYTES = 512  # of a part of a multipart body, at most
_MOST_BYTES = 2**28  # of a picture or a piece of a playlist


class Fetcher:
    """Gets bytes with FFmpeg's own client, so that logins, headers, proxies and time-outs work as for any stream."""

    def __init__(self, options: Mapping[str, str], timeouts_s: tuple[float, float]) -> None:
        self._options = options
        self._timeouts_s = timeouts_s

    def whole(self, url: str, options: Mapping[str, str] | None = None) -> bytes:
        return self._until(url, options or {}, lambda _: False)[0]

    def recognize(self, url: str) -> Body | None:
        def is_no_snapshot(body: bytearray) -> bool:
            if body.startswith(_JPEG):
                return bool(_NEXT_JPEG.search(body))
            return not body.startswith(_PNG) and len(body) > _HEADER_BYTES

        body, has_ended = self._until(url, {}, is_no_snapshot)
        if has_ended and body.startswith((_JPEG, _PNG)):
            return "picture"
        return "playlist" if body.startswith(b"#EXTM3U") else "pictures" if _JPEG in body[:_HEADER_BYTES] else None

    def open_for_playlist(self, url: str, flags: int, options: dict[str, Any]) -> io.BytesIO:
        """FFmpeg doesn't pass `ca_file` on to the files of a playlist, so it is handed each of them."""
        return io.BytesIO(self.whole(url, options))

    def _until(self, url: str, options: Mapping[str, str], enough: Callable[[bytearray], bool]) -> tuple[bytes, bool]:
        body = bytearray()
        with contextlib.closing(self._pieces(url, {**options, **self._options})) as pieces:
            for piece in pieces:
                body += piece
                if len(body) > _MOST_BYTES or enough(body):
                    return bytes(body), False
        return bytes(body), True

    def _pieces(self, url: str, options: dict[str, str]) -> Generator[bytes, None, None]:
        options["raw_packet_size"] = "65536"
        with av.open(url, format="data", timeout=self._timeouts_s, **opening_with(options)) as container:
            try:
                yield from map(bytes, container.demux())
            except av.FFmpegError as error:
                if error.errno != errno.EIO or (container.size or 0) > 0:  # with no length, it ends by hanging up
                    raise
