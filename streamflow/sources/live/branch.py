"""One way to take the cameras' frames: its rate, what it drops, and what it has counted."""

import time
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from streamflow.errors import UsageError, check_choice, check_count
from streamflow.sources.live.camera import Camera, CameraState
from streamflow.sources.live.options import check_fps

WhenFull = Literal["latest", "drop_oldest", "block"]

_BUFFER = 8
_PLACES_PER_WORKER = 4  # for "drop_oldest": as many as a stage lets wait, so that one slow call idles no other worker


@dataclass(frozen=True)
class CameraStatus:
    """A reading of one camera, for one branch. Its counts go on from run to run.

    Attributes:
        state: "stopped" while nothing reads it, "connecting" until its first frame, "live", "reconnecting" once it is
            lost or silent, "ended" when a recording has played to its end, or "failed" for a file that can't be read.
        error: Why it is not live.
        frames: Frames that were decoded.
        delivered: Clips that reached the consumer. Each counts once, whatever `flat_map` makes of it.
        drops: Clips that the pipeline was too slow for, or had not taken when it stopped.
        reconnections: Times that it came back.
        frame_age_s: The time from the capture of the last delivered frame to its delivery. It includes the time in the
            server's and the system's buffers, where a slow "block" consumer leaves most of its backlog.
        since_last_frame_s: Seconds since a frame last came.
        offered: Clips that were left after `fps` and `window`. The share that is dropped is `drops / offered`.
        lag_s: `frame_age_s`, or the age of the oldest frame that waits or is under way if that is more. So it goes
            on rising while a stage or the consumer hangs.
        held_s: Seconds for which a full "block" buffer has kept the camera from being decoded.
        received: Frames that came, whether or not they were decoded.
        up_s: Seconds for which it has been live.
        still_s: Seconds for which its keyframes have been exactly alike, as those of a frozen camera are.
        recording: Whether a `record` covers it. Nothing is written while it is not live.
        recorded_frames: Frames that have gone into recordings.
        lost_frames: Frames that came and are missing from a recording, since the disk was full, slow or broken.
        failed_recordings: Times that a recording began to lose frames.
        recording_error: Why it does so now.
        failed_saves: Event clips that were not saved whole.
    """

    state: CameraState
    error: str | None
    frames: int
    delivered: int
    drops: int
    reconnections: int
    frame_age_s: float
    since_last_frame_s: float
    offered: int = 0
    lag_s: float = 0.0
    held_s: float = 0.0
    received: int = 0
    up_s: float = 0.0
    still_s: float = 0.0
    recording: bool = False
    recorded_frames: int = 0
    lost_frames: int = 0
    failed_recordings: int = 0
    recording_error: str | None = None
    failed_saves: int = 0


class BranchCounts:
    """What one branch has made of one camera."""

    def __init__(self) -> None:
        self.offered = self.delivered = self.drops = 0
        self.frame_age_s = self.held_s = 0.0
        self.held_since: float | None = None
        self.oldest_frame: Callable[[], float] | None = None  # gives when that was taken, during a run


@dataclass(eq=False)
class Branch:
    """`live()` itself is branch 0."""

    number: int
    fps: float | None
    when_full: WhenFull
    buffer: int | None
    under_way: int | None
    realtime: bool
    _counts: weakref.WeakKeyDictionary[Camera, BranchCounts] = field(default_factory=weakref.WeakKeyDictionary)

    def __post_init__(self) -> None:
        check_choice("when_full", self.when_full, get_args(WhenFull))
        self.fps, self.drops = check_fps(self.fps), self.realtime and self.when_full != "block"
        self.keeps_latest = self.drops and self.when_full == "latest"
        if self.keeps_latest and self.buffer is not None:
            raise UsageError(
                'when_full="latest" keeps one frame of each camera: buffer is for "drop_oldest" and "block"'
            )
        if self.under_way is not None and check_count("under_way", self.under_way) and self.when_full == "block":
            raise UsageError('with when_full="block" frames fill the queues: under_way is for the modes that drop')
        self.capacity = (
            1 if self.keeps_latest else check_count("buffer", _BUFFER if self.buffer is None else self.buffer)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Branch, (self.number, self.fps, self.when_full, self.buffer, self.under_way, self.realtime)

    def places(self, workers: int) -> int:
        """Return how many frames or batches may be under way, where the widest stage works on so many at once."""
        return self.under_way or max(1, workers * (1 if self.keeps_latest else _PLACES_PER_WORKER))

    def counts(self, camera: Camera) -> BranchCounts:
        return self._counts.setdefault(camera, BranchCounts())

    def status(self, camera: Camera, *, recording: bool) -> CameraStatus:
        counts = self.counts(camera)
        held_s, held_since, oldest, now = counts.held_s, counts.held_since, counts.oldest_frame, time.monotonic()
        return CameraStatus(
            *(camera.state, camera.error, camera.frames, counts.delivered, counts.drops, camera.reconnections),
            frame_age_s=counts.frame_age_s,
            since_last_frame_s=max(0.0, now - camera.last_frame),
            offered=counts.offered,
            lag_s=max(counts.frame_age_s, now - oldest() if oldest else 0.0),
            held_s=held_s + now - (held_since or now),
            received=camera.received,
            up_s=camera.up_s,
            still_s=camera.still_s,
            recording=recording,
            **vars(camera.writing),
        )

    def figures(self, camera: Camera, *, recording: bool) -> dict[str, Any]:
        figures = asdict(self.status(camera, recording=recording))
        if not figures["delivered"]:
            del figures["frame_age_s"]
        flags = {"up": figures["state"] == "live", "ended": figures["state"] == "ended"}
        flags |= {"has_connected": camera.has_connected, "recording": recording}
        return figures | {name: int(flag) for name, flag in flags.items()} | {"connection": id(camera)}
