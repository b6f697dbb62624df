"""Where a live stream comes from, and names for it that hold no secret."""

import contextlib
import functools
import hmac
import os
import re
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

from streamflow.errors import UsageError, shown_url
from streamflow.video.io.storage import LocalFile

Location = str | os.PathLike[str]

SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "srt", "udp")

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_AUTHORITY = re.compile(r"(?:[^/?#]*@)?(?:[\w.%-]*|\[[\w:.%]+\])(?::\d*)?(?:[/?]|$)")
_SECRET_IN_PATH = re.compile(r"((?:user\w*|pass\w*|pwd)=|^rtmps?://[^/]*/[^/]+/(?=.)).*", re.IGNORECASE | re.DOTALL)
_TAG_DIGITS = 8


@dataclass(frozen=True)
class Address:
    kind: Literal["network", "device", "file"]
    name: str
    target: str = field(repr=False)


def public_name(text: str, *, tell_logins_apart: bool = False) -> str:
    """Return `text`, or if it is a URL, that without its login, and with a tag in place of anything else it hides."""
    if "://" not in text:
        return text
    name = _SECRET_IN_PATH.sub(r"\1***", shown_url(text).replace("://***@", "://", 1))
    if re.search(rf"\*\*\*[0-9a-f]{{{_TAG_DIGITS}}}$", text) and name in (text, text[:-_TAG_DIGITS]):
        return text  # a name already
    if name.endswith("***"):
        return name + _tag(text if tell_logins_apart else re.sub(r"(?<=://)[^/?]*@", "", text, count=1))
    return f"{name}?***{_tag(text)}" if tell_logins_apart else name


def _tag(url: str) -> str:
    """With a plain hash, whoever sees a name could try passwords until one gives it."""
    return hmac.new(_naming_key(), url.encode(errors="surrogatepass"), "sha256").hexdigest()[:_TAG_DIGITS]


@functools.cache
def _naming_key() -> bytes:
    """Return this user's secret, which is not in the cache folder, since that is emptied and shared."""
    key = secrets.token_bytes(32)
    with contextlib.suppress(OSError, RuntimeError):  # with no home to keep it in, it lasts as long as the process
        file = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "streamflow", "naming-key")
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as new, contextlib.suppress(FileExistsError):
                new.write(key)
                os.link(new.name, file)  # of processes that start together, one wins
        return file.read_bytes() or key
    return key


def parse_address(location: Location) -> Address:
    """Refuse what can never work. A camera or a device that is merely absent may still come."""
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"a camera is a URL, a file or a device such as /dev/video0, not a {type(location).__name__}")
    target = os.fsdecode(location).strip()
    if target.startswith("file://"):
        target = unquote(target.removeprefix("file://"))
    if match := _SCHEME.match(target):
        if (scheme := match[1].lower()) not in SCHEMES:
            raise UsageError(f"{public_name(target)}: a camera's URL must start with one of {', '.join(SCHEMES)}")
        target = f"{scheme}://{_with_login_escaped(target[match.end() :])}"
        return Address("network", public_name(target), target)
    if target.startswith(("/dev/video", "/dev/v4l/")):
        return Address("device", target, target)
    if not os.path.exists(target) and re.search(r"://|@|\?.*=", target):
        # The text may hold a password, in a place that we can't tell.
        raise UsageError("a camera is neither a file that exists nor a whole URL, which starts like rtsp://")
    LocalFile(target).close()
    return Address("file", target, os.path.abspath(target))


def _with_login_escaped(rest: str) -> str:
    """FFmpeg would end the server's name at a "#", "/" or "?" in a password, and connect to the wrong place."""
    if not _AUTHORITY.match(rest):
        for at in re.finditer("@", rest):
            if _AUTHORITY.match(rest, at.end()) and "@" not in re.split("[/?]", rest[at.end() :])[0]:
                return quote(rest[: at.start()], safe=":%") + rest[at.start() :]
    return rest
