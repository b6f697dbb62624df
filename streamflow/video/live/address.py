"""Where a live stream comes from, and a name for it that holds no password."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

from streamflow.errors import UsageError, redact
from streamflow.video.io.storage import LocalFile

Location = str | os.PathLike[str]

_SCHEMES = ("rtsp", "rtsps", "http", "https")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_CREDENTIALS = re.compile(r"(?<=://).*@", re.DOTALL)  # to the last "@": passwords are pasted unescaped
_PASSWORD_IN_PATH = re.compile(r"((?:pass\w*|pwd)=)[^&]*", re.IGNORECASE)  # as in /user=admin_password=x


@dataclass(frozen=True)
class Address:
    kind: Literal["network", "device", "file"]
    name: str
    target: str = field(repr=False)


def public_name(text: str) -> str:
    """Return `text`, or if it is a URL, that without its user, password and tokens."""
    return redact(_PASSWORD_IN_PATH.sub(r"\1***", _CREDENTIALS.sub("", text))) if "://" in text else text


def parse_address(location: Location) -> Address:
    """Refuse what can never work. A camera or a device that is merely absent may still come."""
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"a camera is a URL, a file or a device such as /dev/video0, not a {type(location).__name__}")
    target = os.fsdecode(location).strip()
    if target.startswith("file://"):
        target = unquote(target.removeprefix("file://"))
    if match := _SCHEME.match(target):
        if (scheme := match[1].lower()) not in _SCHEMES:
            raise UsageError(f"{public_name(target)}: a camera's URL must start with one of {', '.join(_SCHEMES)}")
        return Address("network", public_name(target), scheme + target[len(scheme) :])
    if target.startswith(("/dev/video", "/dev/v4l/")):
        return Address("device", target, target)
    if not os.path.exists(target) and ("://" in target or re.search(":.*@", target)):
        # The text may hold a password, in a place that we can't tell.
        raise UsageError("a camera is neither a file nor a whole URL: it should start like rtsp://")
    LocalFile(target).close()
    return Address("file", target, os.path.abspath(target))
