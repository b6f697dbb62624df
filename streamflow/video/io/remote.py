"""Videos on HTTP servers and in object storage, read by ranges with time-outs and bounded retries."""

import base64
import http.client
import io
import re
import ssl
import tempfile
import time
import urllib.error
import urllib.request
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from streamflow.errors import VideoError, redact
from streamflow.video.io.storage import CHANGED, Storage, digest, unreadable

T = TypeVar("T")

TIMEOUT_S = 10.0  # to connect, and then for each block
RETRY_WAITS_S = (0.1, 0.5, 2.0)
_BLOCK_BYTES = 2**17
_MAX_READ_AHEAD = 32  # blocks
_KEPT_BLOCKS = 64
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_VERSION_FIELDS = ("ETag", "etag", "generation", "VersionId", "LastModified", "last_modified", "mtime", "created")


def open_url(url: str) -> Storage:
    return HttpFile(url) if url.lower().startswith(("http://", "https://")) else FsspecFile(url)


class _RemoteFile(Storage):
    """Keeps the latest blocks, and asks for more at a time for as long as reading goes straight on."""

    remote = True

    def __init__(self, url: str) -> None:
        self.name = redact(url)
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._next_block = 0
        self._read_ahead = 1

    @abstractmethod
    def _fetch(self, start: int, end: int) -> bytes:
        """Return these bytes. Raise `VideoError` for a failure that another try would meet again."""

    def read(self, offset: int, count: int) -> bytes:
        end = min(offset + count, self.size)
        parts = []
        while offset < end:
            number, within = divmod(offset, _BLOCK_BYTES)
            if number not in self._blocks:
                self._load(number, needed=-(-end // _BLOCK_BYTES) - number)
            self._blocks.move_to_end(number)
            parts.append(self._blocks[number][within : within + end - offset])
            offset += len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        self._blocks.clear()

    def _load(self, first: int, needed: int) -> None:
        self._read_ahead = self._read_ahead * 2 if first == self._next_block else 1
        count = self._read_ahead = min(max(self._read_ahead, needed), _MAX_READ_AHEAD)
        start, end = first * _BLOCK_BYTES, min((first + count) * _BLOCK_BYTES, self.size)

        def fetch() -> bytes:
            data = self._fetch(start, end)
            if len(data) != end - start:
                raise ConnectionError(f"{len(data)} of {end - start} bytes came")
            return data

        data = self._with_retries(fetch)
        for number, at in enumerate(range(0, len(data), _BLOCK_BYTES), first):
            self._blocks[number] = data[at : at + _BLOCK_BYTES]
            self._blocks.move_to_end(number)
        while len(self._blocks) > _KEPT_BLOCKS:
            self._blocks.popitem(last=False)
        self._next_block = first + count

    def _with_retries(self, attempt: Callable[[], T]) -> T:
        waits = list(RETRY_WAITS_S)
        while True:
            try:
                return attempt()
            except (OSError, http.client.HTTPException) as error:
                if not waits:
                    cause = str(getattr(error, "reason", error)) or type(error).__name__
                    raise VideoError(self.name, f"reading failed {len(RETRY_WAITS_S) + 1} times: {cause}.") from None
            time.sleep(waits.pop(0))


class HttpFile(_RemoteFile):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._url = url
        self._whole: IO[bytes] | None = None  # a copy, if the server ignores ranges
        self._with_retries(self._open)
        self.lasting = any(self._version)
        # With no version from the server, the first block has to tell one file from another of its size.
        self.identity = digest(url, self.size, self._version, self.lasting or self.read(0, _BLOCK_BYTES))

    def read(self, offset: int, count: int) -> bytes:
        if self._whole is None:
            return super().read(offset, count)
        self._whole.seek(offset)
        return self._whole.read(count)

    def close(self) -> None:
        super().close()
        if self._whole is not None:
            self._whole.close()

    def _open(self) -> None:
        with self._request(0, 1) as response:
            self._version = _version(response)
            if response.status == http.client.PARTIAL_CONTENT:
                self.size = self._total_size(response, 0)
                return
            whole = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                if response.length is None:
                    raise VideoError(
                        self.name, "the server gives neither ranges nor a length. For a stream, use live()."
                    )
                self.size = response.length
                _receive(response, whole, self.size)
            except BaseException:
                whole.close()
                raise
            self._whole = whole

    def _fetch(self, start: int, end: int) -> bytes:
        with self._request(start, end) as response:
            if _version(response) != self._version or self._total_size(response, start) != self.size:
                raise VideoError(self.name, CHANGED)
            data = io.BytesIO()
            _receive(response, data, end - start)
            return data.getvalue()

    def _total_size(self, response: http.client.HTTPResponse, start: int) -> int:
        given = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if not given or int(given[1]) != start:
            raise VideoError(self.name, "the server did not send the range of bytes that was asked for.")
        return int(given[2])

    def _request(self, start: int, end: int) -> http.client.HTTPResponse:
        try:
            parts = urlsplit(self._url)
            address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
            request = urllib.request.Request(quote(address, safe="%/:=&?~#+!$,;'@()*[]"))
            request.add_header("Range", f"bytes={start}-{end - 1}")
            if parts.username is not None:
                login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
                request.add_unredirected_header("Authorization", f"Basic {login}")
            response: http.client.HTTPResponse = urllib.request.urlopen(request, timeout=TIMEOUT_S)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in _PASSING_STATUSES:
                raise ConnectionError(f"HTTP {error.code} {error.reason}") from None
            if error.code == http.client.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise VideoError(self.name, CHANGED if start else "the file is empty.") from None
            raise VideoError(self.name, f"the server answered HTTP {error.code} {error.reason}.") from None
        except urllib.error.URLError as error:
            if isinstance(error.reason, ssl.SSLCertVerificationError):
                raise VideoError(self.name, f"the server is not trusted: {error.reason}.") from None
            raise
        except (ValueError, http.client.InvalidURL):  # their messages may quote a piece of the password
            raise VideoError(self.name, "it is not a valid URL.") from None
        return response


def _version(response: http.client.HTTPResponse) -> tuple[str | None, str | None]:
    return response.headers.get("ETag"), response.headers.get("Last-Modified")


def _receive(response: http.client.HTTPResponse, into: IO[bytes], count: int) -> None:
    """Copy `count` bytes. The socket's own time-out would let a server drip them for ever."""
    done, deadline = 0, time.monotonic() + TIMEOUT_S
    while done < count:
        data = response.read1(min(count - done, _BLOCK_BYTES))
        if not data:
            raise ConnectionError(f"the connection closed after {done} of {count} bytes")
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        if (done + len(data)) // _BLOCK_BYTES > done // _BLOCK_BYTES:
            deadline = time.monotonic() + TIMEOUT_S
        done += into.write(data)


class FsspecFile(_RemoteFile):
    """Credentials and endpoints come from fsspec's own configuration and the environment."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        try:
            import fsspec

            self._system, self._path = fsspec.core.url_to_fs(url)
        except ImportError as error:
            raise VideoError(url, f"such a URL needs fsspec and its driver, such as s3fs ({error}).") from None
        except Exception as error:
            raise VideoError(url, f"fsspec can't open it ({error}). For a camera or stream, use live().") from None
        self._version = self._with_retries(self._current_version)
        self.size = self._version[0]
        self.lasting = len(self._version) > 1
        self.identity = digest(url, self._version, self.lasting or self.read(0, _BLOCK_BYTES))

    def _current_version(self) -> tuple[Any, ...]:
        self._system.invalidate_cache(self._path)  # an earlier listing may be out of date
        details = self._call("info", blocks=1)
        if details["type"] == "directory":
            raise unreadable(self.name, IsADirectoryError())
        return (details["size"], *[str(details[name]) for name in _VERSION_FIELDS if details.get(name)][:1])

    def _fetch(self, start: int, end: int) -> bytes:
        data: bytes = self._call("cat_file", blocks=-(-(end - start) // _BLOCK_BYTES), start=start, end=end)
        if self._current_version() != self._version:
            raise VideoError(self.name, CHANGED)
        return data

    def _call(self, method: str, *, blocks: int, **arguments: int) -> Any:
        from fsspec.asyn import sync

        system = self._system
        try:
            if not system.async_impl:
                return getattr(system, method)(self._path, **arguments)
            import asyncio

            # fsspec's own `timeout=` would leave the request running.
            call = getattr(system, f"_{method}")(self._path, **arguments)
            return sync(system.loop, asyncio.wait_for, call, TIMEOUT_S * blocks**0.5)
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise unreadable(self.name, error) from None
        except OSError:
            raise
        except Exception as error:  # each driver has errors of its own
            raise ConnectionError(str(error) or "timed out") from None
