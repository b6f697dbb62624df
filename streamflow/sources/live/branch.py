"""One way to take the cameras' frames: its rate, what it drops, and what it has counted."""

import time
import weakref
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from streamflow.errors import UsageError, check_choice, check_count
from streamflow.sources.live.camera import Camera, CameraState
from streamflow.sources.live.options import check_fps

WhenFull = Literal["latest", "drop_oldest", "block"]

_BUFFER = 8


@dataclass(frozen=True)
class CameraStatus:
    """A reading of one camera, for one branch. Its counts go on from run to run."""

    state: CameraState
    error: str | None  # why it is not live
    frames: int  # decoded
    delivered: int  # clips that reached the consumer
    drops: int  # clips that a slow consumer missed
    reconnections: int  # times that it came back
    frame_age_s: float  # of the last delivered frame, from its capture to its delivery
    since_last_frame_s: float
    offered: int = 0  # clips, after `fps` and windows
    lag_s: float = 0.0  # `frame_age_s`, or the age of the oldest waiting frame if that is more
    held_s: float = 0.0  # for which a full "block" branch has kept the camera from reading


class BranchCounts:
    """What one branch has made of one camera."""

    def __init__(self) -> None:
        self.offered = self.delivered = self.drops = 0
        self.frame_age_s = self.held_s = 0.0
        self.oldest_waiting: float | None = None  # when it was taken
        self.held_since: float | None = None


class Branch:
    """`live()` itself is branch 0."""

    def __init__(self, number: int, fps: float | None, when_full: WhenFull, buffer: int | None) -> None:
        check_choice("when_full", when_full, get_args(WhenFull))
        if when_full == "latest" and buffer is not None:
            raise UsageError(
                'when_full="latest" keeps one frame of each camera: buffer is for "drop_oldest" and "block"'
            )
        self.number = number
        self.fps = check_fps(fps)
        self.when_full = when_full
        self.drops = when_full != "block"
        self.capacity = 1 if when_full == "latest" else check_count("buffer", _BUFFER if buffer is None else buffer)
        self._counts = weakref.WeakKeyDictionary[Camera, BranchCounts]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Branch, (self.number, self.fps, self.when_full, None if self.when_full == "latest" else self.capacity)

    def counts(self, camera: Camera) -> BranchCounts:
        return self._counts.setdefault(camera, BranchCounts())

    def status(self, camera: Camera) -> CameraStatus:
        counts = self.counts(camera)
        held_s, held_since, oldest, now = counts.held_s, counts.held_since, counts.oldest_waiting, time.monotonic()
        return CameraStatus(
            *(camera.state, camera.error, camera.frames, counts.delivered, counts.drops, camera.reconnections),
            frame_age_s=counts.frame_age_s,
            since_last_frame_s=max(0.0, now - camera.last_frame),
            offered=counts.offered,
            lag_s=max(counts.frame_age_s, now - (oldest or now)),
            held_s=held_s + now - (held_since or now),
        )

    def figures(self, camera: Camera) -> dict[str, float]:
        figures = asdict(self.status(camera))
        state, _ = figures.pop("state"), figures.pop("error")
        if not figures["delivered"]:
            del figures["frame_age_s"]
        flags = {"up": state == "live", "ended": state == "ended", "has_connected": camera.has_connected}
        return figures | {name: int(flag) for name, flag in flags.items()} | {"connection": id(camera)}
