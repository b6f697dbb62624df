"""A folder of numbered images as one video, whose bytes are those of the images one after another."""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate

from streamflow.errors import VideoError
from streamflow.video.io.storage import CHANGED, Storage, digest, unreadable

IMAGE_EXTENSIONS = frozenset({"bmp", "jpeg", "jpg", "png", "webp"})
FRAME_FOLDER_RATE = 30.0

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


class FrameFolder(Storage):
    lasting = False  # its index is made from the listing, which is quicker than reading one

    def __init__(self, path: str) -> None:
        self.name = path
        self._prefix = os.path.join(path, "")
        try:
            self.files = _in_order(os.listdir(path), path)
            statuses = [os.stat(self._prefix + name) for name in self.files]
        except OSError as error:
            raise unreadable(error.filename or path, error) from None
        self.sizes = [status.st_size for status in statuses]
        self._modified = [status.st_mtime_ns for status in statuses]
        self.offsets = [0, *accumulate(self.sizes)]
        self.size = self.offsets.pop()
        self.identity = digest(os.path.abspath(path), self.files, self.sizes, self._modified)

    def missing_numbers(self) -> int:
        """Return how many numbers are left out, if the images are mostly numbered one by one."""
        numbers = [int(_DIGITS.findall(name)[-1]) for name in self.files]
        missing = numbers[-1] - numbers[0] + 1 - len(numbers)
        return missing if 0 < missing < len(numbers) / 2 and numbers == sorted(numbers) else 0

    def read(self, offset: int, count: int) -> bytes:
        end, parts = min(offset + count, self.size), []
        while offset < end:
            at = bisect_right(self.offsets, offset) - 1
            try:
                with open(self._prefix + self.files[at], "rb", buffering=0) as file:
                    data, status = file.read(), os.fstat(file.fileno())
            except OSError as error:
                raise unreadable(self._prefix + self.files[at], error) from None
            if len(data) != self.sizes[at] or status.st_mtime_ns != self._modified[at]:
                raise VideoError(self.name, CHANGED)
            parts.append(data[offset - self.offsets[at] : end - self.offsets[at]])
            offset = self.offsets[at] + len(data)
        return b"".join(parts)

    def close(self) -> None:
        pass
