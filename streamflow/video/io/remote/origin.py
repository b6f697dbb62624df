"""The far end of a remote file, and how often it is asked."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from streamflow.errors import VideoError
from streamflow.video.io.remote.session import Version, current_session
from streamflow.video.io.remote.urls import video_name

T = TypeVar("T")

TIMEOUT_S = 10.0  # to connect, and then for each `BYTES_PER_TIMEOUT`
BYTES_PER_TIMEOUT = 2**17
RETRY_WAITS_S = (0.1, 0.5, 2.0)
_LONGEST_WAIT_S = 60.0


class ServerBusy(ConnectionError):
    def __init__(self, message: str, wait_s: float) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class Origin(ABC):
    """Its methods make one try, from any thread. An `OSError` may pass, and a `VideoError` would come again."""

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

    def close(self) -> None:  # noqa: B027
        pass

    def with_retries(self, attempt: Callable[[], T]) -> T:
        session, waits = current_session(), list(RETRY_WAITS_S)
        while True:
            try:
                return attempt()
            except OSError as error:
                cause = str(error).rstrip(".") or type(error).__name__
                asked_s = error.wait_s if isinstance(error, ServerBusy) else 0.0
            session.pause(0)  # a request that was cut off is not the file's fault
            if asked_s > _LONGEST_WAIT_S:
                raise VideoError(self.name, f"the server answered {cause}, and asks for a wait of {asked_s:.0f} s.")
            if not waits:
                raise VideoError(self.name, f"reading failed {len(RETRY_WAITS_S) + 1} times: {cause}.")
            session.pause(max(waits.pop(0), asked_s))
