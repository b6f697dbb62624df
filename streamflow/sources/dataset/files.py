"""The files of a dataset, on a disk or through fsspec: folders, globs and the text of manifests."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from streamflow.errors import UsageError, VideoError, redact, shown_url
from streamflow.video.io.frame_folder import is_frame_name
from streamflow.video.io.inputs import is_url as is_url
from streamflow.video.io.inputs import local_path
from streamflow.video.io.remote.file import origin_of

VIDEO_EXTENSIONS = frozenset(
    "264 265 3g2 3gp asf avi dav divx dv f4v flv gif h264 h265 hevc insv ivf m2t m2ts m2v m4v mjpeg mjpg "  # noqa: SIM905
    "mkv mod mov mp4 mpeg mpg mts mxf nut ogg ogv qt rm rmvb tod ts vob webm wmv y4m".split()
)
MANIFEST_EXTENSIONS = frozenset({"csv", "json", "jsonl", "list", "lst", "ndjson", "tsv", "txt"})

_BRACES = re.compile(r"\{(?:([0-9]{1,9})\.\.([0-9]{1,9})|([^{}]*,[^{}]*))\}")
_MOST_EXPANDED = 10**6
_LISTED_AT_ONCE = 8
_WILDCARD = re.compile(r"\*+|\?|\[!?\]?[^\]/]*\]")
_ARCHIVE_LITTER = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found"})


def is_http(name: str) -> bool:
    return name[:8].lower().startswith(("http://", "https://"))


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name or ("[" in name and "]" in name)


def extension(name: str) -> str:
    """Return what follows the last dot, in lower case, leaving out a URL's query."""
    if "?" in name and is_url(name):
        name = name.partition("?")[0]
    _, dot, ending = name.rpartition(".")
    return ending.lower() if dot else ""


def is_video_name(name: str) -> bool:
    return extension(name) in VIDEO_EXTENSIONS


def as_prefix(folder: str) -> str:
    """Return `folder` so that a name can be appended to it."""
    return folder if not folder or folder.endswith(("/", os.sep)) else folder + "/"


def videos_and_metadata(folder: str) -> tuple[list[str], set[str]]:
    """Return the videos anywhere under `folder`, relative to it and sorted, and the files named `metadata.*`."""
    names = _files_in(folder)
    return _videos_among(names), {name for name in names if "/metadata." in f"/{name}"}


def videos_and_frame_folders(folder: str) -> tuple[list[str], list[str]]:
    names = _files_in(folder)
    return _videos_among(names), [] if is_url(folder) else _frame_folders_among(names)


def shards_and_frame_folders(folder: str) -> tuple[list[str], list[str]]:
    """Return the tar files and the folders of numbered images under `folder`, where "" is that folder itself."""
    names = _files_in(folder)
    shards = sorted(name for name in names if name[-4:].lower() == ".tar")
    return shards, [] if is_url(folder) else _frame_folders_among(names)


def tables_in(folder: str) -> list[str]:
    """Return the Parquet files under `folder`. Spark and Hive start the names of all that is not data with "_"."""
    return sorted(name for name in _files_in(folder) if extension(name) == "parquet" and "/_" not in f"/{name}")


def is_lerobot(folder: str) -> bool:
    """Return whether `folder` is a LeRobot dataset, whose video files are not samples."""
    try:
        return b'"codebase_version"' in read_bytes(as_prefix(folder) + "meta/info.json")
    except UsageError:
        return False


def has_frames(folder: str) -> bool:
    try:
        with os.scandir(folder) as children:
            return any(is_frame_name(child.name) for child in children)
    except (OSError, ValueError):
        return False


def _videos_among(names: list[str]) -> list[str]:
    return sorted(name for name in names if name.rpartition(".")[2].lower() in VIDEO_EXTENSIONS)


def _frame_folders_among(names: list[str]) -> list[str]:
    folders: set[str] = set()
    for name in names:
        folder, _, file = name.rpartition("/")
        if folder not in folders and is_frame_name(file):
            folders.add(folder)
    return sorted(folders - {""} or folders)


def expand_pattern(pattern: str) -> tuple[str, list[str]]:
    """Return the folder in which a glob's wildcards start, and its matches, relative to that and sorted.

    A matching folder stands for the videos in it. Files that aren't videos match only by their own extension.
    """
    parts = pattern.replace(os.sep, "/").rstrip("/").split("/")
    fixed = 0
    while fixed < len(parts) - 1 and (not is_pattern(parts[fixed]) or os.path.isdir("/".join(parts[: fixed + 1]))):
        fixed += 1
    root, parts = "".join(f"{part}/" for part in parts[:fixed]), parts[fixed:]

    stem, dot, ending = parts[-1].rpartition(".")
    names_extension = bool(dot) and not is_pattern(ending)
    last = f"{_translate(stem)}\\.(?i:{re.escape(ending)})" if names_extension else _translate(parts[-1])
    folders = ["(?:[^/]+/)*" if part == "**" else f"{_translate(part)}/" for part in parts[:-1]]
    matches = re.compile("".join(folders) + last + ("" if names_extension else "(?:/.*)?"), re.DOTALL).fullmatch

    leading = parts[: parts.index("**")] if "**" in parts else parts
    levels = [re.compile(_translate(part), re.DOTALL) for part in leading]
    names = _files_in(root, levels) if is_url(root) or os.path.isdir(root or ".") else []
    found = sorted(name for name in names if matches(name) and (names_extension or is_video_name(name)))
    if not found and not is_url(root):
        found = [folder for folder in _frame_folders_among(names) if matches(folder)]
    return root, found


def expand_range(name: str) -> list[str]:
    """Return the names that `shard-{000..127}.tar` or `{train,test}-{0..9}.tar` stands for."""
    if "{" not in name or os.path.lexists(name):
        return [name]
    names: list[str] = []
    pending = [name]
    while pending:
        if not (braces := _BRACES.search(each := pending.pop())):
            names.append(each)
            continue
        first, last, listed = braces.groups()
        choices = range(int(first), int(last) + 1) if listed is None else listed.split(",")
        if not 0 < len(choices) <= _MOST_EXPANDED - len(names) - len(pending):
            raise UsageError(f"{shown_url(name):.500}: a range must go up, and there may be at most a million names")
        before, after = each[: braces.start()], each[braces.end() :]
        pending += [before + str(choice).zfill(len(first or "")) + after for choice in reversed(choices)]
    return list(dict.fromkeys(names))


def is_remote_folder(url: str) -> bool:
    """Return whether fsspec, if it is installed and knows the protocol, takes `url` for a folder."""
    try:
        import fsspec
    except ImportError:
        return False
    if re.split(":", url, maxsplit=1)[0] not in fsspec.available_protocols():
        return False
    filesystem, path = _filesystem(url)
    try:
        return bool(filesystem.isdir(path))
    except Exception as error:  # each fsspec back end has errors of its own
        raise UsageError(redact(f"{url}: can't be listed: {error}")) from None


def read_bytes(name: str) -> bytes:
    """Return the contents of a local file or a URL."""
    try:
        if (path := local_path(name)) is None:
            return origin_of(name).whole()
        with open(path, "rb") as file:
            return file.read()
    except VideoError as error:
        raise UsageError(f"{error.path}: can't be read: {error.cause}") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{name:.500}: can't be read: {getattr(error, 'strerror', None) or error}") from None


def _translate(part: str) -> str:
    """Return the regular expression for one folder or file name of a glob."""
    pieces, position = [], 0
    for wildcard in _WILDCARD.finditer(part):
        pieces += [re.escape(part[position : wildcard.start()]), _translate_wildcard(wildcard[0])]
        position = wildcard.end()
    return "".join(pieces) + re.escape(part[position:])


def _translate_wildcard(wildcard: str) -> str:
    if wildcard[0] != "[":
        return "[^/]" if wildcard == "?" else "[^/]*"
    negated = wildcard[1] == "!"
    members = re.escape(wildcard[1 + negated : -1]).replace("\\-", "-")
    choice = f"[{'^/' if negated else ''}{members}]"
    try:
        re.compile(choice)
    except re.error:
        return re.escape(wildcard)
    # "clip [1080p]*" more often means those very brackets than one of five characters, so both match.
    return f"(?:{choice}|{re.escape(wildcard)})"


def _files_in(folder: str, levels: Sequence[re.Pattern[str]] = ()) -> list[str]:
    """Return the visible files under `folder`, going at depth *n* only into folders that match `levels[n]`."""
    if is_url(folder):
        return _remote_files_in(folder, levels)
    prefix = as_prefix(folder) or "./"
    files: list[str] = []
    pending: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
    while pending:
        relative, ancestors = pending.pop()
        depth = len(ancestors)
        try:
            status = os.stat(prefix + relative)
            if (identity := (status.st_dev, status.st_ino)) in ancestors:  # a link back up the tree
                continue
            with os.scandir(prefix + relative) as children:
                for child in children:
                    name = child.name
                    if name[0] == ".":
                        continue
                    if not child.is_dir():
                        files.append(relative + name)
                    elif name not in _ARCHIVE_LITTER and (depth >= len(levels) or levels[depth].fullmatch(name)):
                        pending.append((f"{relative}{name}/", (*ancestors, identity)))
        except OSError as error:
            raise UsageError(f"{error.filename or prefix + relative}: can't be listed: {error.strerror}") from None
    return files


def _remote_files_in(url: str, levels: Sequence[re.Pattern[str]]) -> list[str]:
    filesystem, root = _filesystem(url)
    found, folders = [], [root]
    try:
        with ThreadPoolExecutor(_LISTED_AT_ONCE, "streamflow-list") as pool:
            for level in levels:
                listings = pool.map(partial(filesystem.ls, detail=True), folders)
                children = [
                    (child["name"].rstrip("/"), child["type"])
                    for folder, listed in zip(folders, listings, strict=True)
                    for child in listed
                    if child["name"].rstrip("/") != folder.rstrip("/")  # a bucket may hold a marker of the folder
                ]
                found += [name for name, kind in children if kind != "directory"]
                folders = [
                    name for name, kind in children if kind == "directory" and level.fullmatch(name.rpartition("/")[2])
                ]
            found += [name for below in pool.map(filesystem.find, folders) for name in below]
    except FileNotFoundError:
        return []
    except Exception as error:  # each fsspec back end has errors of its own
        raise UsageError(redact(f"{shown_url(url)}: can't be listed: {error}")) from None
    names = (path.removeprefix(root).lstrip("/") for path in found)
    return [name for name in names if "/." not in f"/{name}" and _ARCHIVE_LITTER.isdisjoint(name.split("/"))]


def _filesystem(url: str) -> tuple[Any, str]:
    from streamflow.video.io.remote.buckets import file_system  # it is slow to import

    try:
        return file_system(url)
    except VideoError as error:
        raise UsageError(f"{error.path}: {error.cause.removeprefix('it ')}") from None
