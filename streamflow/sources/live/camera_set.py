"""The cameras of one `live()`, and the branches that read them."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from streamflow.errors import UsageError
from streamflow.forks import ProcessBound
from streamflow.sources.live.branch import Branch, WhenFull
from streamflow.sources.live.camera import Camera, CameraReader
from streamflow.sources.live.options import ReadingSettings, check_fps, check_seconds
from streamflow.video.live.address import Location, parse_address, public_name
from streamflow.video.live.event_clip import CONTAINERS, SavedFiles


class Subscriber(Protocol):
    """A running pipeline. It is called with the set's lock held."""

    def open(self, reader: CameraReader) -> None: ...

    def close(self, reader: CameraReader) -> None: ...


class CameraSet(ProcessBound):
    """Cameras may come and go at any time. They are connected for as long as any branch runs."""

    def __init__(self, settings: ReadingSettings) -> None:
        # One lock for the set and all its feeds, since a finalizer may stop any run from within any of them.
        self.lock = threading.RLock()
        self._settings = settings
        self._cameras: dict[str, Camera] = {}
        self._added = self._branches = 0
        self._running: dict[int, Subscriber] = {}  # by the number of its branch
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

    def new_branch(self, fps: float | None, when_full: WhenFull, buffer: int | None) -> Branch:
        with self.lock:
            branch = Branch(self._branches + 1, fps, when_full, buffer)
            self._branches += 1
            return branch

    def add(self, name: str, location: Location, branch: Branch, options: Mapping[str, Any]) -> None:
        if not isinstance(name, str) or not name:
            raise UsageError(f"a camera's name must be some text, not {name!r}")
        options = dict(options)
        fps = {branch.number: check_fps(options.pop("fps"))} if "fps" in options else {}
        name, address, settings = public_name(name), parse_address(location), self._settings.but(options)
        with self.lock:
            if name in self._cameras:
                raise UsageError(f"there is a camera named {name!r} already: give each a name, as in {{name: url}}")
            camera = self._cameras[name] = Camera(name, self._added, address, settings, fps)
            self._added += 1
            if self._running:
                self._start(camera)

    def remove(self, name: str) -> None:
        with self.lock:
            self._stop(self._cameras.pop(self._find(name).name))

    def save(self, name: str, path: Location, before_s: float, after_s: float) -> SavedFiles:
        before_s, after_s = check_seconds("before_s", before_s), check_seconds("after_s", after_s)
        if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path) or "\0" in os.fspath(path):
            raise UsageError("a clip is saved to a local file: give its path")
        if (file := Path(path).absolute()).suffix.lower() not in CONTAINERS:
            raise UsageError(f"{path}: a clip's name must end in {', '.join(CONTAINERS)}")
        with self.lock:
            camera = self._find(name)
            if before_s > (history_s := camera.settings.history_s) or not history_s:
                cure = f"give live() or add() history_s={before_s or 1:g} or more"
                raise UsageError(f"only the last {history_s:g} s of {camera.name!r} are kept: {cure}")
            if camera not in self._readers:
                raise UsageError(f"no pipeline is reading {camera.name!r}, so there is nothing to save")
            readers = [*self._readers.values(), *self._stopping]
            if any(clip.path == file and not clip.saved.done() for each in readers for clip in each.history.clips()):
                raise UsageError(f"{path} is still being written: give each clip a name of its own")
            if any(_is_same(file, each.address.target) for each in self.cameras() if each.address.kind == "file"):
                raise UsageError(f"{path} is being played as a camera, and would be overwritten")
            return self._readers[camera].history.save(file, before_s, after_s).saved

    def connect(self, branch: Branch, feed: Subscriber) -> None:
        with self.lock:
            if branch.number in self._running:
                raise UsageError("another pipeline is reading this live() source: give each its own, with branch()")
            self._running[branch.number] = feed
            for camera in self.cameras():
                if camera in self._readers:
                    feed.open(self._readers[camera])
                else:
                    self._start(camera)

    def disconnect(self, branch: Branch, feed: Subscriber) -> None:
        with self.lock:
            if self._running.get(branch.number) is not feed:
                return
            del self._running[branch.number]
            for camera, reader in list(self._readers.items()):
                feed.close(reader)
                if not self._running:
                    self._stop(camera)

    def ending_threads(self) -> dict[threading.Thread, str]:
        """Return the threads that have been told to stop, and have not yet."""
        with self.lock:
            return {thread: label for reader in self._stopping for thread, label in reader.threads().items()}

    def _find(self, name: str) -> Camera:
        if (name := public_name(str(name))) not in self._cameras:
            raise UsageError(f"there is no camera named {name!r}, only {list(self._cameras)}")
        return self._cameras[name]

    def _start(self, camera: Camera) -> None:
        reader = self._readers[camera] = CameraReader(camera)
        for feed in list(self._running.values()):
            feed.open(reader)
        reader.start()

    def _stop(self, camera: Camera) -> None:
        if (reader := self._readers.pop(camera, None)) is not None:
            reader.stop()
            for feed in list(self._running.values()):
                feed.close(reader)
            self._stopping = [*(each for each in self._stopping if each.threads()), reader]


def _is_same(file: Path, other: str) -> bool:
    return os.path.realpath(file) == os.path.realpath(other)
