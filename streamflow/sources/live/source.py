"""`live`: cameras, network streams, and files that play in real time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Spec
from streamflow.sources.live.advice import offer_camera_advice
from streamflow.sources.live.branch import Branch, CameraStatus, WhenFull
from streamflow.sources.live.camera_set import CameraSet
from streamflow.sources.live.feed import LiveFeed, RoundSettings, note_delivery
from streamflow.sources.live.mailbox import ARRIVAL, ClipMaking
from streamflow.sources.live.options import CameraOptions, ReadingSettings
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.live.address import Location, parse_address
from streamflow.video.live.event_clip import SavedFiles
from streamflow.video.request import DecodedClip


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
    history_s: float = 10.0,
    history_bytes: int = 32 * 2**20,
    name: str | None = None,
) -> Pipeline:
    """A source of one-frame clips from RTSP, HTTP and HLS streams, V4L2 devices, and files played in real time.

    Give one camera, several, or `{name: camera}`; the pipeline has `add`, `remove`, `status`, `branch` and `save`.
    A slow consumer gets each camera's "latest" frame, or the oldest of its last `buffer` ("drop_oldest"), or every
    frame ("block"). `loop` plays files again and again. `threads` decode each camera, and `options` go to FFmpeg as it
    connects. For `save`, each camera keeps its last `history_s` seconds, encoded, within `history_bytes`.
    """
    settings = ReadingSettings.checked(
        loop=loop,
        connect_timeout_s=connect_timeout_s,
        read_timeout_s=read_timeout_s,
        max_backoff_s=max_backoff_s,
        threads=threads,
        options=options,
        history_s=history_s,
        history_bytes=history_bytes,
    )
    source = Live(CameraSet(settings), Branch(0, fps, when_full, buffer), name=name)
    if isinstance(cameras, Mapping):
        for camera_name, location in cameras.items():
            source.add(camera_name, location)
    else:
        for location in _as_list(cameras):
            source.add(parse_address(location).name, location)
    return Pipeline(source)


@dataclass(frozen=True, eq=False)
class Live(Stage):
    kind = "live"
    is_source = True
    offers = ("add", "remove", "status", "branch", "save")

    cameras: CameraSet
    own: Branch
    window: int = 1
    step: int = 1
    round_size: int = 1  # the clips that are sent on together
    round_timeout_s: float | None = None
    drops_results: bool = False
    frames: FrameSettings | None = None  # if each camera's thread converts its frames too

    def add(self, name: str, camera: Location, **options: Unpack[CameraOptions]) -> None:
        """Add a camera to every branch, from any thread, before or during a run. It does not wait for the connection.

        `options` replace those of `live` for this camera. `fps` does so for this branch alone.
        """
        self.cameras.add(name, camera, self.own, options)

    def remove(self, name: str) -> None:
        """Disconnect a camera and forget it, without waiting. Frames that have left its mailbox still come."""
        self.cameras.remove(name)

    def status(self) -> dict[str, CameraStatus]:
        """Return each camera's state and last error, and this branch's counts."""
        return {camera.name: self.own.status(camera) for camera in self.cameras.cameras()}

    def branch(
        self,
        *,
        fps: float | None = None,
        when_full: WhenFull = "latest",
        buffer: int | None = None,
        name: str | None = None,
    ) -> Pipeline:
        """Return a further source on the same connections and decoders, with its own rate and rule for dropping.

        While a "block" branch is full, its camera waits, and so do the other branches.
        """
        return Pipeline(Live(self.cameras, self.cameras.new_branch(fps, when_full, buffer), name=name))

    def save(self, name: str, path: Location, *, before_s: float = 5.0, after_s: float = 5.0) -> SavedFiles:
        """Save a camera's video around now as it came, from the keyframe before. It does not wait.

        Its future, which can be awaited, gives the files: `path`, and one more after each change of format.
        """
        return self.cameras.save(name, path, before_s, after_s)

    def describe(self, spec: Spec) -> Spec:
        spec = spec.but(item=DecodedClip, shape=(1, None, None, None), facts=frozenset([ARRIVAL]))
        return spec.but(on_demand=self.own.drops, uncounted="its source is live", unresumable="its source is live")

    def build(self, context: StageContext) -> list[Step]:
        context.run.on_handover.append(note_delivery)
        context.run.counters.read_sources = self._figures
        offer_camera_advice(context, self.cameras, capacity=self.own.capacity)
        rounds = RoundSettings(self.round_size, self.round_timeout_s, self.drops_results)
        return [LiveFeed(context, self.cameras, self.own, ClipMaking(self.window, self.step, self.frames), rounds)]

    def _figures(self) -> dict[str, dict[str, float]]:
        return {camera.name: self.own.figures(camera) for camera in self.cameras.cameras()}


def _as_list(cameras: Any) -> list[Any]:
    several = isinstance(cameras, Iterable) and not isinstance(cameras, str | bytes)
    return list(cameras) if several else [cameras]
