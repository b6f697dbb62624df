"""The limit: the least decoding that gives the workload's exact frames, on every core, with the frames thrown away."""

import contextlib
import functools
import itertools
import multiprocessing
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamflow.bench.inside.workload import Workload
from streamflow.system import usable_cores
from streamflow.video.index.decoding import decode_packet, primed_decoder
from streamflow.video.index.packets import PacketSource
from streamflow.video.index.store import load_index
from streamflow.video.io.inputs import open_storage

_MOST_KEPT_BYTES = 64 * 2**20  # in each process
_MOST_SPARE_DECODERS = 16


class PacketSpan(NamedTuple):
    """Packets that decode without any before them."""

    path: str
    first: int  # a keyframe's packet
    wanted: Counter[int]  # the frames that the workload takes from each packet


def describe(workload: Workload) -> str:
    work = "every frame" if workload.in_order else "only the packets that the clips need"
    return f"bare PyAV decoding of {work}, in {usable_cores()} processes, with no indexing, scaling or copying"


def packet_spans(workload: Workload) -> list[PacketSpan]:
    """Cut the work at keyframes. Clips of one file that were shuffled together share a pass."""
    if workload.in_order:
        passes: Any = ((visit.path, range(visit.start_frame, visit.end_frame)) for visit in workload.visits)
    else:
        grouped: dict[tuple[str, int, int], list[int]] = defaultdict(list)
        for number, clip in enumerate(workload.clips):
            grouped[clip.path, clip.label, number // workload.group_size] += clip.indices
        passes = ((path, sorted(frames)) for (path, *_), frames in grouped.items())
    found, index_of = [], functools.cache(load_index)
    for path, frames in passes:
        index = index_of(path)
        starts = index.key_packets[index.keyframes.searchsorted(frames, "right") - 1]
        by_start: dict[int, Counter[int]] = defaultdict(Counter)
        for start, packet in zip(starts.tolist(), index.frame_packets[frames].tolist(), strict=True):
            by_start[start][packet] += 1
        found += [PacketSpan(path, start, wanted) for start, wanted in by_start.items()]
    return found


def build(workload: Workload) -> Iterator[None]:
    fork = multiprocessing.get_context("fork")
    spans, taken, frames, batch_done = packet_spans(workload), fork.Value("q", 0), fork.Value("q", 0), fork.Semaphore(0)
    in_a_batch = workload.batch_size * workload.frames

    def work() -> None:
        decoder = BareDecoder()
        while (number := _add(taken, 1)) < len(spans):
            for count in decoder.decode(spans[number], in_a_batch // 4):
                for _ in range((_add(frames, count) % in_a_batch + count) // in_a_batch):
                    batch_done.release()

    workers = [fork.Process(target=work, daemon=True) for _ in range(usable_cores())]
    for worker in workers:
        worker.start()
    all_ended = False
    try:
        for _ in workload.batches:
            while not batch_done.acquire(timeout=1):
                if any(worker.exitcode for worker in workers):
                    raise RuntimeError("a decoding process died")
                if all_ended:  # before this wait began, so no batch can have slipped in after it
                    raise RuntimeError("the decoding processes ended before the last batch")
                all_ended = not any(worker.is_alive() for worker in workers)
            yield None
    finally:
        for worker in workers:
            worker.terminate()


class BareDecoder:
    """Keeps decoders and packets from span to span, so that next to nothing is left but decoding."""

    def __init__(self) -> None:
        self._index_of = functools.cache(load_index)
        self._spare: dict[Any, Any] = {}
        self._packets: dict[tuple[str, int], list[Any]] = defaultdict(list)
        self._kept_bytes = 0

    def decode(self, span: PacketSpan, step: int) -> Iterator[int]:
        """Decode a span, and yield counts of wanted frames that are done: over `step` each, and then the rest."""
        index, wanted, done, skipping = self._index_of(span.path), span.wanted, 0, False
        setup, count = index.decoder, max(wanted) + 1 - span.first
        packets, decoder = self._packets[span.path, span.first], self._spare.pop(setup, None)
        if decoder is None or len(packets) < count:
            with (
                contextlib.closing(open_storage(span.path)) as storage,
                contextlib.closing(PacketSource(storage, index.packets)) as source,
            ):
                decoder = decoder or primed_decoder(setup, source, span.first)
                if len(packets) < count:
                    packets = list(itertools.islice(source.starting_at(span.first), count))
                    self._kept_bytes += sum(packet.size for packet in packets)
                    if self._kept_bytes <= _MOST_KEPT_BYTES:
                        self._packets[span.path, span.first] = packets
        decoder.skip_frame = "DEFAULT"
        for number, packet in zip(range(span.first, span.first + count), packets, strict=False):
            if setup.may_skip and skipping == (number in wanted):
                skipping = not skipping
                decoder.skip_frame = "NONREF" if skipping else "DEFAULT"
            decode_packet(decoder, packet)
            done += wanted.get(number, 0)
            if done > step:
                yield done
                done = 0
        decode_packet(decoder, None)
        if setup.stateless and len(self._spare) < _MOST_SPARE_DECODERS:
            decoder.flush_buffers()
            self._spare[setup] = decoder
        yield done


def _add(shared: Any, amount: int) -> int:
    """Add to a number that processes share, and return what it was."""
    with shared.get_lock():
        before: int = shared.value
        shared.value = before + amount
    return before
