"""Where recordings go, and which old ones are deleted."""

import contextlib
import glob
import hashlib
import itertools
import logging
import math
import os
import string
import threading
import time
from pathlib import Path
from typing import Any

from streamflow.errors import UsageError
from streamflow.video.live.recording.files import PacketFile, checked_path
from streamflow.video.live.recording.packets import KeptPacket
from streamflow.video.write.target import WriteTarget

_HEAD_BYTES = 2**14  # within which a file has its comment

_log = logging.getLogger("streamflow")


class RecordingFolder:
    """Each recording's comment is a digest of its camera and its own name. No file without that is ever deleted."""

    def __init__(self, target: Any, keep_s: float | None, keep_bytes: int | None, *, one_camera: bool) -> None:
        template = os.path.expanduser(checked_path(target, "a recording"))
        self._target = WriteTarget("", os.getcwd(), template)
        try:
            self._parts = list(string.Formatter().parse(template))
            fields = self._target.fields
            example = Path(self._fill(self._target, "camera", 0.0))
        except (ValueError, LookupError, AttributeError, TypeError):
            fields = set()
        if fields != {"camera", "time"} and not (one_camera and fields == {"time"}):
            raise UsageError('record() needs a path with {camera} and {time} in it, like "video/{camera}/{time}.mp4"')
        there = next(folder for folder in example.parents if os.path.exists(folder))
        if not there.is_dir() or not os.access(there, os.W_OK):
            raise UsageError(f"record() can't write into {there}")
        self._keep_s, self._keep_bytes = keep_s or math.inf, keep_bytes or math.inf
        self._lock = threading.RLock()
        self._open: set[Path] = set()
        self._closed: dict[Path, tuple[float, int, str]] = {}  # when each was last written, its bytes, and its camera
        self._written: dict[Path, None] = {}

    @property
    def written(self) -> list[Path]:
        with self._lock:
            return list(self._written)

    def new_file(self, camera: str, first: KeptPacket) -> PacketFile:
        wanted = Path(self._fill(self._target, camera, time.time() - time.monotonic() + first.taken))
        names = itertools.chain([wanted], (wanted.with_stem(f"{wanted.stem}_{n}") for n in itertools.count(2)))
        with self._lock:
            path = next(path for path in names if path not in self._open and not os.path.lexists(path))
            self._open.add(path)
        return PacketFile(path, first, _signature(camera, path))

    def note_closed(self, camera: str, file: PacketFile) -> None:
        with self._lock:
            self._open.remove(file.path)
            if file.exists:
                self._written[file.path] = None
                self._note(camera, file.path)

    def find_older(self, camera: str) -> None:
        """Count the camera's files of earlier runs too."""
        if math.isinf(min(self._keep_s, self._keep_bytes)):
            return
        pattern = "".join(
            text.replace("{", "{{").replace("}", "}}")
            + {None: "", "camera": "{camera}", "time": "/".join("\0" * (1 + (form or "").count("/")))}[name]
            for text, name, form, _ in self._parts
        )
        stem, ending = os.path.splitext(self._fill(WriteTarget("", self._target.fixed, pattern), camera, 0.0))
        for path in map(Path, glob.glob(glob.escape(f"{stem}\0{ending}").replace("\0", "*"))):
            if path not in self._open and _is_own(camera, path):
                self._note(camera, path)

    def delete_old(self) -> None:
        if math.isinf(min(self._keep_s, self._keep_bytes)):
            return
        with self._lock:
            nbytes = sum(size for _, size, _ in self._closed.values()) + sum(map(_size, self._open))
            for path, (written, size, camera) in sorted(self._closed.items(), key=lambda each: (each[1][0], each[0])):
                if nbytes <= self._keep_bytes and written >= time.time() - self._keep_s:
                    break
                nbytes -= size
                del self._closed[path]
                self._written.pop(path, None)
                try:
                    if _is_own(camera, path):
                        path.unlink(missing_ok=True)
                except OSError as error:
                    _log.error("The old recording %s can't be deleted: %s", path, error.strerror)

    def _note(self, camera: str, path: Path) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closed[path] = (status := path.stat()).st_mtime, status.st_size, camera

    @staticmethod
    def _fill(target: WriteTarget, camera: str, unix_s: float) -> str:
        return target.fill(camera, is_camera=True, captured_at=unix_s)


def _signature(camera: str, path: Path) -> str:
    """A copy under another name is its maker's."""
    return "streamflow recording " + hashlib.sha256(os.fsencode(f"{camera}/{path.name}")).hexdigest()[:16]


def _is_own(camera: str, path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return _signature(camera, path).encode() in file.read(_HEAD_BYTES)
    return False


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0
