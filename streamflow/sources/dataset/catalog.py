"""From whatever `videos` is (a file, folder, glob, manifest or list) to one ordered list of labelled files."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamflow.errors import UsageError, redact
from streamflow.sources.dataset import files
from streamflow.sources.dataset.fields import WHOLE_VIDEO, Listing
from streamflow.sources.dataset.labels import Classes, class_names, class_numbers, classes_of
from streamflow.sources.dataset.manifest import add_record, own_manifest_in, read_manifest
from streamflow.video.io.remote.urls import unsigned

_SPREADSHEETS = frozenset({"numbers", "ods", "parquet", "xls", "xlsx"})


class Entry(NamedTuple):
    """One video, or one segment of it. Ends are exclusive."""

    path: str
    label: Any = None
    start_s: float | None = None
    end_s: float | None = None
    start_frame: int | None = None
    end_frame: int | None = None


@dataclass(frozen=True)
class Catalog:
    """A dataset's entries, in order, and the class name of each class number."""

    entries: Sequence[Entry] = field(repr=False)
    classes: tuple[str, ...] | None = None

    def fingerprint(self, *, signed: bool = False) -> str:
        """Return a digest of the files, labels and segments that stays the same when the whole dataset moves.

        `signed` gives that of the first release, in which a URL with no extension kept a part of its signature.
        """
        here = files.as_prefix(os.getcwd())
        paths = [_full_name(entry[0], here, signed) for entry in self.entries]
        shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  (commonpath refuses URLs beside files)
        digest = hashlib.sha256("\0".join([path[shared:] for path in paths]).encode(errors="surrogatepass"))
        columns = [[entry[column] for entry in self.entries] for column in range(1, len(Entry._fields))]
        digest.update(json.dumps([self.classes, columns], default=_plain_value, skipkeys=True).encode())
        return digest.hexdigest()[:32]


def find_videos(videos: Any, *, classes: Classes | None = None) -> Catalog:
    """Return the catalog of a file, URL, folder, glob or manifest, or of a list of those, of tuples or of dicts.

    Class names become their positions in `classes`, which by default are the sorted names. No video is opened.
    """
    if isinstance(videos, Catalog):
        if classes is not None and class_names(classes) != videos.classes:
            raise UsageError("this catalog's labels are already numbered: pass classes= to find_videos()")
        return videos
    names = None if classes is None else class_names(classes)
    if isinstance(videos, str | os.PathLike):
        listings = list(_expand(os.fspath(videos), names))
    elif isinstance(videos, Mapping):
        listings = list(_expand_list([videos], names))
    elif isinstance(videos, Iterable) and not isinstance(videos, bytes | bytearray) and not hasattr(videos, "read"):
        listings = list(_expand_list(sorted(videos, key=str) if isinstance(videos, Set) else videos, names))
    else:
        raise UsageError(f"videos must be a file, folder, glob, manifest or list, not {type(videos).__name__}")
    if not any(listing.paths for listing in listings):
        raise UsageError("the list of videos is empty")

    names = names or classes_of(listings)
    entries: list[Entry] = []
    for listing in listings:
        labels = listing.labels if names is None else class_numbers(listing, names)
        rows = zip(listing.paths, labels, listing.segments, strict=True)
        entries += [tuple.__new__(Entry, (path, label, *segment)) for path, label, segment in rows]
    return Catalog(entries, names)


def _expand_list(items: Iterable[Any], classes: tuple[str, ...] | None) -> Iterator[Listing]:
    rows = Listing("videos", unit="item")
    for place, item in enumerate(items):
        if isinstance(item, Entry):
            rows.add(place, item.path, item.label, item[2:])
        else:
            add_record(rows, place, item)
        if _is_one_video(name := rows.paths[-1]):
            continue
        label, segment = rows.labels.pop(), rows.segments.pop()
        del rows.paths[-1], rows.places[-1]
        yield rows
        for listing in _expand(name, classes):
            if label is not None:
                listing.labels = [label] * len(listing.paths)
            if segment != WHOLE_VIDEO:
                listing.segments = [segment] * len(listing.paths)
            yield listing
        rows = Listing("videos", unit="item")
    yield rows


def _is_one_video(name: str) -> bool:
    """Return whether an item of a list is plainly one video. It may be missing: decoding reports that."""
    if not files.is_video_name(name) or name[0] == "~":
        return False
    if not files.is_pattern(name) or files.is_http(name):
        return True
    if files.is_url(name):
        return "*" not in name
    return os.path.lexists(name) or not ("*" in name or "?" in name or files.expand_pattern(name)[1])


def _expand(name: str, classes: tuple[str, ...] | None) -> Iterator[Listing]:
    if not name or "\0" in name:
        raise UsageError(f"videos must be a file, folder, glob, manifest or list, not {name!r}")
    remote = files.is_url(name)
    if remote:
        is_glob = "*" in name and not files.is_http(name)
        is_file = files.is_http(name) or files.is_video_name(name)
        is_folder = not is_glob and not is_file and files.is_remote_folder(name)
    else:
        name = name if os.path.lexists(name) else os.path.expanduser(name)
        is_glob = files.is_pattern(name) and not os.path.lexists(name)
        is_folder = os.path.isdir(name)

    if is_glob:
        root, matches = files.expand_pattern(name)
        if not matches:
            raise UsageError(redact(f"{name}: no video matches this pattern{_looked_in(name)}"))
        if files.extension(name) in files.MANIFEST_EXTENSIONS:
            yield from (read_manifest(root + match, classes) for match in matches)
        else:
            yield _labelled_by_folder(root, matches)
    elif is_folder:
        if manifest := own_manifest_in(name):
            yield read_manifest(manifest, classes)
        elif found := files.videos_in(name):
            yield _labelled_by_folder(files.as_prefix(name), found)
        else:
            raise UsageError(redact(f"{name}: there are no videos (.mp4, .mkv, .avi and so on) in this folder"))
    elif not remote and not os.path.lexists(name):
        raise UsageError(f"{name}: there is no such file or folder{_looked_in(name)}")
    elif files.extension(name) in files.MANIFEST_EXTENSIONS:
        yield read_manifest(name, classes)
    elif files.extension(name) in _SPREADSHEETS:
        raise UsageError(redact(f"{name}: a manifest must be text. Save this one as CSV"))
    else:
        yield Listing(name, [name], [None], [WHOLE_VIDEO])


def _looked_in(name: str) -> str:
    return "" if files.is_url(name) or os.path.isabs(name) else f" (the working folder is {os.getcwd()})"


def _labelled_by_folder(root: str, names: list[str]) -> Listing:
    labels = [name[:slash] if (slash := name.find("/")) > 0 else None for name in names]
    return Listing(root, [root + name for name in names], labels, [WHOLE_VIDEO] * len(names))


def _full_name(path: str, here: str, signed: bool) -> str:
    if files.is_url(path):
        return path.partition("?")[0] if files.is_video_name(path) else redact(path if signed else unsigned(path))
    path = path if path[0] == "/" else here + path
    return os.path.normpath(path).replace(os.sep, "/") if "/." in path or "//" in path or "\\" in path else path


def _plain_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Set):
        return sorted(map(repr, value))
    text = repr(value)
    return type(value).__qualname__ if " at 0x" in text else text  # an address changes with every run
