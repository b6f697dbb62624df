"""`live`: cameras, network streams, and files that play in real time."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Spec
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.errors import UsageError, check_choice, check_count, check_positive
from streamflow.forks import ProcessBound
from streamflow.sources.live.camera import Camera, CameraStatus, ReadingSettings
from streamflow.sources.live.feed import ARRIVAL, LiveFeed, note_delivery
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.live.address import Location, parse_address, public_name
from streamflow.video.live.stream import StreamSettings
from streamflow.video.request import DecodedClip

WhenFull = Literal["latest", "drop_oldest", "block"]

_BUFFER = 8


def live(
    cameras: Location | Iterable[Location] | Mapping[str, Location] = (),
    *,
    fps: float | None = None,
    when_full: WhenFull = "latest",
    buffer: int | None = None,
    loop: bool = False,
    connect_timeout_s: float = 10.0,
    read_timeout_s: float = 10.0,
    max_backoff_s: float = 10.0,
    threads: int = 1,
    options: Mapping[str, str] | None = None,
    name: str | None = None,
) -> Pipeline:
    """A source of one-frame clips from RTSP, HTTP and HLS streams, V4L2 devices, and files played in real time.

    Give one camera, several, or `{name: camera}`; the pipeline has `add`, `remove` and `status`. A slow consumer gets
    each camera's "latest" frame, or the oldest of its last `buffer` ("drop_oldest"), or every frame ("block").
    `loop` plays files again and again. `threads` decode each camera, and `options` go to FFmpeg as it connects.
    """
    check_choice("when_full", when_full, get_args(WhenFull))
    if when_full == "latest" and buffer is not None:
        raise UsageError('when_full="latest" keeps one frame of each camera: buffer is for "drop_oldest" and "block"')
    stream = StreamSettings(
        check_positive("connect_timeout_s", connect_timeout_s),
        check_positive("read_timeout_s", read_timeout_s),
        check_count("threads", threads),
        {str(key): str(value) for key, value in (options or {}).items()},
    )
    fps = None if fps is None else check_positive("fps", fps)
    settings = ReadingSettings(stream, fps, bool(loop), check_positive("max_backoff_s", max_backoff_s))
    capacity = 1 if when_full == "latest" else check_count("buffer", _BUFFER if buffer is None else buffer)
    known = CameraSet()
    if isinstance(cameras, Mapping):
        for camera_name, location in cameras.items():
            known.add(camera_name, location)
    else:
        for location in _as_list(cameras):
            known.add(parse_address(location).name, location)
    return Pipeline(Live(known, settings, capacity, when_full != "block", name=name))


class CameraSet(ProcessBound):
    """The cameras of one `live()`, which may change while it runs."""

    def __init__(self) -> None:
        self._cameras: dict[str, Camera] = {}
        self._added = 0
        self._feed: LiveFeed | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> tuple[int, list[tuple[Any, ...]]]:
        return self._added, [(each.name, each.number, each.address) for each in self._cameras.copy().values()]

    def __setstate__(self, state: tuple[int, list[tuple[Any, ...]]]) -> None:
        CameraSet.__init__(self)
        self._added, self._cameras = state[0], {camera[0]: Camera(*camera) for camera in state[1]}

    def after_fork(self) -> None:
        if hasattr(self, "_lock"):
            self.__setstate__(self.__getstate__())

    def add(self, name: str, camera: Location) -> None:
        """Add a camera, from any thread, before or during a run. It does not wait for the connection."""
        if not isinstance(name, str) or not name:
            raise UsageError(f"a camera's name must be some text, not {name!r}")
        name, address = public_name(name), parse_address(camera)
        with self._lock:
            if name in self._cameras:
                raise UsageError(f"there is a camera named {name!r} already: give each a name, as in {{name: url}}")
            added = self._cameras[name] = Camera(name, self._added, address)
            self._added += 1
            if self._feed is not None:
                self._feed.open(added)

    def remove(self, name: str) -> None:
        """Disconnect a camera and forget it, without waiting. Frames that have left its mailbox still come."""
        name = public_name(str(name))
        with self._lock:
            if name not in self._cameras:
                raise UsageError(f"there is no camera named {name!r}, only {list(self._cameras)}")
            camera = self._cameras.pop(name)
            if self._feed is not None:
                self._feed.close(camera)

    def status(self) -> dict[str, CameraStatus]:
        """Return each camera's state, last error and counts."""
        return {name: camera.status() for name, camera in self._cameras.copy().items()}

    def connect(self, feed: LiveFeed) -> None:
        with self._lock:
            if self._feed is not None and not self._feed.stopped:
                raise UsageError("another pipeline is reading this live() source: call live() once for each")
            self._feed = feed
            for camera in self._cameras.values():
                feed.open(camera)

    def figures(self) -> dict[str, dict[str, float]]:
        figures = {name: asdict(status) for name, status in self.status().items()}
        for each in figures.values():
            each["up"] = int(each.pop("state") == "live")
            del each["error"]
            if not each["delivered"]:
                del each["frame_age_s"]
        return figures


@dataclass(frozen=True, eq=False)
class Live(Stage):
    kind = "live"
    is_source = True
    offers = ("add", "remove", "status")

    cameras: CameraSet
    reading: ReadingSettings
    capacity: int
    drops: bool
    round_size: int = 1  # the clips that one demand of the consumer is for
    round_timeout_s: float | None = None
    frames: FrameSettings | None = None  # if each camera's thread converts its frames too

    @property
    def add(self) -> Callable[[str, Location], None]:
        return self.cameras.add

    @property
    def remove(self) -> Callable[[str], None]:
        return self.cameras.remove

    @property
    def status(self) -> Callable[[], dict[str, CameraStatus]]:
        return self.cameras.status

    def describe(self, spec: Spec) -> Spec:
        spec = spec.but(item=DecodedClip, shape=(1, None, None, None), facts=frozenset([ARRIVAL]))
        return spec.but(on_demand=self.drops, uncounted="its source is live", unresumable="its source is live")

    def build(self, context: StageContext) -> list[Step]:
        context.run.on_handover.append(note_delivery)
        context.run.counters.read_sources = self.cameras.figures
        context.counters.executor, context.counters.role, context.counters.advice = "thread", "arrivals", _advise
        rounds = self.round_size, self.round_timeout_s
        return [LiveFeed(context, self.reading, self.frames, self.capacity, *rounds, self.cameras.connect)]


def _advise(stage: StageStats, stats: PipelineFigures) -> str | None:
    down = [name for name, figures in stats.sources.items() if not figures["up"]] if stats.running else []
    return f"No frames come from {', '.join(map(repr, down))}: status() says why." if down else None


def _as_list(cameras: Any) -> list[Any]:
    several = isinstance(cameras, Iterable) and not isinstance(cameras, str | bytes)
    return list(cameras) if several else [cameras]
