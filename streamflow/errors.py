"""The errors and warnings that streamflow raises."""

import math
import numbers
import re
from typing import Any

_HOST = r"(?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?"
# Some cameras and servers take parameters with no "?": /user=me&password=x, or /stream;key=x.
_QUERY = re.compile(r"\?|[;&](?=[\w.-]+=)|/(?=\w+=[^/?&]*&)")
_WHOLE_UP_TO_QUERY = re.compile(rf"(?:[^/?#]*@)?{_HOST}/[^?@]*\?[\w.-]+=")
_HIDDEN_QUERY = re.compile(r"\*\*\*[0-9a-f]{8}")
# In a text, a URL goes on past a space if a later word may be the rest of its login or query.
_URL_IN_TEXT = re.compile(r"://\S*(?:(?: +(?!\S*://)\S+){0,8} +(?!\S*://)(?=\S*[@?&]\w)\S+)?")


def shown_url(url: str) -> str:
    """Return `url` with `***` in place of its user and password, and of its query. A path stays as it is.

    People paste passwords with "@", "/", "?" and "#" unescaped, so whatever may be a part of one is hidden.
    """
    scheme, mark, rest = url.partition("://")
    if not mark:
        return url
    whole = _WHOLE_UP_TO_QUERY.match(rest)
    login, at, _ = rest[: whole.end() if whole else None].rpartition("@")
    if at and re.search("[:@]", rest.partition("/")[0]):
        if "?" in login:  # what follows is either the host or the end of a query
            return f"{scheme}://***"
        mark, rest = "://***@", rest[len(login) + 1 :]
    if (query := _QUERY.search(rest)) and not _HIDDEN_QUERY.fullmatch(rest, query.end()):
        rest = rest[: query.end()] + "***"
    return scheme + mark + shown_url(rest) if rest.count("://") < 8 else f"{scheme}://***"


def redact(text: str) -> str:
    """Return `text` with each URL in it as `shown_url` gives it. Prefer that where the URL's end is known."""

    def hide(found: re.Match[str]) -> str:
        url = found[0].rstrip(":,.;)]>'\"")
        return shown_url(url) + found[0][len(url) :]

    return _URL_IN_TEXT.sub(hide, text) if "://" in text else text


class StreamflowError(Exception):
    """The base of every error that streamflow raises."""


class UsageError(StreamflowError, ValueError):
    """An argument, a manifest, a saved state or an order of stages that can't work."""


class VideoError(StreamflowError):
    """A video that can't be read."""

    def __init__(self, path: str, cause: str) -> None:
        self.path = shown_url(path)
        self.cause = redact(cause)
        super().__init__(f"{self.path}: {self.cause}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.cause), self.__dict__


class WorkerError(StreamflowError):
    """A worker process that died or could not start."""


class OverloadedError(StreamflowError):
    """A request that `serve()` refused because too many are waiting."""


class VideoWarning(UserWarning):
    """A video that reads, but with damage or a loss."""


def refusal(stage: str, problem: str) -> UsageError:
    """Return the error for a stage that can't work where it stands."""
    return UsageError(f"stage {stage!r}: {problem}")


def check_count(name: str, value: Any, *, least: int = 1) -> int:
    """Return `value` as an int, or refuse an argument that is not a whole number from `least` up."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name} must be a number above 0, not {value!r}")
    return float(value)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
