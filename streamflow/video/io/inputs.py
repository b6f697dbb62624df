"""What may stand for a video: a path, a URL, a member of a tar file, a folder of images, bytes or a file object."""

import base64
import io
import os
import re
import stat
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeAlias, TypeGuard
from urllib.parse import unquote_to_bytes

from streamflow.errors import UsageError, VideoError
from streamflow.video.io.archive import LocalMember, split_member
from streamflow.video.io.frame_folder import FrameFolder
from streamflow.video.io.remote.file import RemoteFile
from streamflow.video.io.remote.urls import video_name
from streamflow.video.io.storage import LocalFile, Storage, file_identity, unreadable
from streamflow.video.io.table import CellFile, ImageColumn, is_table
from streamflow.video.io.uploads import BytesFile, FileObject


@dataclass(frozen=True, slots=True, eq=False)
class StoredVideo:
    """A video in a cell of a table, which is named after its row. No two have one name."""

    name: str
    content: Any  # a buffer, or the name of its cell in a Parquet file

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.name, self.content if isinstance(self.content, str) else bytes(self.content))


VideoInput: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | StoredVideo

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_FILE_URI = re.compile(r"file://(localhost(?=/))?", re.IGNORECASE)
_DATA_URI = re.compile(r"data:[\w.+-]*/?[\w.+-]*(;[^,]{0,200})?,", re.IGNORECASE)


def is_video(item: object) -> bool:
    return isinstance(item, str | os.PathLike | bytes | bytearray | memoryview | StoredVideo) or hasattr(item, "read")


def describe(source: VideoInput) -> str:
    """Return a name for `source` that is fit for errors and logs."""
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        return f"<a data: URI of {len(name)} characters>" if is_data_uri(name) else video_name(name)
    if isinstance(source, bytes | bytearray | memoryview):
        return f"<{len(source)} bytes>"
    own = getattr(source, "name", None)
    return video_name(own) if isinstance(own, str) else f"<{type(source).__name__}>"


def is_url(source: object) -> TypeGuard[str]:
    """Return whether `source` names something remote."""
    return isinstance(source, str) and "://" in source and bool(_URL.match(source)) and not _FILE_URI.match(source)


def is_data_uri(name: str) -> bool:
    return _DATA_URI.match(name) is not None


def local_path(source: VideoInput) -> str | None:
    """Return the path of `source` if it names a local file."""
    if not isinstance(source, str):
        return os.fsdecode(source) if isinstance(source, os.PathLike) else None
    if ":" not in source:
        return source
    if uri := _FILE_URI.match(source):
        from urllib.request import url2pathname  # it is slow to import

        path = source[uri.end() :]
        # fsspec's own file:// names have no escapes, so a file that has the very name comes first.
        return path if os.path.lexists(path) else url2pathname(path)
    return None if _URL.match(source) or is_data_uri(source) else source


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
        storage.stream, storage.former_identity = stream, None
    return storage


def _open(source: VideoInput) -> Storage:
    path = local_path(source)
    member = split_member(name) if (name := path or (source if is_url(source) else None)) else None
    if member and is_table(member[0]):
        return _open_in_table(*member)
    if path is not None:
        if member:
            return LocalMember(*member)
        try:
            return LocalFile(path)
        except VideoError:
            if not os.path.isdir(path):
                raise
        return FrameFolder(path)
    if isinstance(source, StoredVideo):
        storage = _open(source.content) if isinstance(source.content, str) else BytesFile("", source.content)
        storage.name = source.name
        return storage
    if isinstance(source, str):
        return BytesFile(describe(source), _content_of(source)) if is_data_uri(source) else RemoteFile(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return BytesFile(describe(source), source)
    if isinstance(source, io.TextIOBase | os.PathLike) or not hasattr(source, "read"):
        raise UsageError(f"A video is a path, a URL, bytes or a binary file object, not {type(source).__name__}.")
    try:
        seekable = source.seekable() if hasattr(source, "seekable") else hasattr(source, "seek")
        return FileObject(describe(source), source) if seekable else BytesFile(describe(source), source.read())
    except (OSError, ValueError) as error:
        raise unreadable(describe(source), error) from error


def _open_in_table(name: str, member: str) -> Storage:
    with ExitStack() as stack:
        table = stack.enter_context(closing(_open(name)))
        if "/" in member:
            return CellFile(table, member)
        column = ImageColumn(table, member)
        stack.pop_all()
        return column


def _content_of(uri: str) -> bytes:
    head, _, text = uri.partition(",")
    try:
        return base64.b64decode(unquote_to_bytes(text)) if head.endswith(";base64") else unquote_to_bytes(text)
    except ValueError as error:
        raise VideoError(describe(uri), f"it is not valid base64 ({error}).") from None
