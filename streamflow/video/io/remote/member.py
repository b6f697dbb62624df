"""A member of a remote tar file: a range of that file's bytes."""

from collections.abc import Callable

from streamflow.video.io.archive import member_name
from streamflow.video.io.remote.origin import Origin
from streamflow.video.io.remote.session import Version
from streamflow.video.io.storage import ByteSpan


class MemberOrigin(Origin):
    """Its version carries the member's place and the archive's version, so a decoder that is given it needs no more."""

    def __init__(self, archive: Origin, member: str, locate: Callable[[], tuple[Version, ByteSpan]]) -> None:
        super().__init__(member_name(archive.url, member))
        self._archive, self.version_holds_s = archive, archive.version_holds_s
        self._locate = locate

    def version(self) -> Version:
        whole, (start, size) = self._locate()
        return Version(size, (start, whole), whole.lasting)

    def fetch(self, start: int, end: int, version: Version) -> bytes:
        offset, whole = version.tags
        return self._archive.fetch(offset + start, offset + end, whole)

    def naming(self, version: Version) -> tuple[object, ...]:
        offset, whole = version.tags
        return offset, whole.identity

    def close(self) -> None:
        self._archive.close()
