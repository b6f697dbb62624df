"""The cameras of one `live()`, and the branches and recordings that read them."""

import os
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from streamflow.errors import UsageError
from streamflow.forks import ProcessBound
from streamflow.sources.live.branch import Branch, WhenFull
from streamflow.sources.live.camera import Camera, CameraReader
from streamflow.sources.live.options import ReadingSettings, check_fps, check_seconds
from streamflow.sources.live.recording import Recording
from streamflow.video.live.address import Location, parse_address, public_name
from streamflow.video.live.network.srt import check_srt
from streamflow.video.live.recording.event_clip import EventClip, SavedFiles
from streamflow.video.live.recording.files import checked_path
from streamflow.video.live.recording.folder import RecordingFolder
from streamflow.video.live.recording.recorder import Recorder


class Subscriber(Protocol):
    """A running pipeline or recording. It is called with the set's lock held."""

    def open(self, reader: CameraReader) -> None: ...

    def close(self, reader: CameraReader) -> None: ...


@dataclass
class _RecordingOrder:
    recording: Recording
    folder: RecordingFolder
    segment_s: float
    only: Camera | None
    connects: bool  # or a replay would race through its files before the pipeline starts
    recorders: dict[CameraReader, Recorder] = field(default_factory=dict)

    def covers(self, camera: Camera) -> bool:
        return self.only in (None, camera)

    def open(self, reader: CameraReader) -> None:
        if self.covers(reader.camera):
            recorder = reader.history.record(self.folder, self.segment_s, is_live=reader.camera.state == "live")
            self.recorders[reader] = recorder
            self.recording._include(recorder)

    def close(self, reader: CameraReader) -> None:
        if (recorder := self.recorders.pop(reader, None)) is not None:
            recorder.stop(at_once=not reader.camera.settings.stream.realtime)


class CameraSet(ProcessBound):
    """Cameras may come and go at any time. Each is connected for as long as any branch runs, or it is recorded."""

    def __init__(self, settings: ReadingSettings) -> None:
        # One lock for the set and all its feeds, since a finalizer may stop any run from within any of them.
        self.lock = threading.RLock()
        self.realtime = settings.stream.realtime
        self._settings = settings
        self._cameras: dict[str, Camera] = {}
        self._added = self._branches = 0
        self._running: dict[int, Subscriber] = {}  # by the number of its branch
        self._orders: dict[Recording, _RecordingOrder] = {}
        self._readers: dict[Camera, CameraReader] = {}
        self._stopping: list[CameraReader] = []

    def __getstate__(self) -> tuple[Any, ...]:
        cameras = [(one.name, one.number, one.address, one.settings, one.fps) for one in self.cameras()]
        return self._settings, self._added, self._branches, cameras

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        CameraSet.__init__(self, state[0])
        _, self._added, self._branches, cameras = state
        self._cameras = {camera[0]: Camera(*camera) for camera in cameras}

    def after_fork(self) -> None:
        if hasattr(self, "_stopping"):
            self.__setstate__(self.__getstate__())

    @property
    def has_branches(self) -> bool:
        return bool(self._branches)

    def cameras(self) -> list[Camera]:
        return list(self._cameras.copy().values())

    def is_recorded(self, camera: Camera) -> bool:
        return any(order.covers(camera) for order in self._orders.copy().values())

    def new_branch(self, fps: float | None, when_full: WhenFull, buffer: int | None, under_way: int | None) -> Branch:
        with self.lock:
            branch = Branch(self._branches + 1, fps, when_full, buffer, under_way, self.realtime)
            self._branches += 1
            return branch

    def add_all(self, named: list[tuple[str, Location]], branch: Branch) -> None:
        """The names that they get don't depend on their order."""
        names = Counter(public_name(name) for name, _ in named if isinstance(name, str))
        for name, location in named:
            is_shared = isinstance(name, str) and names[public_name(name)] > 1
            self.add(public_name(name, tell_logins_apart=True) if is_shared else name, location, branch, {})

    def add(self, given: str, location: Location, branch: Branch, options: Mapping[str, Any]) -> None:
        if not isinstance(given, str) or not given:
            raise UsageError(f"a camera's name must be some text, not {given!r}")
        options = dict(options)
        fps = {branch.number: check_fps(options.pop("fps"))} if "fps" in options else {}
        name, address, settings = public_name(given), parse_address(location), self._settings.but(options)
        if address.kind != "file" and not self.realtime:
            raise UsageError(f"realtime=False replays files, and {address.name} is none")
        if address.target.startswith("srt:"):
            check_srt(address.target)
        with self.lock:
            if name in self._cameras and self._cameras[name].address != address:
                name = public_name(given, tell_logins_apart=True)
            if name in self._cameras:
                raise UsageError(f"there is a camera named {name!r} already: each needs a name of its own")
            camera = self._cameras[name] = Camera(name, self._added, address, settings, fps)
            self._added += 1
            self._follow(camera)

    def remove(self, name: str) -> None:
        with self.lock:
            self._follow(self._cameras.pop(self._find(name).name))

    def save(self, name: str, path: Location, before_s: float, after_s: float) -> SavedFiles:
        before_s, after_s = check_seconds("before_s", before_s), check_seconds("after_s", after_s)
        file = Path(checked_path(path, "a clip")).absolute()
        with self.lock:
            camera = self._find(name)
            if before_s > (history_s := camera.settings.history_s) or not history_s:
                cure = f"give live() or add() history_s={before_s or 1:g} or more"
                raise UsageError(f"only the last {history_s:g} s of {camera.name!r} are kept: {cure}")
            if camera not in self._readers:
                raise UsageError(f"no pipeline is reading {camera.name!r}, so there is nothing to save")
            writers = [writer for each in (*self._readers.values(), *self._stopping) for writer in each.history.writers]
            if any(isinstance(clip, EventClip) and clip.path == file and not clip.saved.done() for clip in writers):
                raise UsageError(f"{path} is still being written: give each clip a name of its own")
            if any(_is_same(file, each.address.target) for each in self.cameras() if each.address.kind == "file"):
                raise UsageError(f"{path} is being played as a camera, and would be overwritten")
            return self._readers[camera].history.save(file, before_s, after_s).saved

    def record(self, folder: RecordingFolder, segment_s: float, name: str | None) -> Recording:
        with self.lock:
            only = None if name is None else self._find(name)
            recording = Recording(folder, self._connect_for, self._end_recording)
            self._orders[recording] = order = _RecordingOrder(recording, folder, segment_s, only, self.realtime)
            self._subscribe(order)
            return recording

    def connect(self, branch: Branch, feed: Subscriber) -> None:
        with self.lock:
            if branch.number in self._running:
                raise UsageError("another pipeline is reading this live() source: give each its own, with branch()")
            self._running[branch.number] = feed
            self._subscribe(feed)

    def disconnect(self, branch: Branch, feed: Subscriber) -> None:
        with self.lock:
            if self._running.get(branch.number) is feed:
                self._unsubscribe(self._running.pop(branch.number))

    def ending_threads(self) -> dict[threading.Thread, str]:
        """Return the threads that have been told to stop, and have not yet."""
        with self.lock:
            readers = [reader for reader in self._stopping if reader.is_disconnecting]
            return {thread: label for reader in readers for thread, label in reader.threads().items()}

    def _connect_for(self, recording: Recording) -> None:
        with self.lock:
            if (order := self._orders.get(recording)) is not None:
                order.connects = True
                for camera in self.cameras():
                    self._follow(camera)

    def _end_recording(self, recording: Recording) -> list[threading.Thread]:
        """Return the threads that end with it."""
        with self.lock:
            if (order := self._orders.pop(recording, None)) is not None:
                self._unsubscribe(order)
            return [thread for reader in self._stopping for thread in reader.threads()]

    def _find(self, given: str) -> Camera:
        names = public_name(str(given), tell_logins_apart=True), public_name(str(given))
        if not (found := [self._cameras[name] for name in names if name in self._cameras]):
            raise UsageError(f"there is no camera named {names[1]!r}, only {list(self._cameras)}")
        return found[0]

    def _subscribe(self, subscriber: Subscriber) -> None:
        for reader in list(self._readers.values()):
            subscriber.open(reader)
        for camera in self.cameras():
            self._follow(camera)

    def _unsubscribe(self, subscriber: Subscriber) -> None:
        for camera, reader in list(self._readers.items()):
            subscriber.close(reader)
            self._follow(camera)

    def _follow(self, camera: Camera) -> None:
        """Connect it if it is wanted, and disconnect it if it is not."""
        subscribers: list[Subscriber] = [*self._running.values(), *self._orders.values()]
        is_recorded = any(order.connects and order.covers(camera) for order in self._orders.values())
        is_wanted = self._cameras.get(camera.name) is camera and (bool(self._running) or is_recorded)
        if is_wanted and camera not in self._readers:
            reader = self._readers[camera] = CameraReader(camera)
            for subscriber in subscribers:
                subscriber.open(reader)
            reader.start()
        elif not is_wanted and camera in self._readers:
            reader = self._readers.pop(camera)
            for subscriber in subscribers:
                subscriber.close(reader)
            reader.stop()
            self._stopping = [*(each for each in self._stopping if each.threads()), reader]


def _is_same(file: Path, other: str) -> bool:
    return os.path.realpath(file) == os.path.realpath(other)
