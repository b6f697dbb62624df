"""`live`: cameras, network streams, and files that play in real time."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Spec
from streamflow.errors import check_count, check_positive
from streamflow.sources.live.advice import offer_camera_advice
from streamflow.sources.live.branch import Branch, CameraStatus, WhenFull
from streamflow.sources.live.camera_set import CameraSet
from streamflow.sources.live.converting import ARRIVAL
from streamflow.sources.live.feed import LiveFeed, Places, note_delivery
from streamflow.sources.live.mailbox import ClipMaking
from streamflow.sources.live.options import CameraOptions, ReadingSettings
from streamflow.sources.live.recording import Recording
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.live.address import Location, parse_address
from streamflow.video.live.recording.event_clip import SavedFiles
from streamflow.video.live.recording.folder import RecordingFolder
from streamflow.video.request import DecodedClip


def live(
    cameras: Location | Iterable[Location] | Mapping[str, Location] = (),
    *,
    fps: float | None = None,
    when_full: WhenFull = "latest",
    buffer: int | None = None,
    under_way: int | None = None,
    keyframes_only: bool = False,
    realtime: bool = True,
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
    """A source of one-frame clips from cameras, network streams, and files that play in real time.

    The source, and every pipeline made from it, has the methods `add`, `remove`, `status`, `branch`, `record` and
    `save`. They work from any thread, and never wait for a camera. A source feeds one running pipeline at a time.

    Each camera has a thread of its own, so one that is dead or stalled holds up no other. A stream or device that is
    lost is tried again without end: the fault is logged on the `streamflow` logger when it first appears, and shows
    in `status()`. The iteration ends once every camera has ended or failed, and then raises the `VideoError` of a
    file that failed. With no camera at all, it waits for `add`.

    In a clip, `path` is the camera's name, and `video_id` its number in the order of adding. `times` and `indices`
    count from the start of the connection, and only rise. `first` is true after a connection, a restart of a file or
    a change of size. `extras["arrival"]` is when the frame was decoded or played, on the `time.monotonic` clock.

    `captured_at` is when the camera took the frame, in Unix seconds. For RTSP it follows the sender's clock from its
    first RTCP report on, which may take 10 s, unless that clock is over 1 s ahead or 60 s behind. Set both clocks by
    NTP, since a smaller error shows as lag. Otherwise it is an estimate: the frame that came soonest after its
    timestamp is taken to have come at once, so a delay that every frame has, such as that of HLS, is not seen. For a
    file it is when the frame was due. PyAV before 18 doesn't tell the sender's clock, and before 17 a stop leaves the
    thread of a silent camera running until its time-out.

    Args:
        cameras: One camera, several, or `{name: camera}`. A camera is a file, a V4L2 device such as `/dev/video0`
            (never tried on a real one), or a URL: RTSP, RTMP or HTTP, each also over TLS, `udp://` or `srt://`. Over
            HTTP come MJPEG, HLS, fragmented MP4, recordings, and snapshots, which are asked for `fps` times a second,
            or else 5. SRT calls a server, takes `streamid`, `passphrase` and `latency` (in microseconds) in the URL,
            and needs the system's libsrt. A camera with no name is named after its path, or after its URL without
            the login. A query becomes `***` and eight digits, which are made with a random key that is kept in
            `~/.local/state/streamflow`. So name such cameras yourself if they must keep their names on other machines.
        fps: Keep the frames that are on screen at so many ticks a second, as `clips` does, but none twice. The
            others are decoded, and never converted.
        when_full: What a consumer that is too slow gets of each camera: its "latest" frame, the oldest of its last
            `buffer` frames ("drop_oldest"), or every frame, however late ("block"). A server may cut off a reader
            that falls far behind. After a delay, a file catches up at twice its speed, and HLS at 1.25 times.
        buffer: The frames that each camera keeps for "drop_oldest" and "block". By default 8.
        under_way: In the modes that drop, how many frames may be in the stages and with the consumer at once, or
            with `batch` how many batches. By default it is the `workers` of the stage that has most, and four times
            that for "drop_oldest". More lets slow stages and the consumer work side by side, and makes frames older.
        keyframes_only: Decode nothing but keyframes, which most cameras send every second or two. Recordings and
            event clips still have every frame.
        realtime: If False, play files as fast as their frames are taken, and drop none, whatever `when_full` says.
            Frames come in the order of their times, and then of their cameras, and `batch` never times out. So every
            run gives the same. With several branches, open them all before you `add` the files.
        loop: Play files again and again.
        connect_timeout_s: The longest wait for a stream to open, and once more for its first packets.
        read_timeout_s: The longest silence. For HLS it must exceed the length of a piece of the playlist.
        max_backoff_s: The pause between attempts doubles from 0.25 s up to this.
        threads: Decoding threads for each camera. Each further one can delay frames by one, and H.264 may then
            conceal damage differently. In HEVC they share one frame, which helps only a stream with wavefronts (WPP).
        options: FFmpeg's options for streams and devices, such as `{"rtsp_transport": "udp"}` in place of TCP, or
            `{"video_size": "1280x720"}`. An unknown key is refused, except on Windows. A server's certificate must be
            one that Python trusts, or that in `{"ca_file": path}`, unless you pass `{"tls_verify": "0"}`. Before
            PyAV 19, FFmpeg checks the server of an HLS playlist, but not those of its pieces. Under PyAV 19, give the
            final address of an HTTPS playlist that is redirected to another folder.
        history_s: How much of each camera's past is kept, encoded, for `save`. 0 turns `save` off.
        history_bytes: The most memory that this takes for each camera. Twice as much may wait for the disk.
        name: The stage's name in stats and errors.
    """
    settings = ReadingSettings.checked(
        keyframes_only=keyframes_only,
        realtime=realtime,
        loop=loop,
        connect_timeout_s=connect_timeout_s,
        read_timeout_s=read_timeout_s,
        max_backoff_s=max_backoff_s,
        threads=threads,
        options=options,
        history_s=history_s,
        history_bytes=history_bytes,
    )
    source = Live(CameraSet(settings), Branch(0, fps, when_full, buffer, under_way, bool(realtime)), name=name)
    named = cameras.items() if isinstance(cameras, Mapping) else [(_name_for(each), each) for each in _as_list(cameras)]
    source.cameras.add_all(list(named), source.own)
    return Pipeline(source)


@dataclass(frozen=True, eq=False)
class Live(Stage):
    kind = "live"
    is_source = True
    offers = ("add", "remove", "status", "branch", "record", "save")

    cameras: CameraSet
    own: Branch
    window: int = 1
    step: int = 1
    round_size: int = 1  # the clips that are sent on together
    round_timeout_s: float | None = None
    widest_stage: int = 0  # the most rounds that a later stage works on at once
    frames: FrameSettings | None = None  # if each camera's thread converts its frames too

    def add(self, name: str, camera: Location, **options: Unpack[CameraOptions]) -> None:
        """Add a camera to every branch, before or during a run. It does not wait for the connection.

        Args:
            name: Its name. A URL as a name loses its login and query.
            camera: A URL, a file or a device.
            **options: Any of `live`'s but `when_full`, `buffer`, `under_way` and `realtime`, for this camera alone.
                `fps` is for this branch alone, and `options` are added to those of `live`.
        """
        self.cameras.add(name, camera, self.own, options)

    def remove(self, name: str) -> None:
        """Disconnect a camera and forget it, without waiting.

        Its frames that are under way still come, and its recordings and event clips are completed.

        Args:
            name: Its name, or the URL that it was named after.
        """
        self.cameras.remove(name)

    def status(self) -> dict[str, CameraStatus]:
        """Return each camera's state and last error, and this branch's counts. `stats().sources` has them too."""
        cameras = self.cameras
        return {each.name: self.own.status(each, recording=cameras.is_recorded(each)) for each in cameras.cameras()}

    def branch(
        self,
        *,
        fps: float | None = None,
        when_full: WhenFull = "latest",
        buffer: int | None = None,
        under_way: int | None = None,
        name: str | None = None,
    ) -> Pipeline:
        """Return a further source on the same connections and decoders, with its own rate and rule for dropping.

        The cameras are connected while any branch runs, and one that starts later begins with the next frame. A slow
        branch that drops holds up no other. A full "block" branch stops that camera's decoder for all branches,
        and a warning is logged.

        Args:
            fps: As for `live`, from which a branch inherits none of these.
            when_full: As for `live`.
            buffer: As for `live`.
            under_way: As for `live`.
            name: The stage's name in stats and errors.
        """
        return Pipeline(Live(self.cameras, self.cameras.new_branch(fps, when_full, buffer, under_way), name=name))

    def record(
        self,
        target: Location,
        *,
        camera: str | None = None,
        segment_s: float = 600.0,
        keep_s: float | None = None,
        keep_bytes: int | None = None,
    ) -> Recording:
        """Write the cameras' own packets, with their sound, to files, from the last keyframe until it is stopped.

        It needs no pipeline and decodes no video. No pipeline can make it lose a frame: if decoding falls 500 frames
        behind (50 for "latest"), the pipeline misses frames up to a keyframe, even with "block". A camera that comes
        back after an outage begins a new file. If the disk is full or too slow, the error is logged, `status()` counts
        the lost frames, and the recording goes on when it can. Sound that the file can't hold, such as G.711 in MP4,
        becomes AAC.

        The files are completed when Python exits, and at SIGTERM, if the program handles that or calls `record` in
        its main thread. After SIGKILL every file plays, and lacks about its last second.

        With `realtime=False`, the files begin to play when a pipeline starts, or at the recording's `wait()`.

        Args:
            target: A path with `{camera}` and `{time}` in it, that ends in `.mp4`, `.mov` or `.mkv`. The time is UTC,
                and may have a format, as in `{time:%Y-%m-%d}`. Folders are made, and no file is overwritten.
            camera: The name of one camera. By default it records all, and those that are added later.
            segment_s: A new file begins at the first keyframe after so many seconds. Each frame is in exactly one
                file. Only if the camera sends open groups of pictures do `.mkv`, and PyAV before 17, repeat that one.
            keep_s: Delete recordings that ended more than so many seconds ago. By default none is ever deleted.
            keep_bytes: Delete the oldest recordings while those of its cameras together take more. Both limits cover
                earlier runs too, and touch only files that `record` wrote for these cameras under their present names.
        """
        keep_s = None if keep_s is None else check_positive("keep_s", keep_s)
        keep_bytes = None if keep_bytes is None else check_count("keep_bytes", keep_bytes)
        folder = RecordingFolder(target, keep_s, keep_bytes, one_camera=camera is not None)
        return self.cameras.record(folder, check_positive("segment_s", segment_s), camera)

    def save(self, name: str, path: Location, *, before_s: float = 5.0, after_s: float = 5.0) -> SavedFiles:
        """Save a camera's video and sound around now as they came, whatever the pipeline drops. It does not wait.

        The clip keeps the gap of an outage. It ends with what it has if the camera stays away, is removed or is no
        longer read. With "block", now is the last frame that was read, so don't wait for the clip in the loop that
        reads the frames. With 32 clips of the camera under way, it raises `OverloadedError`.

        Args:
            name: The camera's name.
            path: A file that ends in `.mp4`, `.mov` or `.mkv`. Folders are made, and an older file is replaced.
            before_s: The clip begins at the last keyframe before so many seconds ago. At most `history_s`.
            after_s: It goes on for so long.

        Returns:
            A `concurrent.futures.Future`, which can also be awaited, of the files: `path`, and `name.part2.mp4` and so
            on after each change of size or codec. If the clip can't be written whole, it raises a `VideoError`.
        """
        return self.cameras.save(name, path, before_s, after_s)

    def describe(self, spec: Spec) -> Spec:
        spec = spec.but(item=DecodedClip, shape=(1, None, None, None), extras=frozenset([ARRIVAL]))
        spec = spec.but(live=self.own.realtime)
        return spec.but(on_demand=self.own.drops, uncounted="its source is live", unresumable="its source is live")

    def build(self, context: StageContext) -> list[Step]:
        context.run.on_handover.append(note_delivery)
        places = Places(self.own.places(self.widest_stage), self.round_size, self.round_timeout_s)
        offer_camera_advice(context, self.cameras, capacity=self.own.capacity, under_way=places.number * self.own.drops)
        return [LiveFeed(context, self.cameras, self.own, ClipMaking(self.window, self.step, self.frames), places)]

    def read_sources(self) -> dict[str, dict[str, Any]]:
        cameras = self.cameras
        return {each.name: self.own.figures(each, recording=cameras.is_recorded(each)) for each in cameras.cameras()}


def _name_for(location: Location) -> str:
    address = parse_address(location)
    return os.fsdecode(location).strip() if address.kind == "network" else address.name


def _as_list(cameras: Any) -> list[Any]:
    several = isinstance(cameras, Iterable) and not isinstance(cameras, str | bytes)
    return list(cameras) if several else [cameras]
