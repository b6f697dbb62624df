"""How long a server is waited for, and how often it is asked. urllib3 does the counting."""

import logging
import re
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Self

from urllib3 import BaseHTTPResponse, Retry, exceptions

from streamflow.errors import VideoError
from streamflow.video.io.remote.session import current_session
from streamflow.video.io.storage import OUT_OF_RESOURCES

TIMEOUT_S = 10.0  # to connect, and then for each `BYTES_PER_TIMEOUT`
BYTES_PER_TIMEOUT = 2**17
RETRY_WAITS_S = (0.1, 0.5, 2.0)
CONNECTIONS = 64  # to each host: two for each fetching thread

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_MOST_REDIRECTS = 10
_LONGEST_WAIT_S = 600.0  # the Hugging Face Hub counts requests over five minutes
_NOTICED_WAIT_S = 10.0
_SHORT_BODY_BYTES = 2**14

_log = logging.getLogger("streamflow")


class Tries(Retry):
    """The tries of one read. Its waits end when the session does, and what it gives up with is a `VideoError`."""

    name = ""

    @classmethod
    def of(cls, name: str) -> Self:
        private = Retry.DEFAULT_REMOVE_HEADERS_ON_REDIRECT | {"Host"}
        tries = cls(total=None, status_forcelist=_PASSING_STATUSES, remove_headers_on_redirect=private)
        tries.name = name
        return tries

    def new(self, **changes: Any) -> Self:
        tries = super().new(**changes)
        tries.name = self.name
        return tries

    @property
    def failures(self) -> int:
        return sum(each.redirect_location is None for each in self.history)

    def after(self, error: Exception) -> Self:
        """Count a failure that urllib3 doesn't see, as in a body or in fsspec, and wait for the next try."""
        tries = self.increment("GET", error=error)
        tries.sleep()
        return tries

    def increment(self, *call: Any, **details: Any) -> Self:
        response, error = details.get("response"), details.get("error")
        if response is not None:
            finish(response)  # urllib3 would read the body to its end, which may never come
            if re.match(r"(?i)(?!https?:)[a-z][a-z0-9+.-]*:", response.get_redirect_location() or ""):
                raise VideoError(self.name, "the server redirects to an address that is not HTTP.")
        current_session().pause(0)  # a request that was cut off is not the file's fault
        error = first_cause(error)
        if isinstance(error, ValueError) or getattr(error, "errno", None) in OUT_OF_RESOURCES:
            # No wait would mend it. A certificate that isn't trusted is a ValueError.
            raise error  # type: ignore[misc]
        tries = super().increment(*call, **details)
        if len(tries.history) - tries.failures > _MOST_REDIRECTS:
            raise VideoError(self.name, f"the server redirects more than {_MOST_REDIRECTS} times.")
        if tries.failures > len(RETRY_WAITS_S):
            cause = "timed out" if isinstance(error, exceptions.TimeoutError) else str(error).rstrip(".")
            cause = cause if response is None else status_of(response)
            cause = f"reading failed {tries.failures} times: {cause or type(error).__name__}."
            raise VideoError(self.name, cause) from None
        return tries

    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        asked_s = 0.0 if response is None else self._asked_wait_s(response)
        if response is not None and asked_s > _NOTICED_WAIT_S:
            answer = f"the server answered {status_of(response)}, and asks for a wait of {asked_s:.0f} s."
            if asked_s > _LONGEST_WAIT_S:
                raise VideoError(self.name, answer)
            _log.warning("%s: %s", self.name, answer)
        current_session().pause(max(asked_s, RETRY_WAITS_S[self.failures - 1]))

    def sleep_for_retry(self, response: BaseHTTPResponse) -> bool:
        return False  # before a redirect, in a way that nothing could interrupt

    def _asked_wait_s(self, response: BaseHTTPResponse) -> float:
        with suppress(exceptions.InvalidHeader, ValueError, OverflowError):
            if (asked_s := self.get_retry_after(response)) is not None:
                return asked_s
        reset = re.search(r"\bt=([0-9]{1,9})", response.headers.get("RateLimit", ""))
        return float(reset[1]) + 1 if reset and response.status == HTTPStatus.TOO_MANY_REQUESTS else 0.0


def first_cause(error: BaseException | None) -> BaseException | None:
    """Return the error that urllib3 has wrapped."""
    while isinstance(error, exceptions.HTTPError) and error.args and isinstance(error.args[-1], Exception):
        error = error.args[-1]
    return error


def status_of(response: BaseHTTPResponse) -> str:
    return f"HTTP {response.status} {response.reason or ''}".strip()


def finish(response: BaseHTTPResponse) -> None:
    """Give the connection back for another request if little of the body is left, or else close it."""
    try:
        if (left := response.length_remaining) is None or left <= _SHORT_BODY_BYTES:
            with suppress(exceptions.HTTPError, OSError):  # the body's end, at which urllib3 takes the connection
                response.read1(_SHORT_BODY_BYTES)
                if response.length_remaining is None:
                    response.read1(1)
    finally:
        response.close()
        response.release_conn()
