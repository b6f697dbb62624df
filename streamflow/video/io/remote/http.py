"""Ranges of a file on an HTTP server."""

import io
import re
import ssl
import tempfile
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from http.client import HTTPException, InvalidURL
from typing import IO, TypeVar
from urllib.parse import quote, urlsplit

from urllib3 import BaseHTTPResponse, exceptions

from streamflow.errors import VideoError
from streamflow.video.io.recent import RecentlyUsed
from streamflow.video.io.remote import retries
from streamflow.video.io.remote.connections import SAFE_IN_URLS, Connections, basic_login, without_login
from streamflow.video.io.remote.origin import Origin
from streamflow.video.io.remote.retries import Tries, finish, first_cause, status_of
from streamflow.video.io.remote.session import Version, current_session
from streamflow.video.io.storage import CHANGED, OUT_OF_RESOURCES, read_at, unreadable

T = TypeVar("T")

_INVALID = 'it is not a valid URL. In a password, write "/", "?" and "#" as %2F, %3F and %23.'

# Where each URL last led. A host that hands out signed URLs often limits how many.
_led_to: RecentlyUsed[str] = RecentlyUsed(2**14)


class HttpOrigin(Origin):
    _copy: IO[bytes] | None = None  # if the server ignores ranges

    def version(self) -> Version:
        def read(response: BaseHTTPResponse) -> Version:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                if response.length_remaining is None:
                    advice = "For a stream, use live()."
                    raise VideoError(self.name, f"the server gives neither ranges nor a length. {advice}")
                self._copy_whole(response, size := response.length_remaining)
            elif (size := self._range(response, 0)[2]) < 0:
                raise VideoError(self.name, "the server does not say how long the file is. For a stream, use live().")
            return Version(size, tags := _tags(response), any(tags))

        return self._get(read, 0, 1)

    def naming(self, version: Version) -> tuple[object, ...]:
        return version.size, version.tags

    def fetch(self, start: int, end: int, version: Version) -> bytes:
        data, deadline, strays = io.BytesIO(), _Deadline(), 0

        def read(at: int, response: BaseHTTPResponse) -> None:
            nonlocal strays
            if _tags(response) != version.tags:
                raise VideoError(self.name, CHANGED)
            if response.status == HTTPStatus.PARTIAL_CONTENT:  # which may be only a part of the range
                first, stop, size = self._range(response, at)
                if size not in (version.size, -1):
                    raise VideoError(self.name, CHANGED)
                data.seek(at - start)
                _receive(response, io.BytesIO(), at - first, deadline)
                _receive(response, data, min(stop, end) - at, deadline)
            elif response.length_remaining not in (version.size, None):
                raise VideoError(self.name, CHANGED)
            elif (strays := strays + 1) > 1:  # a cache may send the whole file once, while it fills
                self._copy_whole(response, version.size)

        while self._copy is None:
            if (at := start + data.tell()) == end:
                return data.getvalue()
            self._get(partial(read, at), at, end, deadline, shortcut=_led_to.get(self.url))
        return read_at(self._copy.fileno(), start, end - start)

    def whole(self) -> bytes:
        def read(response: BaseHTTPResponse) -> bytes:
            _receive(response, data := io.BytesIO(), response.length_remaining, _Deadline())
            return data.getvalue()

        return self._get(read)

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()

    def _address(self) -> tuple[str, str | None]:
        """Return the URL to ask, and what its Authorization header says."""
        return quote(without_login(self.url), SAFE_IN_URLS), basic_login(self.url)

    def _copy_whole(self, response: BaseHTTPResponse, size: int) -> None:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            _receive(response, copy, size, _Deadline())
            copy.flush()
        except BaseException:
            copy.close()
            raise
        self._copy = self._copy or copy

    def _range(self, response: BaseHTTPResponse, start: int) -> tuple[int, int, int]:
        """Return where the body starts and ends in the file, and the file's size or -1."""
        text = response.headers.get("Content-Range", "")
        given = re.fullmatch(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18}|\*)", text, re.IGNORECASE)
        if not given or not int(given[1]) <= start <= int(given[2]):
            raise VideoError(self.name, "the server did not send the range of bytes that was asked for.")
        return int(given[1]), int(given[2]) + 1, -1 if given[3] == "*" else int(given[3])

    def _get(
        self,
        read: Callable[[BaseHTTPResponse], T],
        start: int = 0,
        end: int | None = None,
        deadline: "_Deadline | None" = None,
        *,
        shortcut: str | None = None,
    ) -> T:
        """Return what `read` makes of the answer to a request for these bytes, or for all. Try `shortcut` first."""
        tries = Tries.of(self.name)
        while True:
            try:
                url, login = self._address()
                headers = {} if end is None else {"Range": f"bytes={start}-{end - 1}"}
                if login and (shortcut is None or urlsplit(shortcut)[:2] == urlsplit(url)[:2]):
                    headers["Authorization"] = login
                response = current_session().keep(Connections).get(shortcut or url, headers, tries)
                tries = response.retries  # type: ignore[assignment]
                try:
                    if HTTPStatus.OK <= response.status < HTTPStatus.MULTIPLE_CHOICES:
                        if response.url == url:
                            _led_to.forget(self.url)
                        else:
                            _led_to.put(self.url, str(response.url))
                        if deadline and tries.failures:
                            deadline.renew()
                        result = read(response)
                        finish(response)
                        return result
                    finish(response)
                finally:
                    response.close()
                    response.release_conn()
                if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise VideoError(self.name, CHANGED if start else "the file is empty.")
                raise VideoError(self.name, f"the server answered {status_of(response)}.")
            except VideoError:
                if shortcut is None:
                    raise
                shortcut, tries = None, Tries.of(self.name)  # its signature may have expired
            except (exceptions.HTTPError, HTTPException, ValueError, OSError) as error:
                self._raise_if_lasting(first_cause(error))
                tries = tries.after(error)

    def _raise_if_lasting(self, error: BaseException | None) -> None:
        if isinstance(error, ssl.SSLCertVerificationError):
            raise VideoError(self.name, f"the server is not trusted: {error}.") from None
        if isinstance(error, OSError) and error.errno in OUT_OF_RESOURCES:
            raise unreadable(self.name, error) from None
        if isinstance(error, exceptions.ProxySchemeUnknown):
            raise VideoError(self.name, "the proxy that the environment names is not an HTTP proxy.") from None
        if isinstance(error, ValueError | InvalidURL):  # their messages may quote a piece of the password
            raise VideoError(self.name, _INVALID) from None


class _Deadline:
    """Limits the time for each block. The socket's own time-out would let a server drip bytes for ever."""

    def __init__(self) -> None:
        self.renew()

    def count(self, received: int) -> None:
        if time.monotonic() > self._at:
            raise TimeoutError("timed out")
        self._due -= received
        if self._due <= 0:
            self.renew()

    def renew(self) -> None:
        self._at, self._due = time.monotonic() + retries.TIMEOUT_S, retries.BYTES_PER_TIMEOUT


def _receive(response: BaseHTTPResponse, into: IO[bytes], count: int | None, deadline: _Deadline) -> None:
    """Copy `count` bytes of the body, or with None all of it."""
    done = 0
    while count is None or done < count:
        if not (data := response.read1(2**20 if count is None else min(count - done, 2**20))):
            if count is None:
                return
            raise ConnectionError(f"the connection closed after {done} of {count} bytes")
        deadline.count(len(data))
        done += into.write(data)


def _tags(response: BaseHTTPResponse) -> tuple[str | None, str | None]:
    etags, times = response.headers.getlist("ETag"), response.headers.getlist("Last-Modified")
    return next(iter(etags), None), next(iter(times), None)
