"""Bytes that are fetched for clips before their turn comes. Clips that wait at the same time share them."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from streamflow.video.io.remote.file import RemoteFile, join_spans, subtract_spans
from streamflow.video.io.remote.session import Piece
from streamflow.video.io.storage import ByteSpan


class SharedPieces:
    """Knows the pieces that are on their way, or that some clip still holds. It keeps none alive itself."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pieces: WeakValueDictionary[tuple[str, ByteSpan], Any] = WeakValueDictionary()  # an array or its future

    def fetch(self, file: RemoteFile, spans: Sequence[ByteSpan], most_bytes: int) -> tuple[Piece, ...]:
        """Return pieces that cover the last `most_bytes` of `spans`: a reader that goes on has had the first."""
        wanted = _last_bytes(join_spans(spans, file.size), most_bytes)
        with self._lock:
            found = {
                span: data
                for (identity, span), data in self._pieces.items()
                if identity == file.identity and any(span[0] < sum(each) and each[0] < sum(span) for each in wanted)
            }
            # With a few scattered pieces at hand, one request for everything is cheaper than one for each gap.
            if len(missing := subtract_spans(wanted, found)) > len(wanted):
                found, missing = {}, wanted
            own: dict[ByteSpan, Future[Any]] = {span: Future() for span in missing}
            self._pieces.update({(file.identity, span): future for span, future in own.items()})
        try:
            for (span, future), piece in zip(own.items(), file.fetch(missing), strict=True):
                data = found[span] = np.frombuffer(piece.data, np.uint8)  # worker processes get arrays by reference
                with self._lock:
                    self._pieces[file.identity, span] = data
                future.set_result(data)
        finally:
            for future in own.values():
                if not future.done():
                    future.set_result(None)  # whoever waits for it fetches it when it is needed
        arrived = [(span[0], data.result() if isinstance(data, Future) else data) for span, data in found.items()]
        return tuple(Piece(start, data) for start, data in arrived if data is not None)


def _last_bytes(spans: list[ByteSpan], most: int) -> list[ByteSpan]:
    kept = []
    for start, count in reversed(spans):
        if most > 0:
            kept.append((start + max(0, count - most), min(count, most)))
        most -= count
    return kept[::-1]
