"""The far end of a remote file."""

from abc import ABC, abstractmethod

from streamflow.video.io.remote.session import Version
from streamflow.video.io.remote.urls import video_name


class Origin(ABC):
    """Its methods are called from any thread. They try again while a failure may pass, and then raise `VideoError`."""

    version_holds_s = 30.0  # within one epoch. A change is still noticed when bytes are fetched

    def __init__(self, url: str) -> None:
        self.url = url
        self.name = video_name(url)

    @abstractmethod
    def version(self) -> Version:
        """Return the file's current version, all but its identity."""

    @abstractmethod
    def fetch(self, start: int, end: int, version: Version) -> bytes:
        """Return these bytes, if the file still has this version."""

    @abstractmethod
    def naming(self, version: Version) -> tuple[object, ...]:
        """Return what goes into the file's identity. Stored indexes and caches depend on it."""

    def whole(self) -> bytes:
        """Return all of a small file, such as a manifest."""
        return self.fetch(0, (version := self.version()).size, version)

    def close(self) -> None:  # noqa: B027
        pass
