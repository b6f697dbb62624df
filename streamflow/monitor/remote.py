"""Follows another process's live page, for `streamflow monitor` and for the other ranks of a host."""

import threading
import time
from typing import Any

import urllib3

from streamflow.errors import UsageError, shown_url
from streamflow.monitor.board import FORMAT_VERSION, TICK_S, Timeline

_TIMEOUT_S = 5.0
_UNWATCHED_S = 10.0


def page_address(text: str) -> str:
    """Return the URL of a process's page, given that of any of its pages, or its host and port."""
    full = text if "://" in text else f"http://{'127.0.0.1:' * text.isdecimal()}{text}"
    try:
        url = urllib3.util.parse_url(full)
    except ValueError:
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host or url.auth or url.query:
        raise UsageError(f"{shown_url(full)} is not the address of serve_metrics(): give one such as 127.0.0.1:19100")
    path = (url.path or "").rstrip("/").removesuffix("/metrics").removesuffix("/stats")
    return url._replace(path=f"{path}/", fragment=None).url


class RemoteTimeline(Timeline):
    """Asks on a thread of its own: `always`, or else only while somebody is looking."""

    def __init__(self, address: str, *, rank: int | None = None, always: bool = False) -> None:
        super().__init__(address.partition("://")[2].rstrip("/"))
        self.summary["rank"] = rank
        self._address = address
        self._always = always
        self._wanted_at = 0.0
        self._cursor = ""
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def want(self) -> None:
        self._wanted_at = time.monotonic()
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._follow, name="streamflow-follower", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        with urllib3.PoolManager(retries=False, timeout=_TIMEOUT_S) as pool:
            while not self._closed.is_set() and (self._always or time.monotonic() - self._wanted_at < _UNWATCHED_S):
                try:
                    fields = {"own": "1", "cursor": self._cursor}
                    self._take(pool.request("GET", f"{self._address}live.json", fields=fields).json())
                except urllib3.exceptions.ReadTimeoutError:
                    self.state = "silent"
                except urllib3.exceptions.HTTPError:
                    self.state, self.problem = "gone" if self.state in ("live", "silent") else self.state, ""
                except (ValueError, LookupError, TypeError):
                    self.state, self.problem = "absent", "What answers there is not serve_metrics() of this version."
                self._closed.wait(0.05 if self.state == "live" else TICK_S)

    def _take(self, answer: Any) -> None:
        if answer["version"] != FORMAT_VERSION:
            raise ValueError
        (process,), now = answer["processes"], time.monotonic()
        self.news.extend((now - age_s, values) for age_s, values in process.pop("points"))
        self.summary = process | {"name": self.summary["name"], "own": False}
        self.state, self.problem, self.seen_at, self._cursor = (
            process["state"],
            process["problem"],
            now,
            answer["cursor"],
        )
