"""Ranges of a file in object storage, or anywhere else that fsspec reaches."""

import asyncio
import re
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any

from streamflow.errors import VideoError
from streamflow.forks import ProcessBound
from streamflow.video.io.remote import retries
from streamflow.video.io.remote.origin import Origin
from streamflow.video.io.remote.session import Version, current_session
from streamflow.video.io.storage import CHANGED, digest, unreadable

_VERSION_FIELDS = (
    "blob_id",
    "ETag",
    "etag",
    "generation",
    "VersionId",
    "LastModified",
    "last_modified",
    "mtime",
    "created",
)


class FsspecOrigin(Origin):
    """Credentials and endpoints come from fsspec's own configuration and the environment."""

    def version(self) -> Version:
        details = self._call("info")
        if details["type"] == "directory":
            raise unreadable(self.name, IsADirectoryError())
        return _version_of(details)

    def naming(self, version: Version) -> tuple[object, ...]:
        return ((version.size, *version.tags),)

    def fetch(self, start: int, end: int, version: Version) -> bytes:
        data: bytes = self._call("cat_file", size=end - start, start=start, end=end)
        if self.naming(self.version()) != self.naming(version):
            raise VideoError(self.name, CHANGED)
        if len(data) != end - start:
            raise VideoError(self.name, f"only {len(data)} of {end - start} bytes came.")
        return data

    def _call(self, method: str, *, size: int = 1, **arguments: int) -> Any:
        tries, blocks = retries.Tries.of(self.name), max(1, size / retries.BYTES_PER_TIMEOUT)
        while True:
            try:
                return self._call_once(method, blocks, arguments)
            except ConnectionError as error:
                tries = tries.after(error)

    def _call_once(self, method: str, blocks: float, arguments: dict[str, int]) -> Any:
        system, path = file_system(self.url)
        calls = current_session().keep(_Calls)
        try:
            system.invalidate_cache(path)  # an earlier listing may be out of date
            if not system.async_impl:
                return getattr(system, method)(path, **arguments)
            call = getattr(system, f"_{method}")(path, **arguments)
            # fsspec's own `timeout=` would leave the request running.
            limited = asyncio.wait_for(call, retries.TIMEOUT_S * blocks**0.5)
            return calls.wait_for(asyncio.run_coroutine_threadsafe(limited, system.loop))
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise unreadable(self.name, error) from None
        except MemoryError:
            raise
        except (Exception, CancelledError) as error:  # each driver has errors of its own
            raise ConnectionError(str(error) or "timed out") from None


def _version_of(details: dict[str, Any]) -> Version:
    tags = tuple(str(details[name]) for name in _VERSION_FIELDS if details.get(name))[:1]
    return Version(details["size"], tags, bool(tags))


def identities_in(folder: str) -> dict[str, str]:
    """Return the identity of each file in a folder, by its URL, from one listing. It is empty if that fails."""
    with suppress(Exception):  # each driver has errors of its own, and a bucket may allow reading but no listing
        system, path = file_system(folder)
        system.invalidate_cache(path)
        listed = (each for each in system.ls(path, detail=True) if each["type"] == "file")
        versions = {folder + each["name"].rpartition("/")[2]: _version_of(each) for each in listed}
        return {
            url: digest(url, (version.size, *version.tags), True)
            for url, version in versions.items()
            if version.lasting
        }
    return {}


class _Drivers(ProcessBound):
    """Holds the file systems in use, since fsspec would free them in a forked child, and with them their sockets."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self._systems: dict[str, Any] = {}

    def find(self, url: str) -> tuple[Any, str]:
        try:
            import fsspec

            options = {}
            for protocol in {"s3", "s3a"} & set(re.findall(r"(\w+)://", url)):  # botocore's default is ten connections
                chosen = fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
                options[protocol] = {"config_kwargs": {"max_pool_connections": retries.CONNECTIONS, **chosen}}
            system, path = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            raise VideoError(url, f"it needs fsspec and a driver, like s3fs or huggingface_hub ({error}).") from None
        except Exception as error:
            raise VideoError(url, f"it needs fsspec to open it ({error}). For a camera, use live().") from None
        if system.cachable:
            self._systems[system._fs_token] = system
        return system, path


file_system = _Drivers().find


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
