"""Digests of a dataset's rows, which stay the same when the whole dataset moves. Saved states hold them."""

import hashlib
import json
import os
import posixpath
from collections.abc import Sequence, Set
from typing import Any

from streamflow.sources.dataset import files
from streamflow.sources.dataset.fields import FRAME_COLUMNS
from streamflow.video.io.remote.urls import unsigned, without_credentials
from streamflow.video.request import cameras_of


def of_rows(
    entries: Sequence[Any], classes: Sequence[str] | None, labels: Sequence[Any] | None = None, *, signed: bool = False
) -> str:
    """Return that of the files, labels and segments, with `labels` in place of the entries' own.

    With `signed`, a URL with no extension keeps a part of its signature, as in some states of version 1.
    """
    here, entries = files.as_prefix(os.getcwd()), list(entries)
    paths = [full_name(entry[0], here, signed) for entry in entries]
    first, last = min(paths, default=""), max(paths, default="")  # what these two share, all do
    same = next((at for at, pair in enumerate(zip(first, last, strict=False)) if pair[0] != pair[1]), len(first))
    shared = first.rfind("/", 0, same) + 1
    digest = hashlib.sha256("\0".join([path[shared:] for path in paths]).encode(errors="surrogatepass"))
    columns = [[entry[column] for entry in entries] for column in range(1, 6)]
    columns[0] = columns[0] if labels is None else list(labels)
    digest.update(json.dumps([classes, columns], default=plain_value, skipkeys=True).encode())
    return digest.hexdigest()[:32]


def of_details(entries: Sequence[Any], metas: Sequence[Any], contents: Sequence[Any]) -> str | None:
    """Return that of all else that decides a row's frames: its times, its cameras, and the size of its bytes."""
    digest, here = hashlib.sha256(), files.as_prefix(os.getcwd())

    def add(*detail: Any) -> None:
        digest.update(json.dumps(detail, default=plain_value).encode())

    for row, meta in enumerate(metas):
        for name in FRAME_COLUMNS:
            if meta and name in meta:
                add(row, name, meta[name])
        for name, video, *rest in cameras_of(meta):
            add(row, name, _beside(entries[row].path, video, here), rest)
    for row, content in enumerate(contents):
        if not isinstance(content, str | None):
            add(row, len(content))
    return None if digest.digest() == hashlib.sha256().digest() else digest.hexdigest()[:32]


def full_name(path: str, here: str, signed: bool = False) -> str:
    """`here` is the working folder, as a prefix. A URL loses what may be renewed."""
    if files.is_url(path):
        return (
            path.partition("?")[0]
            if files.is_video_name(path)
            else without_credentials(path if signed else unsigned(path))
        )
    path = path if path[0] == "/" else here + path
    return os.path.normpath(path).replace(os.sep, "/") if "/." in path or "//" in path or "\\" in path else path


def _beside(first: str, video: Any, here: str) -> str | int:
    """Name a camera's file by the way to it from the row's first, which stays when both move."""
    if not isinstance(video, str):
        return len(video) if isinstance(video, bytes) else 0
    return posixpath.relpath(full_name(video, here), posixpath.dirname(full_name(first, here)) or ".")


def plain_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Set):
        return sorted(map(repr, value))
    text = repr(value)
    return type(value).__qualname__ if " at 0x" in text else text  # an address changes with every run
