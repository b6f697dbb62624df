"""Ranges of a file in object storage, or anywhere else that fsspec reaches."""

import asyncio
from concurrent.futures import CancelledError, Future
from typing import Any

from streamflow.errors import VideoError
from streamflow.forks import ProcessBound
from streamflow.video.io.remote import origin
from streamflow.video.io.remote.origin import Origin
from streamflow.video.io.remote.session import Version, current_session
from streamflow.video.io.storage import CHANGED, unreadable

_VERSION_FIELDS = ("ETag", "etag", "generation", "VersionId", "LastModified", "last_modified", "mtime", "created")


class FsspecOrigin(Origin):
    """Credentials and endpoints come from fsspec's own configuration and the environment."""

    def version(self) -> Version:
        details = self._call("info", blocks=1)
        if details["type"] == "directory":
            raise unreadable(self.name, IsADirectoryError())
        tags = tuple(str(details[name]) for name in _VERSION_FIELDS if details.get(name))[:1]
        return Version(details["size"], tags, bool(tags))

    def naming(self, version: Version) -> tuple[object, ...]:
        return ((version.size, *version.tags),)

    def fetch(self, start: int, end: int, version: Version) -> bytes:
        data: bytes = self._call("cat_file", blocks=-(-(end - start) // origin.BYTES_PER_TIMEOUT), start=start, end=end)
        if self.naming(self.version()) != self.naming(version):
            raise VideoError(self.name, CHANGED)
        if len(data) != end - start:
            raise ConnectionError(f"{len(data)} of {end - start} bytes came")
        return data

    def _call(self, method: str, *, blocks: int, **arguments: int) -> Any:
        system, path = _drivers.find(self.url)
        calls = current_session().keep(_Calls)
        try:
            system.invalidate_cache(path)  # an earlier listing may be out of date
            if not system.async_impl:
                return getattr(system, method)(path, **arguments)
            call = getattr(system, f"_{method}")(path, **arguments)
            # fsspec's own `timeout=` would leave the request running.
            limited = asyncio.wait_for(call, origin.TIMEOUT_S * blocks**0.5)
            return calls.wait_for(asyncio.run_coroutine_threadsafe(limited, system.loop))
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise unreadable(self.name, error) from None
        except MemoryError:
            raise
        except (Exception, CancelledError) as error:  # each driver has errors of its own
            raise ConnectionError(str(error) or "timed out") from None


class _Drivers(ProcessBound):
    """Holds the file systems in use, since fsspec would free them in a forked child, and with them their sockets."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self._systems: dict[str, Any] = {}

    def find(self, url: str) -> tuple[Any, str]:
        try:
            import fsspec

            system, path = fsspec.core.url_to_fs(url)
        except ImportError as error:
            raise VideoError(url, f"such a URL needs fsspec and its driver, such as s3fs ({error}).") from None
        except Exception as error:
            raise VideoError(url, f"fsspec can't open it ({error}). For a camera or stream, use live().") from None
        if system.cachable:
            self._systems[system._fs_token] = system
        return system, path


_drivers = _Drivers()


class _Calls:
    """The calls of one session that are running on fsspec's loop."""

    def __init__(self) -> None:
        self._running: set[Future[Any]] = set()
        self._stopped = False

    def wait_for(self, future: "Future[Any]") -> Any:
        self._running.add(future)
        try:
            if self._stopped:
                future.cancel()
            return future.result()
        finally:
            future.cancel()
            self._running.discard(future)

    def stop(self) -> None:
        self._stopped = True
        for future in list(self._running):
            future.cancel()
