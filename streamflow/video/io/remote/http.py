"""Ranges of a file on an HTTP server."""

import io
import re
import ssl
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPException, InvalidURL
from typing import IO
from urllib.parse import quote, urljoin, urlsplit

from urllib3 import BaseHTTPResponse, Retry, exceptions

from streamflow.errors import VideoError
from streamflow.video.io.remote import origin
from streamflow.video.io.remote.connections import Connections, basic_login, without_login
from streamflow.video.io.remote.origin import Origin, ServerBusy
from streamflow.video.io.remote.session import Version, current_session
from streamflow.video.io.storage import CHANGED, OUT_OF_RESOURCES, read_at, unreadable

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_MOST_REDIRECTS = 10
_SHORT_BODY_BYTES = 2**14
_SAFE = "%/:=&?~#+!$,;'@()*[]"


class HttpOrigin(Origin):
    _whole: IO[bytes] | None = None  # a copy, if the server ignores ranges

    def version(self) -> Version:
        with self._request(0, 1) as response:
            tags = _tags(response)
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                if response.length_remaining is None:
                    advice = "For a stream, use live()."
                    raise VideoError(self.name, f"the server gives neither ranges nor a length. {advice}")
                self._copy_whole(response, size := response.length_remaining)
            elif (size := self._range(response, 0)[2]) < 0:
                raise VideoError(self.name, "the server does not say how long the file is. For a stream, use live().")
            return Version(size, tags, any(tags))

    def naming(self, version: Version) -> tuple[object, ...]:
        return version.size, version.tags

    def fetch(self, start: int, end: int, version: Version) -> bytes:
        data, deadline, strays = io.BytesIO(), _Deadline(), 0
        while self._whole is None:
            if (at := start + data.tell()) == end:
                return data.getvalue()
            with self._request(at, end) as response:
                if _tags(response) != version.tags:
                    raise VideoError(self.name, CHANGED)
                if response.status == HTTPStatus.PARTIAL_CONTENT:  # which may be only a part of the range
                    first, stop, size = self._range(response, at)
                    if size not in (version.size, -1):
                        raise VideoError(self.name, CHANGED)
                    _receive(response, io.BytesIO(), at - first, deadline)
                    _receive(response, data, min(stop, end) - at, deadline)
                elif response.length_remaining not in (version.size, None):
                    raise VideoError(self.name, CHANGED)
                elif (strays := strays + 1) > 1:  # a cache may send the whole file once, while it fills
                    self._copy_whole(response, version.size)
        return read_at(self._whole.fileno(), start, end - start)

    def close(self) -> None:
        if self._whole is not None:
            self._whole.close()

    def _copy_whole(self, response: BaseHTTPResponse, size: int) -> None:
        whole = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            _receive(response, whole, size, _Deadline())
            whole.flush()
        except BaseException:
            whole.close()
            raise
        self._whole = self._whole or whole

    def _range(self, response: BaseHTTPResponse, start: int) -> tuple[int, int, int]:
        """Return where the body starts and ends in the file, and the file's size or -1."""
        text = response.headers.get("Content-Range", "")
        given = re.fullmatch(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18}|\*)", text, re.IGNORECASE)
        if not given or not int(given[1]) <= start <= int(given[2]):
            raise VideoError(self.name, "the server did not send the range of bytes that was asked for.")
        return int(given[1]), int(given[2]) + 1, -1 if given[3] == "*" else int(given[3])

    @contextmanager
    def _request(self, start: int, end: int) -> Iterator[BaseHTTPResponse]:
        """Give the successful response to a request for these bytes, after any redirects."""
        try:
            url, login = without_login(self.url), basic_login(self.url)
            for _ in range(_MOST_REDIRECTS + 1):
                headers = {"Range": f"bytes={start}-{end - 1}"} | ({"Authorization": login} if login else {})
                connections = current_session().keep(Connections)
                with _finishing(connections.get(quote(url, _SAFE), headers, origin.TIMEOUT_S)) as response:
                    if HTTPStatus.OK <= response.status < HTTPStatus.MULTIPLE_CHOICES:
                        yield response
                        return
                if not (location := response.get_redirect_location()):
                    raise self._refusal(response, start)
                before, url = urlsplit(url), without_login(urljoin(url, quote(location, _SAFE, "latin-1")))
                if urlsplit(url).scheme not in ("http", "https"):
                    raise VideoError(self.name, "the server redirects to an address that is not HTTP.")
                login = login if urlsplit(url)[:2] == before[:2] else None
            raise VideoError(self.name, f"the server redirects more than {_MOST_REDIRECTS} times.")
        except (exceptions.HTTPError, HTTPException, ValueError, OSError) as error:
            raise self._explain(error) from None

    def _refusal(self, response: BaseHTTPResponse, start: int) -> Exception:
        status = f"HTTP {response.status} {response.reason or ''}".strip()
        if response.status in _PASSING_STATUSES:
            return ServerBusy(status, _asked_wait_s(response))
        if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return VideoError(self.name, CHANGED if start else "the file is empty.")
        return VideoError(self.name, f"the server answered {status}.")

    def _explain(self, error: BaseException) -> BaseException:
        while isinstance(error, exceptions.HTTPError) and error.args and isinstance(error.args[-1], Exception):
            error = error.args[-1]
        if isinstance(error, ssl.SSLCertVerificationError):
            return VideoError(self.name, f"the server is not trusted: {error}.")
        if isinstance(error, exceptions.TimeoutError):
            return TimeoutError("timed out")
        if isinstance(error, OSError):
            return unreadable(self.name, error) if error.errno in OUT_OF_RESOURCES else error
        if isinstance(error, exceptions.ProxySchemeUnknown):
            return VideoError(self.name, "the proxy that the environment names is not an HTTP proxy.")
        if isinstance(error, ValueError | InvalidURL):  # their messages may quote a piece of the password
            return VideoError(self.name, "it is not a valid URL.")
        return ConnectionError(str(error))


class _Deadline:
    """Limits the time for each block. The socket's own time-out would let a server drip bytes for ever."""

    def __init__(self) -> None:
        self._renew()

    def count(self, received: int) -> None:
        if time.monotonic() > self._at:
            raise TimeoutError("timed out")
        self._due -= received
        if self._due <= 0:
            self._renew()

    def _renew(self) -> None:
        self._at, self._due = time.monotonic() + origin.TIMEOUT_S, origin.BYTES_PER_TIMEOUT


def _receive(response: BaseHTTPResponse, into: IO[bytes], count: int, deadline: _Deadline) -> None:
    done = 0
    while done < count:
        if not (data := response.read1(min(count - done, 2**20))):
            raise ConnectionError(f"the connection closed after {done} of {count} bytes")
        deadline.count(len(data))
        done += into.write(data)


@contextmanager
def _finishing(response: BaseHTTPResponse) -> Iterator[BaseHTTPResponse]:
    """Afterwards, give the connection back for another request if little of the body is left, or else close it."""
    try:
        yield response
        if (left := response.length_remaining) is None or left <= _SHORT_BODY_BYTES:
            with suppress(exceptions.HTTPError, OSError):  # the body's end, at which urllib3 takes the connection
                response.read1(_SHORT_BODY_BYTES)
                if response.length_remaining is None:
                    response.read1(1)
    finally:
        response.close()
        response.release_conn()


def _tags(response: BaseHTTPResponse) -> tuple[str | None, str | None]:
    etags, times = response.headers.getlist("ETag"), response.headers.getlist("Last-Modified")
    return next(iter(etags), None), next(iter(times), None)


def _asked_wait_s(response: BaseHTTPResponse) -> float:
    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (exceptions.InvalidHeader, ValueError, OverflowError):
        return 0.0
