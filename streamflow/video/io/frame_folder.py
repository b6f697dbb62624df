"""A folder of numbered images as one video, whose bytes are those of the images one after another."""

import os
import re
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import VideoError
from streamflow.video.io.recent import RecentlyUsed
from streamflow.video.io.remote.session import current_session
from streamflow.video.io.storage import CHANGED, Storage, digest, file_identity, unreadable

IMAGE_EXTENSIONS = frozenset({"bmp", "jpeg", "jpg", "png", "webp"})
FRAME_FOLDER_RATE = 30.0

_LEAST_REMEMBERED = 128  # images; fewer are listed in less time than one takes to decode
_MOST_LISTED_BYTES = 256 * 2**20
_NUMBERED = re.compile(rf"([^.].*?|)([0-9]+)(\D*\.(?i:{'|'.join(IMAGE_EXTENSIONS)}))", re.DOTALL)
_DIGITS = re.compile(r"([0-9]+)")


def is_frame_name(name: str) -> bool:
    return _NUMBERED.fullmatch(name) is not None


def _in_order(names: Iterable[str], folder: str) -> list[str]:
    series: defaultdict[str, list[str]] = defaultdict(list)
    for name in filter(is_frame_name, names):
        series[_DIGITS.sub("#", name)].append(name)
    if not series:
        raise VideoError(folder, "it is a folder, not a video file, and has no numbered images.")
    kinds = sorted(series, key=lambda kind: (not kind.startswith("img_"), -len(series[kind]), kind))
    # Extractors of optical flow write flow_x_ and flow_y_ beside img_. One odd image is a cover, not a series.
    if len(kinds) > 1 and len(series[kinds[1]]) > 1 and not kinds[0].startswith("img_"):
        raise VideoError(folder, f"it has two series of images, {kinds[0]} and {kinds[1]}. Give each its own folder.")
    return sorted(series[kinds[0]], key=lambda name: ([*map(int, _DIGITS.findall(name))], name))


@dataclass(eq=False)
class Images:
    """A folder's images as they were when it was listed."""

    names: NDArray[np.bytes_]
    sizes: NDArray[np.int64]
    offsets: NDArray[np.int64]
    stamps: NDArray[np.int64]
    missing: int  # how many numbers are left out, if the images are mostly numbered one by one
    identity: str
    folder_identity: str
    epoch: object  # in which it was listed


def _stamp(status: os.stat_result) -> int:
    changed = 0 if os.name == "nt" else status.st_ctime_ns  # on Windows, `stat` and `fstat` may disagree on it
    return (status.st_mtime_ns * 31 + changed * 7 + status.st_ino + status.st_size) % 2**63


def _list(path: str, folder_identity: str) -> Images:
    names = _in_order(os.listdir(path), path)
    statuses = [os.stat(os.path.join(path, name)) for name in names]
    sizes = np.array([status.st_size for status in statuses], np.int64)
    stamps = np.array(list(map(_stamp, statuses)), np.int64)
    numbers = [int(_DIGITS.findall(name)[-1]) for name in names]
    missing = numbers[-1] - numbers[0] + 1 - len(numbers)
    missing = missing if 0 < missing < len(numbers) / 2 and numbers == sorted(numbers) else 0
    identity, epoch = digest(os.path.abspath(path), names, stamps.tobytes()), current_session().epoch
    encoded = np.array(list(map(os.fsencode, names)))
    return Images(encoded, sizes, sizes.cumsum() - sizes, stamps, missing, identity, folder_identity, epoch)


_listed: RecentlyUsed[Images] = RecentlyUsed(_MOST_LISTED_BYTES)


class ImageSeries(Storage):
    """Images as one video."""

    lasting = False  # its index is made from the sizes, which is quicker than reading one
    sizes: NDArray[np.int64]
    offsets: NDArray[np.int64]
    missing = 0

    @abstractmethod
    def image_name(self, at: int) -> str: ...

    @abstractmethod
    def _image(self, at: int) -> bytes: ...

    def read(self, offset: int, count: int) -> bytes:
        end, parts = min(offset + count, self.size), []
        while offset < end:
            at = int(self.offsets.searchsorted(offset, "right")) - 1
            start, data = self.offsets.item(at), self._image(at)
            parts.append(data[offset - start : end - start])
            offset = start + len(data)
        return b"".join(parts)


class FrameFolder(ImageSeries):
    """A long folder is listed once, so that a clip costs only its own images. Each is checked when it is read."""

    def __init__(self, path: str) -> None:
        self.name, self.place = path, os.path.abspath(path)
        self._prefix = os.fsencode(os.path.join(path, ""))
        known = _listed.get(self.place)
        self._fresh = known is None or not self._still_holds(known)
        self._images = self._list_anew() if known is None or self._fresh else known
        self.sizes, self.offsets, self.missing = self._images.sizes, self._images.offsets, self._images.missing
        self.size = int(self.offsets[-1] + self.sizes[-1])

    @property
    def _identity(self) -> str:  # type: ignore[override]
        # Cached frames are served without any image being read, so all are looked at, once in each epoch.
        if self._fresh or (self._images.epoch is not None and self._images.epoch is current_session().epoch):
            return self._images.identity
        return self._list_anew().identity

    @property
    def index_key(self) -> str:
        return self._of_stream(self._images.identity)

    def _still_holds(self, images: Images) -> bool:
        """Adding or removing an image changes the folder. Extracting them all again in place changes these three."""
        with suppress(OSError):
            return images.folder_identity == file_identity(self.name, os.stat(self.name)) and all(
                _stamp(os.stat(self._prefix + images.names[at])) == images.stamps[at]
                for at in (0, len(images.names) // 2, -1)
            )
        return False

    def _list_anew(self) -> Images:
        try:
            status, began_s = os.stat(self.name), time.time()
            images = _list(self.name, file_identity(self.name, status))
        except OSError as error:
            raise unreadable(error.filename or self.name, error) from None
        # A folder's time moves in ticks, so it would not show a change within the tick of its last one.
        settled = began_s - status.st_ctime > (0.05 if status.st_ctime_ns % 10**9 else 2.0)
        if settled and len(images.names) >= _LEAST_REMEMBERED:
            _listed.put(self.place, images, images.names.nbytes + 3 * images.sizes.nbytes)
        return images

    def image_name(self, at: int) -> str:
        return os.fsdecode(self._images.names[at])

    def _image(self, at: int) -> bytes:
        try:
            with open(path := self._prefix + self._images.names[at], "rb", buffering=0) as file:
                data, status = file.read(), os.fstat(file.fileno())
        except OSError as error:
            raise unreadable(os.fsdecode(path), error) from None
        if len(data) != self.sizes[at] or _stamp(status) != self._images.stamps[at]:
            _listed.forget(self.place)
            raise VideoError(self.name, CHANGED)
        return data

    def close(self) -> None:
        pass
