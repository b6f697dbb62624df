"""A remote video as a `Storage`: which ranges to ask for, and which to keep."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

from streamflow.errors import VideoError
from streamflow.video.io.archive import find_member, split_member
from streamflow.video.io.remote.member import MemberOrigin
from streamflow.video.io.remote.origin import Origin
from streamflow.video.io.remote.session import OUTSIDE_PIPELINES, Piece, Version, current_session, fetched_of
from streamflow.video.io.remote.urls import unsigned
from streamflow.video.io.storage import CHANGED, ByteSpan, Storage, digest

T = TypeVar("T")

BLOCK_BYTES = 2**17  # less than this isn't worth a request of its own, nor is a gap of this size worth leaving out
_MOST_READ_AHEAD_BLOCKS = 32
_EXPECTED_BYTES = 32 * 2**20  # fetched at once
_REQUESTS_AT_ONCE = 16
_MANY_SPANS = 128
_KEPT_BYTES = 8 * 2**20
_KEPT_PIECES = 64


class RemoteFile(Storage):
    """Fetches exactly what it was told to expect. Elsewhere it asks for more at a time while reading goes on."""

    remote = True

    def __init__(self, url: str) -> None:
        self._url, self.place = url, unsigned(url)
        self._origin = origin_of(url)
        self.name = self._origin.name
        self._pieces: deque[Piece] = deque()  # the newest first
        self._expected: list[ByteSpan] = []
        self._read_ahead = self._read_ahead_end = 0
        self.version = self._find_version()
        self.size, self.lasting = self.version.size, self.version.lasting
        self._identity, self.former_identity = self.version.identity, self.version.former_identity

    def expect(self, spans: Iterable[ByteSpan]) -> None:
        self._expected = join_spans(spans, self.size)

    def read(self, offset: int, count: int) -> bytes:
        end, parts = min(offset + count, self.size), []
        while offset < end:
            pieces = self._at_hand()
            piece = next((piece for piece in pieces if piece.start <= offset < piece.end), None)
            piece = piece or self._load(offset, end, pieces)
            parts.append(memoryview(piece.data)[offset - piece.start : end - piece.start])
            offset = piece.end
        return b"".join(parts)

    def fetch(self, spans: Sequence[ByteSpan]) -> list[Piece]:
        """Return the bytes of each span, with a request for each, several at once."""
        session = current_session()

        def fetch_one(span: ByteSpan) -> Piece:
            start, end = span[0], sum(span)
            with session.using():
                return Piece(start, self._ask(lambda: self._origin.fetch(start, end, self.version)))

        if len(spans) <= 1:
            return [fetch_one(span) for span in spans]
        # A new connection costs several round trips, which only other files or many ranges make up for.
        worthwhile = session is not OUTSIDE_PIPELINES or len(self._expected) > _MANY_SPANS
        pool = ThreadPoolExecutor(min(len(spans), _REQUESTS_AT_ONCE if worthwhile else 2), "streamflow-fetch")
        try:
            pieces = list(pool.map(fetch_one, spans))
        except BaseException as error:
            pool.shutdown(wait=isinstance(error, Exception), cancel_futures=True)  # Ctrl-C waits for nobody
            raise
        pool.shutdown()
        return pieces

    def close(self) -> None:
        self._pieces.clear()
        self._origin.close()

    def _find_version(self) -> Version:
        for fetched in fetched_of(self._url):
            if fetched.version is not None:
                return fetched.version
        self._raise_earlier_failure()
        session = current_session()
        with session.turn(self._url):
            if (version := session.recall(self._url)) is None:
                version = self._identify(self._ask(self._origin.version))
                session.remember(self._url, version, self._origin.version_holds_s)
        return version

    def _identify(self, version: Version) -> Version:
        # With no name for the version from the server, the first bytes have to tell one file from another of its size.
        proof = version.lasting or self._ask(lambda: self._origin.fetch(0, min(BLOCK_BYTES, version.size), version))
        if isinstance(proof, bytes):
            self._pieces.append(Piece(0, proof))
        plain, signed = (digest(url, *self._origin.naming(version), proof) for url in (unsigned(self._url), self._url))
        return version._replace(identity=plain, former_identity=None if signed == plain else signed)

    def _ask(self, attempt: Callable[[], T]) -> T:
        session = current_session()
        session.recall(self._url)  # a server that has just failed is not tried all over again
        try:
            return attempt()
        except VideoError as error:
            session.remember(self._url, None if error.cause == CHANGED else error)
            raise

    def _raise_earlier_failure(self) -> None:
        for fetched in fetched_of(self._url):
            if fetched.failure is not None:
                raise VideoError(fetched.failure.path, fetched.failure.cause)

    def _at_hand(self) -> list[Piece]:
        ahead = [each.pieces for each in fetched_of(self._url) if each.version == self.version]
        return [*(piece for pieces in ahead for piece in pieces), *self._pieces]

    def _load(self, start: int, end: int, at_hand: list[Piece]) -> Piece:
        """Fetch the piece at `start`, and whatever else is likely to be read soon."""
        self._raise_earlier_failure()
        held = [(piece.start, len(piece.data)) for piece in at_hand]
        at = bisect_right(self._expected, start, key=sum)
        if at < len(self._expected) and self._expected[at][0] <= start:
            coming = [(start, max(sum(self._expected[at]), end) - start), *self._expected[at + 1 :][:_KEPT_PIECES]]
            # Scraps, as from indexing, are fetched again: going round them makes more pieces than are kept.
            large = [span for span in held if span[1] > BLOCK_BYTES]
            spans = _first_bytes(subtract_spans(join_spans(coming, self.size), large), _EXPECTED_BYTES)[:_KEPT_PIECES]
        else:
            blocks = 2 * self._read_ahead if start == self._read_ahead_end else 1
            self._read_ahead = min(max(blocks, 1), _MOST_READ_AHEAD_BLOCKS)
            count = min(max(end - start, self._read_ahead * BLOCK_BYTES), self.size - start, _EXPECTED_BYTES)
            spans = subtract_spans([(start, count)], held)[:1]
            self._read_ahead_end = sum(spans[0])
        new = self.fetch(spans)
        self._pieces.extendleft(reversed(new))
        while len(self._pieces) > len(new) and (
            len(self._pieces) > _KEPT_PIECES or sum(len(piece.data) for piece in self._pieces) > _KEPT_BYTES
        ):
            self._pieces.pop()
        return new[0]


def _locate(archive: str, member: str) -> tuple[Version, ByteSpan]:
    with closing(RemoteFile(archive)) as file:
        return file.version, find_member(file, member)


def origin_of(url: str) -> Origin:
    if parts := split_member(url):
        return MemberOrigin(origin_of(parts[0]), parts[1], partial(_locate, *parts))
    # These are slow to import, and most pipelines need none.
    if url.startswith("hf://"):
        from streamflow.video.io.remote.hub import HubOrigin

        return HubOrigin(url)
    if url.lower().startswith(("http://", "https://")):
        from streamflow.video.io.remote.http import HttpOrigin

        return HttpOrigin(url)
    from streamflow.video.io.remote.buckets import FsspecOrigin

    return FsspecOrigin(url)


def join_spans(spans: Iterable[ByteSpan], size: int) -> list[ByteSpan]:
    """Return the spans in order and within a file of this size, with those that lie close together as one."""
    joined: list[ByteSpan] = []
    for start, count in sorted(spans):
        end = min(start + count, size)
        if joined and start <= sum(joined[-1]) + max(BLOCK_BYTES, count):  # which at most doubles a large span
            start, end = joined[-1][0], max(end, sum(joined.pop()))
        if 0 <= start < end:
            joined.append((int(start), int(end - start)))
    return joined


def subtract_spans(spans: Iterable[ByteSpan], held: Iterable[ByteSpan]) -> list[ByteSpan]:
    left, held = [], sorted(held)
    for start, count in spans:
        end = start + count
        for other, length in held:
            if start < other < end:
                left.append((start, other - start))
            if other < end:
                start = max(start, other + length)
        if start < end:
            left.append((start, end - start))
    return left


def _first_bytes(spans: Iterable[ByteSpan], most: int) -> list[ByteSpan]:
    kept = []
    for start, count in spans:
        if most > 0:
            kept.append((start, min(count, most)))
        most -= count
    return kept
