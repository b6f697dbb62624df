"""What may stand for a video: a path, a URL, a member of a tar file, a folder of images, bytes or a file object."""

import io
import os
import re
import stat
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeAlias, TypeGuard

from streamflow.errors import UsageError, VideoError
from streamflow.video.io.archive import LocalMember, split_member
from streamflow.video.io.frame_folder import FrameFolder
from streamflow.video.io.remote.file import RemoteFile
from streamflow.video.io.remote.urls import video_name
from streamflow.video.io.storage import FileObject, LocalFile, Storage, digest, file_identity, unreadable


@dataclass(frozen=True, slots=True, eq=False)
class StoredVideo:
    """A video in a cell of a table, which is named after its row. No two have one name."""

    name: str
    content: Any  # a buffer, or the name of a copy on disk

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.name, self.content if isinstance(self.content, str) else bytes(self.content))


VideoInput: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | StoredVideo

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+::)*[A-Za-z][A-Za-z0-9+.-]+://")


def is_video(item: object) -> bool:
    return isinstance(item, str | os.PathLike | bytes | bytearray | memoryview | StoredVideo) or hasattr(item, "read")


def describe(source: VideoInput) -> str:
    """Return a name for `source` that is fit for errors and logs."""
    if isinstance(source, str | os.PathLike):
        return video_name(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return f"<{len(source)} bytes>"
    name = getattr(source, "name", None)
    return video_name(name) if isinstance(name, str) else f"<{type(source).__name__}>"


def is_url(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and "://" in source and _URL.match(source) is not None


def local_path(source: VideoInput) -> str | None:
    """Return the path of `source` if it names a local file."""
    if isinstance(source, str):
        return None if _URL.match(source) else source
    return os.fsdecode(source) if isinstance(source, os.PathLike) else None


def local_identity(source: VideoInput) -> str | None:
    """Return the identity of a plain local file, which costs one `stat`."""
    if (path := local_path(source)) is not None:
        with suppress(OSError, ValueError):
            if not stat.S_ISDIR((status := os.stat(path)).st_mode):
                return file_identity(path, status)
    return None


def identity(source: VideoInput) -> str:
    """Return a digest that changes when the video does. It costs one `stat`, or for a URL one request."""
    if known := local_identity(source):
        return known
    with closing(open_storage(source)) as storage:
        return storage.identity


def open_storage(source: VideoInput, stream: int = 0) -> Storage:
    storage = _open(source)
    if stream:
        storage.stream, storage.identity, storage.former_identity = stream, digest(storage.identity, stream), None
    return storage


def _open(source: VideoInput) -> Storage:
    if (path := local_path(source)) is not None:
        if member := split_member(path):
            return LocalMember(*member)
        try:
            return LocalFile(path)
        except VideoError:
            if not os.path.isdir(path):
                raise
        return FrameFolder(path)
    if isinstance(source, StoredVideo):
        storage = _open(source.content if isinstance(source.content, str) else bytes(source.content))
        storage.name = source.name
        return storage
    if isinstance(source, str):
        return RemoteFile(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return FileObject(describe(source), io.BytesIO(source))
    if isinstance(source, io.TextIOBase | os.PathLike) or not hasattr(source, "read"):
        raise UsageError(f"A video is a path, a URL, bytes or a binary file object, not {type(source).__name__}.")
    try:
        seekable = source.seekable() if hasattr(source, "seekable") else hasattr(source, "seek")
        return FileObject(describe(source), source if seekable else io.BytesIO(source.read()))
    except (OSError, ValueError) as error:
        raise unreadable(describe(source), error) from error
