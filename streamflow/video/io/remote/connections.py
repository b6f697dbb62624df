"""urllib3's pools of connections, set up so that another thread can cut their requests off."""

import logging
import re
import socket
import ssl
import threading
import time
import urllib.request
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from weakref import WeakSet

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from streamflow.errors import redact
from streamflow.video.io.remote import retries
from streamflow.video.io.remote.session import current_session

SAFE_IN_URLS = "%/:=&?~#+!$,;'@()*[]"

_HOSTS = 16
_IDLE_S = 30.0  # a router may forget a quiet connection, and tell neither end


class Connections:
    """The open connections of one session."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._managers: dict[tuple[str, str | None], _DirectManager] = {}
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._stopped = False
        self._used = time.monotonic()
        self._routes: dict[tuple[str, str], str | None] = {}

    def get(self, url: str, headers: dict[str, str], tries: retries.Tries) -> urllib3.BaseHTTPResponse:
        """Return the response that redirects and retries end in, with its whole URL, and its body unread."""
        options: dict[str, Any] = {"timeout": retries.TIMEOUT_S, "preload_content": False, "decode_content": False}
        return self.manager_for(url).urlopen("GET", url, headers=headers, retries=tries, **options)

    def watch(self, opened: socket.socket) -> None:
        with self._lock:
            if self._stopped:
                raise ConnectionAbortedError
            self._sockets.add(opened)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for opened in list(self._sockets):
                with suppress(OSError):  # the base class's method, which leaves TLS to the thread that reads
                    socket.socket.shutdown(opened, socket.SHUT_RDWR)
            for manager in self._managers.values():
                manager.clear()

    def manager_for(self, url: str) -> "_DirectManager":
        scheme, host, *_ = urlsplit(url)
        with self._lock:
            if time.monotonic() > self._used + _IDLE_S:
                self._managers, self._routes = {}, {}
            self._used = time.monotonic()
            if (scheme, host) not in self._routes:  # reading the environment costs as much as a request
                bypass = urllib.request.proxy_bypass(host)
                self._routes[scheme, host] = None if bypass else urllib.request.getproxies().get(scheme)
            key = scheme, self._routes[scheme, host]
            if key not in self._managers:
                self._managers[key] = _make_manager(*key)
            return self._managers[key]


def basic_login(url: str) -> str | None:
    parts = urlsplit(url)
    if parts.username is None:
        return None
    login = unquote(f"{parts.username}:{parts.password or ''}").encode().decode("latin-1")  # sent as UTF-8
    return urllib3.make_headers(basic_auth=login)["authorization"]


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


class _DirectManager(urllib3.PoolManager):
    def urlopen(self, method: str, url: str, redirect: bool = True, **options: Any) -> urllib3.BaseHTTPResponse:  # type: ignore[override]
        # urllib3 calls this again for each redirect, whose host may have another proxy, or none.
        url = quote(url, SAFE_IN_URLS, "latin-1")  # the bytes of a Location header, as they came
        manager = current_session().keep(Connections).manager_for(url)
        response = super(_DirectManager, manager).urlopen(method, url, redirect, **options)
        if not (response.url or "").startswith("http"):
            response.url = url
        return response


class _ProxiedManager(_DirectManager, urllib3.ProxyManager):
    pass


def _make_manager(scheme: str, proxy: str | None) -> "_DirectManager":
    options: dict[str, Any] = {"num_pools": _HOSTS, "maxsize": retries.CONNECTIONS}
    if scheme == "https":
        options["ssl_context"] = _trust(ssl.get_default_verify_paths())
    if proxy is None:
        manager = _DirectManager(**options)
    else:
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        headers = {"Proxy-Authorization": login} if (login := basic_login(proxy)) else {}
        manager = _ProxiedManager(without_login(proxy), proxy_headers=headers, **options)
    manager.pool_classes_by_scheme = {"http": _PlainPool, "https": _SecurePool}
    return manager


@cache
def _trust(paths: ssl.DefaultVerifyPaths) -> ssl.SSLContext:
    """Load the system's certificates once, not for each connection."""
    return ssl.create_default_context()


class _PlainConnection(HTTPConnection):
    """Shows its socket to the session from before it connects, which urllib3's own doesn't allow."""

    _twin: socket.socket | None = None

    def _new_conn(self) -> socket.socket:
        failure = OSError("the host has no address")
        for family, kind, protocol, _, address in socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM):
            opened = None
            try:
                opened = socket.socket(family, kind, protocol)
                opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                opened.settimeout(self.timeout)
                self._close_twin()
                self._twin = opened.dup()  # TLS takes the first one's descriptor away during its handshake
                current_session().keep(Connections).watch(self._twin)
                opened.connect(address)
                return opened
            except BaseException as error:
                if opened is not None:
                    opened.close()
                if not isinstance(error, OSError):
                    raise
                failure = error
        raise failure

    def connect(self) -> None:
        try:
            super().connect()
            current_session().keep(Connections).watch(self.sock)
        finally:
            self._close_twin()

    def _close_twin(self) -> None:
        if self._twin is not None:
            self._twin.close()


class _SecureConnection(_PlainConnection, HTTPSConnection):
    pass


class _PlainPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _PlainConnection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


def _hide_secrets(record: logging.LogRecord) -> bool:
    """urllib3 logs each request's URL, with its signature."""
    if (hidden := re.sub(r"\?[^\s'\"]+", "?***", redact(text := record.getMessage()))) != text:
        record.msg, record.args = hidden, ()
    return True


for _name in ("urllib3.connectionpool", "urllib3.connection", "urllib3.poolmanager", "urllib3.util.retry"):
    logging.getLogger(_name).addFilter(_hide_secrets)
