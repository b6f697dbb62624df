"""The errors and warnings that streamflow raises."""

import math
import numbers
import re
from typing import Any

# Greedy up to the last "@" of the word, since people paste passwords with "@" and "/" unescaped.
_URL_USER = re.compile(r"(?P<user>\b[A-Za-z][A-Za-z0-9+.-]*://[^\s/:]*):\S*@")
_URL_SECRET = re.compile(
    r"(?P<key>[?&;][\w.-]*(?:pass|pwd|token|secret|signature|sig|key|credential|auth)[\w.-]*=)[^&;\s'\"]*",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Return `text` with the password and secret query values of each URL in it replaced by `***`."""
    if "://" not in text:
        return text
    return _URL_SECRET.sub(r"\g<key>***", _URL_USER.sub(r"\g<user>:***@", text))


class StreamflowError(Exception):
    """The base of every error that streamflow raises."""


class UsageError(StreamflowError, ValueError):
    """An argument, a manifest, a saved state or an order of stages that can't work."""


class VideoError(StreamflowError):
    """A video that can't be read."""

    def __init__(self, path: str, cause: str) -> None:
        self.path = redact(path)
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
