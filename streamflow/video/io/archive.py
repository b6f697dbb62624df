"""Videos that lie in a tar file, read in place. One is named `shard.tar#member.mp4`."""

import json
import os
import re
import tarfile
from collections import OrderedDict
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from streamflow.errors import VideoError, redact
from streamflow.forks import ForkSafeLock
from streamflow.system import cache_folder
from streamflow.video.io.storage import ByteSpan, LocalFile, Storage, StorageFile, digest, write_cached

TEXT_ENDINGS = (".cls", ".json", ".txt")

_VERSION = 1
_MEMBER = re.compile(r"(.*?\.tar)#(.+)", re.IGNORECASE | re.DOTALL)
_MOST_KEPT_MEMBERS = 500_000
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
    """Return the archive and the member, if `name` is that of one."""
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
        self.identity = digest(self._archive.identity, self._start)

    def read(self, offset: int, count: int) -> bytes:
        return self._archive.read(self._start + offset, min(count, self.size - offset))

    def close(self) -> None:
        self._archive.close()


_kept: OrderedDict[str, dict[str, ByteSpan]] = OrderedDict()  # by the archive's identity, the last used last
_keeping = ForkSafeLock()


def find_member(archive: Storage, member: str) -> ByteSpan:
    with _keeping:
        if (members := _kept.get(archive.identity)) is not None:
            _kept.move_to_end(archive.identity)
    if members is None:
        members = contents_of(archive, texts=False).members
    if (span := members.get(member)) is None:
        raise VideoError(member_name(archive.name, member), "the tar file has no such member.")
    return span


def contents_of(archive: Storage, *, texts: bool = True) -> Contents:
    """Return what a tar file holds. Each version of it is scanned once, and the result is kept on disk."""
    path = cache_folder() / "archives" / archive.identity
    if (contents := _load(path, archive.size, texts) if archive.lasting else None) is None:
        contents = _scan(archive)
        if archive.lasting:
            lines = {"version": _VERSION, "members": contents.members}, contents.texts
            write_cached(path, "\n".join(map(json.dumps, lines)).encode())
    with _keeping:
        _kept[archive.identity] = contents.members
        count = sum(map(len, _kept.values()))
        while count > _MOST_KEPT_MEMBERS and len(_kept) > 1:
            count -= len(_kept.popitem(last=False)[1])
    return contents


def _load(path: Path, size: int, texts: bool) -> Contents | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError), path.open("rb") as file:
        head = json.loads(file.readline())
        members = {name: (int(start), int(count)) for name, (start, count) in head["members"].items()}
        if head["version"] == _VERSION and all(
            0 <= start <= start + count <= size for start, count in members.values()
        ):
            return Contents(members, dict(json.loads(file.readline())) if texts else {})
    return None


def _scan(archive: Storage) -> Contents:
    contents = Contents({}, {})
    try:
        with closing(tarfile.TarFile(fileobj=StorageFile(archive), encoding="utf-8")) as tar:
            for entry in iter(tar.next, None):
                name = entry.name.removeprefix("./")
                if entry.issparse():
                    raise VideoError(archive.name, f"{name} is stored as a sparse file, so it can't be read in place.")
                linked = contents.members.get(entry.linkname.removeprefix("./")) if entry.islnk() else None
                if (span := (entry.offset_data, entry.size) if entry.isreg() else linked) is None:
                    continue
                if name in contents.members:
                    raise VideoError(archive.name, f"it has two members named {name}.")
                contents.members[name] = span
                if name.lower().endswith(TEXT_ENDINGS):
                    contents.texts[name] = archive.read(*span).decode("utf-8-sig", "replace")
            end = tar.offset
    except (tarfile.TarError, ValueError) as error:
        if archive.read(0, 8).startswith(_COMPRESSED):
            raise VideoError(archive.name, "it is compressed, so it can't be read in place. Unzip it first.") from None
        raise VideoError(archive.name, redact(f"it is cut short, or is not a tar file ({error}).")) from None
    # `tarfile` takes a damaged header, or the lack of one, for the end.
    if archive.read(end, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise VideoError(archive.name, f"it is damaged or cut short, after {len(contents.members):,} members.")
    return contents
