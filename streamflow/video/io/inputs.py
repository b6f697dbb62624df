"""What may stand for a video: a path, a URL, bytes or a file object."""

import io
import os
import re
from contextlib import closing
from typing import BinaryIO, TypeAlias, TypeGuard

from streamflow.errors import UsageError, redact
from streamflow.video.io.remote.file import RemoteFile
from streamflow.video.io.storage import FileObject, LocalFile, Storage, file_identity, unreadable

VideoInput: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+::)*[A-Za-z][A-Za-z0-9+.-]+://")


def is_video(item: object) -> bool:
    return isinstance(item, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(item, "read")


def describe(source: VideoInput) -> str:
    """Return a name for `source` that is fit for errors and logs."""
    if isinstance(source, str | os.PathLike):
        return redact(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return f"<{len(source)} bytes>"
    name = getattr(source, "name", None)
    return redact(name) if isinstance(name, str) else f"<{type(source).__name__}>"


def is_url(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and "://" in source and _URL.match(source) is not None


def local_path(source: VideoInput) -> str | None:
    """Return the path of `source` if it names a local file."""
    if isinstance(source, str):
        return None if _URL.match(source) else source
    return os.fsdecode(source) if isinstance(source, os.PathLike) else None


def identity(source: VideoInput) -> str:
    """Return a digest that changes when the video does. It costs one `stat`, or for a URL one request."""
    if (path := local_path(source)) is not None:
        try:
            return file_identity(path, os.stat(path))
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from None
    with closing(open_storage(source)) as storage:
        return storage.identity


def open_storage(source: VideoInput) -> Storage:
    if (path := local_path(source)) is not None:
        return LocalFile(path)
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
