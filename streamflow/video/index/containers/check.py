"""A demuxer skips what it can't parse and tells only FFmpeg's log, which belongs to the whole process."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import pairwise

import av
import numpy as np
from numpy.typing import NDArray

from streamflow.video.index.containers import asf, chunked, matroska, mp4, mpeg
from streamflow.video.index.containers.walk import FileBytes, StreamNumbers, StructureError, Walk
from streamflow.video.index.model import Margins
from streamflow.video.io.container import Container, Demuxer
from streamflow.video.io.frame_folder import FrameFolder
from streamflow.video.io.inputs import VideoInput, open_storage
from streamflow.video.io.storage import Storage
from streamflow.video.pixels.picture import Orientation

Walker = Callable[[FileBytes, StreamNumbers], Walk]

# Nothing else tells that these have lost frames, so every first open walks them.
_WALKS: dict[str, Walker] = {
    "mov": mp4.walk,
    "matroska": matroska.walk,
    "avi": chunked.avi,
    "flv": chunked.flv,
    "ogg": chunked.ogg,
    "mpegts": mpeg.transport_stream,
    "mpeg": mpeg.program_stream,
    "gif": chunked.gif,
    **dict.fromkeys(("h264", "hevc", "mpegvideo", "m4v"), mpeg.bare_stream),
}
# These state their length, and are walked only if they fall short of it or state none.
_RARE_WALKS: dict[str, Walker] = {"asf": asf.walk, "mxf": chunked.mxf, "ivf": chunked.ivf, "nut": chunked.nut}
_WITH_GEOMETRY = {"mov": mp4, "matroska": matroska}
_MOST_OVERHEAD = 48  # bytes between two packets
_NEAR = 4  # packets


class StructureCheck:
    """Walks a container's structure just behind the demuxer, so that a remote file is fetched only once."""

    def __init__(self, file: FileBytes, format: str, stream: StreamNumbers, *, rare: bool = False) -> None:
        walks = _RARE_WALKS if rare else _WALKS
        self.fault: str | None = None
        self.video_packets = 0  # at least so many are in the file; known at the end
        self._walk = walks[format](file, stream) if format in walks else None
        self.walks = format in walks
        self._reached = 0
        self._walks_all = format in (_WALKS | _RARE_WALKS) and format != "nut"

    def go_to(self, offset: float) -> None:
        try:
            while self._walk and self._reached < offset:
                self._reached = next(self._walk)
        except StopIteration as end:
            self._walk, self.video_packets = None, end.value
        except StructureError as error:
            self._walk, self.fault = None, str(error)

    def skipped_bytes(self, storage: Storage, offsets: Sequence[int], stamps: NDArray[np.float64]) -> bool:
        """Where no walk would show it, return whether the clock jumps at bytes that are in no stream's packets."""
        if self._walks_all or len(steps := np.diff(np.sort(stamps))) < 2:
            return False
        if not len(jumps := np.flatnonzero(steps > 1.5 * np.median(steps))):
            return False
        spans = []
        with closing(Container(storage)) as demuxer, suppress(av.FFmpegError):
            for packet in demuxer.container.demux():
                if packet.pos is not None:
                    spans.append((packet.pos, packet.pos + packet.size))
        holes = [end for (_, end), (start, _) in pairwise(sorted(spans)) if start - end > _MOST_OVERHEAD]
        before_holes = np.searchsorted(offsets, holes)
        return bool((jumps.searchsorted(before_holes - _NEAR) < jumps.searchsorted(before_holes + _NEAR)).any())


def structure_fault(source: VideoInput) -> str | None:
    """Return what is wrong with the structure of a rare container, which opening it looks into only on suspicion."""
    with closing(open_storage(source)) as storage:
        if isinstance(storage, FrameFolder) or storage.read(4, 4) == b"ftyp":
            return None
        with closing(Demuxer(storage)) as demuxer:
            return rare_check(storage, demuxer).fault


def rare_check(storage: Storage, demuxer: Demuxer) -> StructureCheck:
    numbers = StreamNumbers(demuxer.stream.index, demuxer.stream.id)
    structure = StructureCheck(FileBytes(storage), demuxer.format, numbers, rare=True)
    structure.go_to(math.inf)
    return structure


def container_margins(file: FileBytes, format: str, track_id: int) -> Margins | None:
    """Return what the container says to cut off each frame."""
    return _WITH_GEOMETRY[format].margins(file, track_id) if format in _WITH_GEOMETRY else None


def container_orientation(file: FileBytes, format: str, track_id: int) -> Orientation | None:
    """Return how the container says to turn each frame, or None if only a decoded one can tell."""
    return _WITH_GEOMETRY[format].orientation(file, track_id) if format in _WITH_GEOMETRY else None
