"""The cache folder: what streamflow keeps of a file to save time, and can always make again.

Indexes, lengths, the lists of tar files and the videos of a Parquet table are all kept the same way. A kept file is
named after the place of its original, so that of a new version replaces the old. It holds any number of parts:

    parts     their bytes, one after another
    table     24 bytes a part: its offset, its length and its XXH3 checksum
    end       16 bytes: the number of parts, and a digest of the format's version and the original's identity
"""

import os
import re
import struct
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from xxhash import xxh3_64_intdigest

from streamflow.errors import UsageError, VideoError
from streamflow.system import cache_folder
from streamflow.video.io.storage import ByteSpan, LocalFile, digest

DEFAULT_MAX_BYTES = 10 * 2**30
IN_USE_S = 3600.0  # what was used this lately is never removed, even beyond the bound

_VERSION = 1
_KINDS = ("archives", "index", "lengths", "tables")
_OURS = re.compile(r"[0-9a-f]{32}|1-index-")  # the folder may be one in which the user keeps other things
_ROW, _END = struct.Struct("<QQQ"), struct.Struct("<QQ")
_DISK_BLOCK = 2**12
_TRIMS_TO_FILL = 16


class KeptFile:
    """What is kept of the thing at `place`. It counts as absent unless it was written with the same `version`."""

    def __init__(self, kind: str, place: str, *version: object) -> None:
        assert kind in _KINDS
        name = digest(place)
        self.path = f"{cache_folder()}/{kind}/{name[:2]}/{name}"
        self._key = int(digest(_VERSION, place, *version)[:16], 16)

    def read(self, part: int = 0) -> bytes | None:
        """Return a part, or None if it is stale, damaged or gone."""
        with suppress(VideoError), closing(self.open()) as file:
            return self.checked(file, part)
        return None

    def open(self) -> LocalFile:
        file = LocalFile(self.path)
        with suppress(OSError):  # a read-only folder still serves
            status = os.fstat(file.descriptor)
            if time.time() - status.st_atime > IN_USE_S / 10:
                os.utime(self.path, ns=(time.time_ns(), status.st_mtime_ns))
        return file

    def checked(self, file: LocalFile, part: int) -> bytes:
        """Return a part of the open file, or raise `VideoError`."""
        part, offset, count, checksum = self._row(file, part)
        if xxh3_64_intdigest(data := file.read(offset, count), self._key ^ part) != checksum:
            raise VideoError(self.path, "it is damaged.")
        return data

    def span(self, file: LocalFile, part: int) -> ByteSpan:
        return self._row(file, part)[1:3]

    def _row(self, file: LocalFile, part: int) -> tuple[int, int, int, int]:
        """Return the number of a part, where -1 is the last, and its row of the table."""
        parts, key = _END.unpack(file.read(file.size - _END.size, _END.size)) if file.size >= _END.size else (0, 0)
        table = file.size - _END.size - parts * _ROW.size
        if key == self._key and -parts <= part < parts and table >= 0:
            part %= parts
            offset, count, checksum = _ROW.unpack(file.read(table + part * _ROW.size, _ROW.size))
            if offset + count <= table:
                return part, offset, count, checksum
        raise VideoError(self.path, "it is stale or damaged.")

    def write(self, parts: Iterable[bytes]) -> None:
        """Write the file whole or not at all. Raise `OSError` if the folder is full or read-only."""
        most, draft, rows = max_bytes(), f"{self.path}.{uuid.uuid4().hex}", []
        try:
            os.makedirs(os.path.dirname(draft), exist_ok=True)
            with open(draft, "wb") as file:
                for number, part in enumerate(parts):
                    rows.append(_ROW.pack(file.tell(), len(part), xxh3_64_intdigest(part, self._key ^ number)))
                    file.write(part)
                file.write(b"".join(rows) + _END.pack(len(rows), self._key))
                size = file.tell()
            os.replace(draft, self.path)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise
        # Counting the folder takes a while, so it is done by lot: about once for each sixteenth of it that is written.
        if int.from_bytes(os.urandom(8)) % most < max(size, _DISK_BLOCK) * _TRIMS_TO_FILL:
            _trim(most)

    def offer(self, *parts: bytes) -> None:
        """Write the file if that can be done. If not, it only has to be made again next time."""
        with suppress(OSError):
            self.write(parts)


def max_bytes() -> int:
    text = os.environ.get("STREAMFLOW_CACHE_MAX_BYTES") or str(DEFAULT_MAX_BYTES)
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text):
        raise UsageError(f"STREAMFLOW_CACHE_MAX_BYTES must be a number of bytes, such as 50000000000, not {text!r}")
    return int(text)


def _trim(most: int) -> None:
    """Remove the files that have been unused longest, until the rest fit."""
    files = sorted(_kept_files())
    used, in_use_since = sum(size for _, size, _ in files), time.time() - IN_USE_S
    for last_used, size, path in files:
        if used <= most or last_used > in_use_since:
            break
        with suppress(OSError):
            os.unlink(path)
            used -= size


def _kept_files() -> Iterator[tuple[float, int, str]]:
    for kind in _KINDS:
        for folder, _, names in os.walk(cache_folder() / kind):
            for name in names:
                if _OURS.match(name) or _OURS.match(os.path.basename(folder)):
                    with suppress(OSError):
                        status = os.stat(path := os.path.join(folder, name))
                        yield max(status.st_atime, status.st_mtime), max(status.st_size, _DISK_BLOCK), path
