"""Which kind of thing `videos` is, and the listings that it stands for."""

import os
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from streamflow.errors import UsageError, redact, shown_url
from streamflow.sources.dataset import files
from streamflow.sources.dataset.fields import WHOLE_VIDEO
from streamflow.sources.dataset.formats.arrow import as_table, read_arrow, read_parquet, read_parquet_folder
from streamflow.sources.dataset.formats.folders import labelled_by_folder, read_video_folder
from streamflow.sources.dataset.formats.manifest import own_manifest_in, read_manifest
from streamflow.sources.dataset.formats.records import add_record
from streamflow.sources.dataset.formats.shards import read_shards
from streamflow.sources.dataset.listing import Listing, Options, warn
from streamflow.sources.dataset.locate import locate, with_slashes
from streamflow.video.io.archive import split_member
from streamflow.video.io.frame_folder import IMAGE_EXTENSIONS
from streamflow.video.io.inputs import describe, is_data_uri, local_path

_SPREADSHEETS = frozenset({"numbers", "ods", "xls", "xlsx"})
_KINDS = "a file, folder, glob, manifest, table or list"
_OWN_ROWS = -1  # in place of an item's position: each row is an item, at its place


def gather(videos: Any, options: Options) -> tuple[list[tuple[int, Listing]], int | None]:
    """Return the listings, each with the position of the list item that gave it, and the number of items."""
    if isinstance(videos, str | os.PathLike):
        return [(0, listing) for listing in _expand(with_slashes(os.fsdecode(videos)), options)], None
    if (table := as_table(videos)) is not None:
        return [(0, listing) for listing in _expand_table("videos", table, options)], None
    if isinstance(videos, bytes | bytearray) or not isinstance(videos, Iterable) or hasattr(videos, "read"):
        raise UsageError(f"videos must be {_KINDS}, not {type(videos).__name__}")
    items = (
        [videos]
        if isinstance(videos, Mapping)
        else sorted(videos, key=str)
        if isinstance(videos, Set)
        else list(videos)
    )
    return list(_expand_list("videos", items, options)), len(items)


def _expand_table(origin: str, table: Any, options: Options) -> Iterator[Listing]:
    if isinstance(table, list):
        yield from (listing for _, listing in _expand_list(origin, table, options))
    else:
        yield read_arrow(Listing(origin, folder=options.root or ""), table, options)


def _expand_list(origin: str, items: list[Any], options: Options) -> Iterator[tuple[int, Listing]]:
    def finished(rows: Listing) -> tuple[int, Listing]:
        if (options.root is not None or rows.by_id) and rows.contents is None:
            locate(rows)
        return _OWN_ROWS, rows

    rows = Listing(origin, unit="item", folder=options.root or "")
    for place, item in enumerate(items):
        if type(item) not in (str, tuple, dict) and (table := as_table(item)) is not None:
            listings = list(_expand_table(f"{origin}[{place}]", table, options))
        else:
            if hasattr(item, "start_s"):  # one of `loader.videos`
                rows.add(place, item.path, item.label, item[2:])
            else:
                add_record(rows, place, item, options.columns)
            name = rows.paths[-1] = with_slashes(rows.paths[-1], rows.folder)
            if _is_one_video(name) or (rows.contents and rows.contents[-1] is not None):
                continue
            if rows.by_id or (options.root is not None and not _lists_videos(name) and not isinstance(item, str)):
                continue
            listings = list(_expand(name, options))
            _hand_down(rows, listings)
        yield finished(rows)
        yield from ((place, listing) for listing in listings)
        rows = Listing(origin, unit="item", folder=options.root or "")
    yield finished(rows)


def _hand_down(rows: Listing, listings: list[Listing]) -> None:
    """Take the last row off, and give what it says to all the videos that it stands for."""
    label, segment, meta = rows.labels.pop(), rows.segments.pop(), rows.metas.pop() if rows.metas else None
    del rows.paths[-1], rows.places[-1]
    if rows.contents:
        rows.contents.pop()
    for listing in listings:
        count = len(listing.paths)
        if label is not None:
            listing.labels, listing.former_labels, listing.split_folder = [label] * len(listing.labels), None, None
        if segment != WHOLE_VIDEO:
            listing.segments = [segment] * count
        if meta:
            listing.metas = [{**meta, **(own or {})} for own in listing.metas] if listing.metas else [meta] * count


def _lists_videos(name: str) -> bool:
    return files.extension(name) in (*files.MANIFEST_EXTENSIONS, "parquet", "tar") or os.path.isdir(name) or "*" in name


def _is_one_video(name: str) -> bool:
    """Return whether an item of a list is plainly one video. It may be missing: decoding reports that."""
    if not files.is_video_name(name) or name[0] == "~":
        return False
    if not files.is_pattern(name) or files.is_http(name):
        return True
    if files.is_url(name):
        return "*" not in name
    return os.path.lexists(name) or not ("*" in name or "?" in name or files.expand_pattern(name)[1])


def _expand(name: str, options: Options) -> Iterator[Listing]:
    if not name or "\0" in name:
        raise UsageError(f"videos must be {_KINDS}, not {name!r:.80}")
    if is_data_uri(name):
        yield Listing(describe(name), [name], [None], [WHOLE_VIDEO])
        return
    name = local_path(name) or name
    ending = files.extension(name)
    if ending in ("tar", "parquet") and (names := files.expand_range(name)) != [name]:
        yield from _read_each([os.path.expanduser(each) for each in names], ending, options)
        return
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
        if ending in (*files.MANIFEST_EXTENSIONS, "parquet", "tar"):
            yield from _read_each([root + match for match in matches], ending, options)
            return
        if ending in IMAGE_EXTENSIONS:
            warn(
                f"{name}: each image is read as a video of one frame. To read a folder of them as one, name the folder"
            )
        yield labelled_by_folder(root, matches)
    elif is_folder:
        yield from _read_folder(name, options)
    elif not remote and not os.path.lexists(name) and not split_member(name):
        raise UsageError(f"{name:.500}: there is no such file or folder{_looked_in(name)}")
    elif ending in (*files.MANIFEST_EXTENSIONS, "parquet", "tar"):
        yield from _read_each([name], ending, options)
    elif ending in _SPREADSHEETS:
        raise UsageError(redact(f"{name}: a manifest must be text or Parquet. Save this one as CSV"))
    elif name.lower().endswith((".tar.gz", ".tgz")):
        raise UsageError(redact(f"{name}: it is compressed, so it can't be read in place. Unzip it first"))
    else:
        yield Listing(name, [name], [None], [WHOLE_VIDEO])


def _read_each(names: list[str], ending: str, options: Options) -> Iterator[Listing]:
    if ending == "tar":
        yield read_shards(names, options)
    else:
        yield from ((read_parquet if ending == "parquet" else read_manifest)(name, options) for name in names)


def _read_folder(name: str, options: Options) -> Iterable[Listing]:
    prefix = files.as_prefix(name)
    if files.is_lerobot(name):
        raise UsageError(
            f"{shown_url(name)}: this is a LeRobot dataset, whose files join many episodes and cameras. "
            "Read it with sf.lerobot(), or name its videos with a glob to read the files as they are"
        )
    if manifest := own_manifest_in(name):
        return [read_manifest(manifest, options)]
    found, metadata = files.videos_and_metadata(name)
    if found:
        return read_video_folder(prefix, found, {prefix + each for each in metadata}, options)
    shards, folders = files.shards_and_frame_folders(name)
    if shards:
        return [read_shards([prefix + shard for shard in shards], options)]
    if folders:
        return [
            Listing(name, [name], [None], [WHOLE_VIDEO]) if folders == [""] else labelled_by_folder(prefix, folders)
        ]
    if tables := files.tables_in(name):
        return read_parquet_folder(name, tables, options)
    raise UsageError(redact(f"{name}: there are no videos (.mp4, .mkv, .avi and so on) in this folder"))


def _looked_in(name: str) -> str:
    return "" if files.is_url(name) or os.path.isabs(name) else f" (the working folder is {os.getcwd()})"
