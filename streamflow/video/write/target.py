"""Where `write` writes: a path or URL with fields, and what those may become."""

import hashlib
import os
import re
import string
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import PurePath
from urllib.parse import urlsplit

from streamflow.errors import UsageError, shown_url

_FIELDS = ("camera", "video", "time")
_SCHEMES = ("rtsp", "rtmp")
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://(?P<authority>[^/]*)(?P<rest>.*)", re.DOTALL)
_UNSAFE_IN_FILE = re.compile(r"[^\w .,()+=@-]|^[. ]|[. ]$")
_UNSAFE_IN_URL = re.compile(r"[^\w.-]|^\.|\.$", re.ASCII)
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # on Windows, in every folder
_LONGEST_NAME = 100  # bytes
_HOW = 'give a path that ends in ".mp4", or a URL that starts with rtsp:// or rtmp://'


@dataclass(frozen=True)
class WriteTarget:
    """`scheme` is empty for files. `fixed` is the start that no field can change: a folder, or a server."""

    scheme: str
    fixed: str = field(repr=False)  # a URL may hold a password or a stream key
    template: str = field(repr=False)

    @property
    def fields(self) -> set[str]:
        return {name for _, name, _, _ in string.Formatter().parse(self.template) if name is not None}

    def fill(self, subject: str, *, is_camera: bool, time_s: float = 0.0, captured_at: float | None = None) -> str:
        """Return the path or URL for a camera or a video, from `time_s` into it or from a Unix time."""
        name = subject if is_camera else _video_name(subject)
        safe = safe_name(name or "video", _UNSAFE_IN_URL if self.scheme else _UNSAFE_IN_FILE)
        filled = self.template.format(camera=safe, video=safe, time=_Moment(time_s, captured_at))
        return self.fixed + filled if self.scheme else os.path.join(self.fixed, filled)


def _video_name(path: str) -> str:
    """Return a file's name without its ending. What follows that, as a table's row or a query's digest does, stays."""
    path, _, digest = path.partition("?***") if "://" in path else (path, "", "")
    return re.sub(r"(?<=.)\.\w+$", "", PurePath(path).name) + f"-{digest}" * bool(digest)


@dataclass(frozen=True)
class _Moment:
    time_s: float
    captured_at: float | None

    def __format__(self, pattern: str) -> str:
        seconds = round(max(0.0, self.time_s) if self.captured_at is None else self.captured_at, 3)
        moment = datetime.fromtimestamp(seconds, UTC)
        if pattern:
            return moment.strftime(pattern)
        rest = f"{moment:%M-%S}.{moment.microsecond // 1000:03}"
        return f"{int(seconds // 3600):02}-{rest}" if self.captured_at is None else f"{moment:%Y-%m-%d_%H}-{rest}Z"


def safe_name(name: str, unsafe: re.Pattern[str]) -> str:
    """Return a name as one part of a path. One that must change gets a digest, so that it stays unlike all others."""
    safe = unsafe.sub("_", name).encode()[:_LONGEST_NAME].decode(errors="ignore")
    safe = f"_{safe}" if _DEVICE.fullmatch(safe) else safe
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"


def parse_target(target: str | os.PathLike[str]) -> WriteTarget:
    """No error quotes the text, which may hold a password in a place that we can't tell."""
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"write() takes a path or a URL, not a {type(target).__name__}")
    text = os.fsdecode(target).strip().removeprefix("\ufeff")
    if not text.replace(" ", "").isprintable():
        raise UsageError("the target of write() has a line break, or a character that can't be seen")
    if url := _URL.match(text):
        parsed = _parse_url(url["scheme"].lower(), url["authority"], url["rest"])
    elif text.lower().endswith(".mp4") and not re.match(r"(rtsp|rtmp)s?:|.*://", text, re.IGNORECASE):
        parsed = WriteTarget("", os.getcwd(), os.path.expanduser(text))
    else:
        raise UsageError(f"write() can't tell what its target is: {_HOW}")
    _check_fields(parsed)
    return parsed


def _parse_url(scheme: str, authority: str, rest: str) -> WriteTarget:
    if scheme not in _SCHEMES:
        raise UsageError(f"write() can't send to {scheme}://: {_HOW}")
    server = authority.rpartition("@")[2]
    try:
        parts = urlsplit(f"//{server}")
        whole = bool(parts.hostname) and parts.port != 0 and not re.search(r"[{}\s?#]", server)
    except ValueError:
        whole = False
    if not whole or "@" in rest.partition("?")[0] or re.search("[?#]", authority):
        raise UsageError(
            f"write() needs a URL like {scheme}://user:password@server:port/path, with no field in the server. "
            'In a password, write "/", "?" and "#" as %2F, %3F and %23'
        )
    return WriteTarget(scheme, f"{scheme}://{authority}", rest)


def _check_fields(target: WriteTarget) -> None:
    try:
        parts = [part for part in string.Formatter().parse(target.template) if part[1] is not None]
    except ValueError:
        raise UsageError("the target of write() has a lone brace: write it twice to mean the brace itself") from None
    for _, name, pattern, conversion in parts:
        if name not in _FIELDS or conversion or (pattern and (name != "time" or "{" in pattern)):
            raise UsageError("the target of write() may hold only {camera}, {video}, {time} and {time:%Y-%m-%d}")
        if name == "time" and target.scheme:
            raise UsageError("a stream has one address for as long as it runs, so its URL can't hold {time}")


def shown_stream(url: str) -> str:
    """Return a stream's URL without its login, its query, and for RTMP its key, which follows the application."""
    return re.sub(r"^(rtmp://[^/]*(?:/[^/ ]+(?=/.))?)/.+", r"\1/***", shown_url(url))
