"""Videos that lie in a tar file, read in place. One is named `shard.tar#member.mp4`."""

import json
import os
import re
import tarfile
from contextlib import closing
from typing import NamedTuple

from streamflow.errors import VideoError
from streamflow.video.io.kept import KeptFile
from streamflow.video.io.recent import RecentlyUsed
from streamflow.video.io.storage import ByteSpan, LocalFile, Storage, StorageFile, digest

TEXT_ENDINGS = (".cls", ".json", ".txt")

_VERSION = 2
_MEMBER = re.compile(r"(.*?\.(?:tar|parquet))#(.+)", re.IGNORECASE | re.DOTALL)
_MOST_KEPT_MEMBERS = 500_000
_MOST_LINKED_TEXT_BYTES = 2**24  # beyond the archive's own size
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class Contents(NamedTuple):
    members: dict[str, ByteSpan]  # in the archive's order
    texts: dict[str, str]  # of the members with `TEXT_ENDINGS`


def member_name(archive: str, member: str) -> str:
    """Return the name of a member. A URL keeps its query at the end."""
    if "://" not in archive:
        return f"{archive}#{member}"
    address, mark, query = archive.partition("?")
    return f"{address}#{member.replace('%', '%25').replace('?', '%3F')}{mark}{query}"


def split_member(name: str) -> tuple[str, str] | None:
    """Return the archive and the member, if `name` is that of one. A table's cells are named alike."""
    if "#" not in name:
        return None
    if "://" not in name:
        return None if not (match := _MEMBER.fullmatch(name)) or os.path.lexists(name) else (match[1], match[2])
    address, mark, query = name.partition("?")
    match = _MEMBER.fullmatch(address)
    return match and (match[1] + mark + query, match[2].replace("%3F", "?").replace("%25", "%"))


class LocalMember(Storage):
    def __init__(self, archive: str, member: str) -> None:
        self.name = member_name(archive, member)
        self._archive = LocalFile(archive)
        try:
            self._start, self.size = find_member(self._archive, member)
        except BaseException:
            self.close()
            raise
        self._identity = digest(self._archive.identity, self._start)
        self.place = member_name(self._archive.place, member)

    def read(self, offset: int, count: int) -> bytes:
        return self._archive.read(self._start + offset, min(count, self.size - offset))

    def close(self) -> None:
        self._archive.close()


_kept: RecentlyUsed[dict[str, ByteSpan]] = RecentlyUsed(_MOST_KEPT_MEMBERS)  # by the archive's identity


def find_member(archive: Storage, member: str) -> ByteSpan:
    if (members := _kept.get(archive.identity)) is None:
        members = contents_of(archive, texts=False).members
    if (span := members.get(member)) is None:
        raise VideoError(member_name(archive.name, member), "the tar file has no such member.")
    return span


def contents_of(archive: Storage, *, texts: bool = True) -> Contents:
    """Return what a tar file holds. Each version of it is scanned once, and the result is kept on disk."""
    kept = KeptFile("archives", archive.place, _VERSION, archive.identity) if archive.lasting else None
    if kept and (members := kept.read(0)) and (stored_texts := kept.read(1) if texts else b"{}"):
        spans = {name: (start, count) for name, (start, count) in json.loads(members).items()}
        contents = Contents(spans, json.loads(stored_texts))
    else:
        contents = _scan(archive)
        if kept:
            kept.offer(*(json.dumps(part).encode() for part in contents))
    _kept.put(archive.identity, contents.members, len(contents.members))
    return contents


def _scan(archive: Storage) -> Contents:
    contents, text_bytes, end = Contents({}, {}), 0, 0
    try:
        with closing(tarfile.TarFile(fileobj=StorageFile(archive), encoding="utf-8")) as tar:
            for entry in iter(tar.next, None):
                name = entry.name.removeprefix("./")
                if entry.size < 0 or tar.offset <= end:
                    raise ValueError("a member has a negative size")
                end = tar.offset
                if entry.issparse():
                    raise VideoError(archive.name, f"{name} is stored as a sparse file, so it can't be read in place.")
                linked = contents.members.get(entry.linkname.removeprefix("./")) if entry.islnk() else None
                if (span := (entry.offset_data, entry.size) if entry.isreg() else linked) is None:
                    continue
                if name in contents.members:
                    raise VideoError(archive.name, f"it has two members named {name}.")
                contents.members[name] = span
                if name.lower().endswith(TEXT_ENDINGS):
                    if (text_bytes := text_bytes + span[1]) > archive.size + _MOST_LINKED_TEXT_BYTES:
                        cure = "Pack it with `tar --hard-dereference`."
                        raise VideoError(archive.name, f"its hard links stand for far more text than it holds. {cure}")
                    contents.texts[name] = archive.read(*span).decode("utf-8-sig", "replace")
            end = tar.offset
    except RecursionError:
        raise VideoError(archive.name, "it is damaged: one member has hundreds of headers.") from None
    except (tarfile.TarError, ValueError) as error:
        if archive.read(0, 8).startswith(_COMPRESSED):
            raise VideoError(archive.name, "it is compressed, so it can't be read in place. Unzip it first.") from None
        raise VideoError(archive.name, f"it is cut short, or is not a tar file ({error}).") from None
    # `tarfile` takes a damaged header, or the lack of one, for the end.
    if archive.read(end, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise VideoError(archive.name, f"it is damaged or cut short, after {len(contents.members):,} members.")
    return contents
