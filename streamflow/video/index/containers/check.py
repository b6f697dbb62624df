"""A demuxer skips what it can't parse and tells only FFmpeg's log, which belongs to the whole process."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import pairwise

import av
import numpy as np
from numpy.typing import NDArray

from streamflow.video.index.containers import asf, chunked, matroska, mp4, mpeg
from streamflow.video.index.containers.walk import FileBytes, StreamNumbers, StructureError, Walk
from streamflow.video.index.model import Margins
from streamflow.video.io.container import Container
from streamflow.video.io.storage import Storage

_WALKS: dict[str, Callable[[FileBytes, StreamNumbers], Walk]] = {
    "mov": mp4.walk,
    "matroska": matroska.walk,
    "avi": chunked.avi,
    "flv": chunked.flv,
    "ogg": chunked.ogg,
    "mpegts": mpeg.transport_stream,
    "mpeg": mpeg.program_stream,
    "asf": asf.walk,
    "mxf": chunked.mxf,
    "ivf": chunked.ivf,
    "nut": chunked.nut,
    "gif": chunked.gif,
    **dict.fromkeys(("h264", "hevc", "mpegvideo", "m4v"), mpeg.bare_stream),
}
_MARGINS = {"mov": mp4.margins, "matroska": matroska.margins}
_MOST_OVERHEAD = 48  # bytes between two packets
_NEAR = 4  # packets


class StructureCheck:
    """Walks a container's structure just behind the demuxer, so that a remote file is fetched only once."""

    def __init__(self, storage: Storage, format: str, stream: StreamNumbers) -> None:
        self.fault: str | None = None
        self.video_packets = 0  # at least so many are in the file; known at the end
        self._walk = _WALKS[format](FileBytes(storage), stream) if format in _WALKS else None
        self._reached = 0
        self._storage = storage
        self._walks_all = format in _WALKS and format != "nut"

    def go_to(self, offset: float) -> None:
        try:
            while self._walk and self._reached < offset:
                self._reached = next(self._walk)
        except StopIteration as end:
            self._walk, self.video_packets = None, end.value
        except StructureError as error:
            self._walk, self.fault = None, str(error)

    def skipped_bytes(self, offsets: Sequence[int], stamps: NDArray[np.float64]) -> bool:
        """Where no walk would show it, return whether the clock jumps at bytes that are in no stream's packets."""
        if self._walks_all or len(steps := np.diff(np.sort(stamps))) < 2:
            return False
        if not len(jumps := np.flatnonzero(steps > 1.5 * np.median(steps))):
            return False
        spans = []
        with closing(Container(self._storage)) as demuxer, suppress(av.FFmpegError):
            for packet in demuxer.container.demux():
                if packet.pos is not None:
                    spans.append((packet.pos, packet.pos + packet.size))
        holes = [end for (_, end), (start, _) in pairwise(sorted(spans)) if start - end > _MOST_OVERHEAD]
        before_holes = np.searchsorted(offsets, holes)
        return bool((jumps.searchsorted(before_holes - _NEAR) < jumps.searchsorted(before_holes + _NEAR)).any())


def container_margins(storage: Storage, format: str, track_id: int) -> Margins | None:
    """Return what the container says to cut off each frame."""
    return _MARGINS[format](FileBytes(storage), track_id) if format in _MARGINS else None
