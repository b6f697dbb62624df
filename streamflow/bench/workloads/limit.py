"""The limit: the least decoding that gives the workload's exact frames, on every core, with the frames thrown away."""

import contextlib
import functools
import multiprocessing
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamflow.bench.workloads.workload import Workload
from streamflow.system import usable_cores
from streamflow.video import load_index
from streamflow.video.decode.packets import PacketSource
from streamflow.video.decode.pyav import decode_packet, primed_decoder
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.inputs import open_storage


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
    jobs, taken, frames, batch_done = packet_spans(workload), fork.Value("q", 0), fork.Value("q", 0), fork.Semaphore(0)
    in_a_batch = workload.batch_size * workload.frames

    def work() -> None:
        spare: dict[Any, Any] = {}
        while (number := _add(taken, 1)) < len(jobs):
            for count in decode(jobs[number], load_index(jobs[number].path), spare):
                for _ in range((_add(frames, count) % in_a_batch + count) // in_a_batch):
                    batch_done.release()

    workers = [fork.Process(target=work, daemon=True) for _ in range(usable_cores())]
    for worker in workers:
        worker.start()
    try:
        for _ in workload.batches:
            while not batch_done.acquire(timeout=1):
                if any(worker.exitcode for worker in workers):
                    raise RuntimeError("a decoding process died")
            yield None
    finally:
        for worker in workers:
            worker.terminate()


def decode(span: PacketSpan, index: VideoIndex, spare: dict[Any, Any]) -> Iterator[int]:
    """Decode a span, and yield the numbers of wanted frames as they are done."""
    setup = index.decoder
    with (
        contextlib.closing(open_storage(span.path)) as storage,
        contextlib.closing(PacketSource(storage, index.packets)) as source,
    ):
        decoder = spare.pop(setup, None) or primed_decoder(setup, source, span.first)
        numbers = range(span.first, max(span.wanted) + 1)
        for number, packet in zip(numbers, source.starting_at(span.first), strict=False):
            if setup.may_skip:
                decoder.skip_frame = "DEFAULT" if number in span.wanted else "NONREF"
            decode_packet(decoder, packet)
            if number in span.wanted:
                yield span.wanted[number]
    decode_packet(decoder, None)
    if setup.stateless:
        decoder.flush_buffers()
        if len(spare) < 8:
            spare[setup] = decoder


def _add(shared: Any, amount: int) -> int:
    """Add to a number that processes share, and return what it was."""
    with shared.get_lock():
        before: int = shared.value
        shared.value = before + amount
    return before
