"""What the remote reads of one epoch share: connections, what the servers have said, and a way to stop."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from streamflow.errors import StreamflowError, VideoError
from streamflow.forks import ProcessBound
from streamflow.video.io.recent import RecentlyUsed
from streamflow.video.io.turns import Turns

T = TypeVar("T")

_FAILURE_HOLDS_S = 30.0
_MOST_KNOWN = 2**16
_AT_ONCE_S = 1.0


class Version(NamedTuple):
    """One version of a remote file."""

    size: int
    tags: tuple[Any, ...]  # what the server calls it, such as an ETag
    lasting: bool  # the server has a name for it at all
    identity: str = ""
    former_identity: str | None = None


class Piece(NamedTuple):
    start: int
    data: Any  # bytes, or a flat array of them

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class Fetched(NamedTuple):
    """What was learned of a URL ahead of decoding. It travels with a request, so that any executor can use it."""

    url: str
    version: Version | None = None
    pieces: tuple[Piece, ...] = ()
    failure: VideoError | None = None

    @property
    def nbytes(self) -> int:
        return sum(len(piece.data) for piece in self.pieces)


class RemoteSession(ProcessBound):
    """Remote files that are opened or read within `using` belong to this session. Others belong to `OUTSIDE_PIPELINES`.

    If it `remembers`, a URL's version or failure holds for a while. A copy in another process starts empty.
    """

    def __init__(self, remembers: bool = True) -> None:
        self._remembers = remembers
        self.after_fork()

    def after_fork(self) -> None:
        self.epoch = object() if self._remembers else None  # stands for the session, and keeps none of it alive
        self._stopped = threading.Event()
        self._lock = threading.RLock()  # a finalizer may stop a run from within
        self._kept: dict[Any, Any] = {}
        self._known: RecentlyUsed[tuple[float, Version | VideoError]] = RecentlyUsed(_MOST_KNOWN)
        self._turns = Turns()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._remembers,)

    @contextmanager
    def using(self, fetched: Sequence[Fetched] = ()) -> Iterator[None]:
        before = _current.session, _current.fetched
        _current.session, _current.fetched = self, fetched
        try:
            yield
        finally:
            _current.session, _current.fetched = before

    def keep(self, make: Callable[[], T]) -> T:
        """Return this session's own instance of a class, whose `stop` must end its requests."""
        with self._lock:
            self.pause(0)
            if make not in self._kept:
                self._kept[make] = make()
            return self._kept[make]  # type: ignore[no-any-return]

    def close(self) -> None:
        """End every request and retry, now and later, and close the connections. From any thread."""
        self._stopped.set()
        with self._lock:
            kept, self._kept = self._kept, {}
        for each in kept.values():
            each.stop()

    def pause(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise StreamflowError("the pipeline has been closed")

    def turn(self, url: str) -> "threading.Lock":
        """Return the lock that lets one thread ask for a URL's version while the others wait for the answer."""
        return self._turns.of(url) if self._remembers else threading.Lock()

    def recall(self, url: str) -> Version | None:
        """Return the URL's version if it is known, or raise its failure."""
        until, known = self._known.get(url) or (0.0, None)
        if time.monotonic() >= until:
            return None
        if isinstance(known, VideoError):
            raise VideoError(known.path, known.cause)
        return known

    def remember(self, url: str, known: Version | VideoError | None, seconds: float = _FAILURE_HOLDS_S) -> None:
        self._known.forget(url)
        if isinstance(known, VideoError):  # without the traceback, and the notes that it is going to get
            known = VideoError(known.path, known.cause)
        if known is not None and self._remembers:
            self._known.put(url, (time.monotonic() + seconds, known))


OUTSIDE_PIPELINES = RemoteSession(remembers=False)


class RecentFailures:
    """Carries failures from outside a run into the next, if that follows at once: `list()` first calls `len()`."""

    def __init__(self) -> None:
        self._failures: dict[str, VideoError] = {}
        self._latest = 0.0

    @contextmanager
    def noting(self, url: str) -> Iterator[None]:
        try:
            yield
        except VideoError as error:
            if "://" in url and current_session() is OUTSIDE_PIPELINES:
                self._failures[url] = VideoError(error.path, error.cause)
            raise
        finally:
            self._latest = time.monotonic()

    def pass_to(self, session: RemoteSession) -> None:
        failures, self._failures = self._failures, {}
        for url, failure in failures.items() if time.monotonic() < self._latest + _AT_ONCE_S else ():
            session.remember(url, failure)


class _Current(threading.local):
    session = OUTSIDE_PIPELINES
    fetched: Sequence[Fetched] = ()


_current = _Current()


def current_session() -> RemoteSession:
    return _current.session


def fetched_of(url: str) -> list[Fetched]:
    return [fetched for fetched in _current.fetched if fetched.url == url]
