"""The last scrape. To Prometheus, a program that has finished and one that was killed are both just silent."""

import logging
import math
import sys
import threading
import time
from typing import NamedTuple

_MOST_SCRAPERS = 16
_GRACE_S = 2.0
_CHANCES = 3  # a scraper that misses this many turns has gone
_NOTICEABLE_S = 2.0

_log = logging.getLogger("streamflow")


class _Scraper(NamedTuple):
    last: float
    interval_s: float | None
    answered: float  # the start of its last scrape that was answered in time


class Farewell:
    """Learns when each Prometheus is due, so that a server that is closing can wait to tell it why."""

    def __init__(self, linger_s: float) -> None:
        self.started_at = time.time()
        self.finished = False
        self._linger_s = linger_s
        self._scrapers: dict[str, _Scraper] = {}
        self._scraped = threading.Condition()

    def note_scrape(self, client: str, began: float, *, in_time: bool) -> None:
        with self._scraped:
            before = self._scrapers.pop(client, None)
            answered = began if in_time else before.answered if before else -math.inf
            self._scrapers[client] = _Scraper(began, abs(began - before.last) if before else None, answered)
            if len(self._scrapers) > _MOST_SCRAPERS:
                del self._scrapers[next(iter(self._scrapers))]
            self._scraped.notify_all()

    def say(self, error: BaseException | None) -> None:
        """Mark the program as finished unless `error` ends it, and wait until each Prometheus that is due has seen."""
        self.finished = not is_failure(error)
        now = time.monotonic()
        with self._scraped:
            for client, (last, interval_s, _) in list(self._scrapers.items()):
                interval_s = interval_s or self._linger_s
                if not self._linger_s or last + interval_s > now + self._linger_s + _GRACE_S / 2:
                    continue
                if (due_s := last + interval_s - time.monotonic()) > _NOTICEABLE_S:
                    _log.warning("Waiting up to %.0f s for Prometheus's last scrape. linger_s=0 turns this off.", due_s)
                deadline = min(last + _CHANCES * interval_s, now + self._linger_s) + _GRACE_S
                while (scraper := self._scrapers.get(client)) and scraper.answered <= now:
                    if not self._scraped.wait(deadline - time.monotonic()):
                        break


def uncaught_error() -> BaseException | None:
    """At exit, return the error that has ended the program. At a prompt, errors end nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def is_failure(error: BaseException | None) -> bool:
    """Ctrl-C and cancellation are somebody's wish."""
    return bool(error.code) if isinstance(error, SystemExit) else isinstance(error, Exception)
