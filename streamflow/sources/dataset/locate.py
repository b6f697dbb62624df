"""From a row's path or id, as it is written, to its file."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from streamflow.sources.dataset.fields import WHOLE_VIDEO
from streamflow.sources.dataset.files import (
    VIDEO_EXTENSIONS,
    as_prefix,
    extension,
    has_frames,
    is_http,
    is_url,
    is_video_name,
    videos_and_frame_folders,
)
from streamflow.sources.dataset.listing import Listing, parsed, warn
from streamflow.video.io.frame_folder import FRAME_FOLDER_RATE
from streamflow.video.io.inputs import local_path

_PARSED_COLUMNS = ("times", "indices", "cameras")


def folder_of(manifest: str) -> str:
    origin = manifest.partition("?")[0] if is_http(manifest) else manifest
    return origin[: origin.replace(os.sep, "/").rfind("/") + 1]


def resolve(folder: str, path: str) -> str:
    """Return the path of a file that a manifest in `folder` names. An ordinary one costs no look at the disk."""
    if ":" in path:
        if (local := local_path(path)) is None or is_url(path):
            return path
        path = local
    path = with_slashes(path, folder) if "\\" in path else path
    if path.startswith("~/"):
        path = os.path.expanduser(path)
    if path[0] == "/" or (os.name == "nt" and os.path.isabs(path)):
        located = "/".join(folder.split("/")[:3]) + path if is_http(folder) else path
    else:
        located = folder + path
    return located if path.isascii() or is_url(folder) else _respell(located)


def with_slashes(name: str, folder: str = "") -> str:
    """Return a path from Windows as it is written here, unless a file does have a backslash in its name."""
    if "\\" not in name or is_url(name) or os.path.lexists(os.path.join(folder, name)):
        return name
    return name.replace("\\", "/")


def first_camera(cameras: Any) -> Any:
    """Return the path of a row's first camera, or None."""
    camera = next(iter(cameras.values()), None) if isinstance(cameras, Mapping) else None
    return camera.get("path") if isinstance(camera, Mapping) else camera


def finished_meta(metas: Sequence[Any], folder: str, row: int) -> Any:
    """Return a row's other columns, with those that choose frames as lists, and its cameras' paths resolved."""
    meta = metas[row]
    if not meta or not any(name in meta for name in _PARSED_COLUMNS):
        return meta
    meta = {name: parsed(cell) if name in _PARSED_COLUMNS else cell for name, cell in meta.items()}

    def resolved(camera: Any) -> Any:
        if isinstance(camera, Mapping):
            return {key: resolved(value) if key == "path" else value for key, value in camera.items()}
        return resolve(folder, os.fsdecode(camera)) if isinstance(camera, str | os.PathLike) and camera else camera

    if isinstance(meta.get("cameras"), Mapping):
        meta["cameras"] = {name: resolved(camera) for name, camera in meta["cameras"].items()}
    return meta


def locate(listing: Listing, *, own_folder: bool = False) -> None:
    """Replace each path as written by the path of its file. `own_folder` says that the manifest lies there."""
    folder, paths, unnamed = listing.folder, listing.paths, []
    local = not is_url(folder)
    for row, path in enumerate(paths):
        path = paths[row] = with_slashes(path, folder) if "\\" in path else path
        located = resolve(folder, path)
        if not listing.by_id and (
            is_video_name(path) or not local or local_path(path) is None or os.path.isfile(located)
        ):
            paths[row] = located
        else:
            unnamed.append(row)
    if not unnamed:
        return
    first = resolve(folder, paths[unnamed[0]])
    # Going through millions of images, to find folders that are just where the rows say, would take minutes.
    if has_frames(first) and not any(os.path.exists(f"{first}.{ending}") for ending in VIDEO_EXTENSIONS):
        for row in (there := [row for row in unnamed if os.path.isdir(resolve(folder, paths[row]))]):
            paths[row] = resolve(folder, paths[row])
        if len(there) < len(unnamed) / 2 or len(unnamed) < len(paths):
            _locate_by_stem(listing, sorted(set(unnamed) - set(there)), folder, own_folder)
        else:
            for row in set(unnamed) - set(there):
                paths[row] = resolve(folder, paths[row])
    else:
        _locate_by_stem(listing, unnamed, folder, own_folder)
    if listing.segments[row := unnamed[0]][:2] != (None, None) and has_frames(paths[row]):
        cause = f"the segment is in seconds, and a folder of images is taken to have {FRAME_FOLDER_RATE:g} a second"
        warn(listing.error_in_row(row, f"{cause}. If yours have another rate, give start_frame and end_frame"))


def _respell(path: str) -> str:
    """Return the spelling under which a path from macOS exists here."""
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.lexists, spellings), path)


def _locate_by_stem(listing: Listing, rows: Sequence[int], folder: str, own_folder: bool) -> None:
    """Find the files of rows that give an id, or a name with no extension."""
    by_id = listing.by_id
    if len(rows) < len(listing.paths) / 2:
        for row in rows:
            name = listing.paths[row]
            if not re.fullmatch(r"\w{1,5}", extension(name)) and not has_frames(resolve(folder, name)):
                raise listing.error_in_row(row, f"{name!r} is not a file, nor the name of a video")
            listing.paths[row] = os.path.join(folder, name)
        return

    if own_folder and not is_url(folder) and os.path.basename(os.path.abspath(folder)).lower() == "annotations":
        folder = as_prefix(os.path.dirname(os.path.abspath(folder)))
    files: dict[str, str] = {}
    twins: dict[str, str] = {}
    videos, frame_folders = ([], []) if is_http(folder) else videos_and_frame_folders(folder)
    stems = {name: name[: name.rfind(".")] for name in videos}
    taken = {stem.rpartition("/")[2] for stem in stems.values()}
    stems |= {name: name for name in frame_folders if name.rpartition("/")[2] not in taken}
    for name, stem in stems.items():
        short = stem[stem.rfind("/") + 1 :]
        if files.setdefault(short, name) is not name:
            twins[short] = name
        if not by_id:
            files.setdefault(stem, name)

    found, first_name = 0, ""
    for row in rows:
        name = stem = listing.paths[row]
        start_s, end_s = listing.segments[row][:2]
        if name not in files and f"v_{name}" in files:  # as ActivityNet names its downloads
            stem = f"v_{name}"
        elif by_id and start_s is not None and end_s is not None:
            # Kinetics' downloads are already cut to the segment, and say so in their names.
            trimmed = f"{name}_{int(start_s):06d}_{int(end_s):06d}"
            if trimmed in files or name not in files:
                stem, listing.segments[row] = trimmed, WHOLE_VIDEO
        if stem in twins and not os.path.samefile(folder + files[stem], folder + twins[stem]):
            raise listing.error_in_row(row, f"{name!r} could be {files[stem]} or {twins[stem]}. List the full paths")
        found += stem in files
        first_name = first_name or name
        listing.paths[row] = folder + (files.get(stem) or (f"{stem}.mp4" if by_id else stem))
    if not found:
        cause = f"no video named {first_name!r} is under {folder or './'}, nor are those of the other rows"
        raise listing.error_in_row(
            rows[0], f"{cause}. Say where the videos are with root=, or which column names them with columns="
        )
