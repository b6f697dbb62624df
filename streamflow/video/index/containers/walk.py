"""What the walks over each container's structure share."""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias

from streamflow.video.io.storage import Storage

CUT_SHORT = "the file is cut short; only the frames that are there can be read."

_WINDOW_BYTES = 2**14

# Yields each offset that it reaches, and returns how many video packets it passed, or 0 if it doesn't count them.
Walk: TypeAlias = Generator[int, None, int]


class StreamNumbers(NamedTuple):
    """Which stream is the video."""

    place: int
    id: int  # the container's own number for it


class StructureError(Exception):
    """Its text is the warning."""


def broken_at(offset: int) -> StructureError:
    return StructureError(
        f"the file is damaged near byte {offset:,}; frames that were lost there are not counted, "
        "so later ones may have lower numbers."
    )


class Overlaid(Storage):
    """A file as FFmpeg is to see it, with `data` in place of the bytes at `offset`, which may be its end."""

    def __init__(self, storage: Storage, offset: int, data: bytes) -> None:
        self.name, self.size, self.stream = storage.name, max(storage.size, offset + len(data)), storage.stream
        self._storage, self._offset, self._data = storage, offset, data

    def read(self, offset: int, count: int) -> bytes:
        stored = self._storage.read(offset, count)
        if not -len(self._data) < (at := self._offset - offset) < count:
            return stored
        return (stored[: max(at, 0)] + self._data[max(-at, 0) :] + stored[at + len(self._data) :])[:count]

    def close(self) -> None:
        pass


class FileBytes:
    """A file, for reading many small headers."""

    def __init__(self, storage: Storage) -> None:
        self.size = storage.size
        self.stream = storage.stream  # which of its video streams is meant
        self.storage = storage
        self.parsed: dict[object, list[Any]] = {}  # what its reader would rather not parse twice
        self._start, self._window = 0, b""

    def at(self, offset: int, count: int) -> bytes:
        """Return `count` bytes, or fewer at the end."""
        if 0 <= (at := offset - self._start) <= len(self._window) - count:
            return self._window[at : at + count]
        if offset >= self.size:
            return b""
        count = min(count, self.size - offset)
        if offset < self._start or offset + count > self._start + len(self._window):
            self._start, self._window = offset, self.storage.read(offset, max(count, _WINDOW_BYTES))
        return self._window[offset - self._start : offset - self._start + count]

    def whole(self, offset: int, count: int) -> bytes:
        self.must_reach(offset + count)
        return self.at(offset, count)

    def must_reach(self, end: int) -> None:
        if end > self.size:
            raise StructureError(CUT_SHORT)
