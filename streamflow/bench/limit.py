"""The limit: the frames that the workload needs, decoded on every core and thrown away."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Iterator
from typing import Any

import av

from streamflow.bench.workload import Clip, Workload
from streamflow.system import usable_cores


def describe(workload: Workload) -> str:
    span = "of every frame" if workload.in_order else "from the keyframe before each clip to its last frame"
    return f"bare PyAV decoding {span}, in {usable_cores()} processes, with the files kept open"


def build(workload: Workload) -> Iterator[None]:
    fork = multiprocessing.get_context("fork")
    taken, done = fork.Value("q", 0), fork.Semaphore(0)
    workers = [fork.Process(target=_work, args=(workload, taken, done), daemon=True) for _ in range(usable_cores())]
    for worker in workers:
        worker.start()
    try:
        for batch in workload.batches:
            for _ in batch:
                while not done.acquire(timeout=1):
                    if any(worker.exitcode for worker in workers):
                        raise RuntimeError("a decoding process died")
            yield None
    finally:
        for worker in workers:
            worker.terminate()


def _work(workload: Workload, taken: Any, done: Any) -> None:
    opened = functools.lru_cache(maxsize=32)(av.open)
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(workload.visits):
            return
        visit = workload.visits[number]
        file = opened(os.path.abspath(visit.path))
        if workload.in_order:
            frames = _frames_from(file, 0.0)
            for count in range(1, visit.end_frame + 1):
                next(frames, None)
                if count % workload.frames == 0:
                    done.release()
        else:
            _decode_clip(file, workload.clips[number])
            done.release()


def _decode_clip(file: Any, clip: Clip) -> None:
    stream = file.streams.video[0]
    last = (stream.start_time or 0) + round(clip.times[-1] / stream.time_base)
    for frame in _frames_from(file, clip.times[0]):
        if frame.pts is not None and frame.pts >= last:
            return


def _frames_from(file: Any, start_s: float) -> Iterator[Any]:
    stream = file.streams.video[0]
    if not stream.codec_context.is_open:
        stream.thread_count = 1
    file.seek((stream.start_time or 0) + round(start_s / stream.time_base), stream=stream)
    for packet in file.demux(stream):
        with contextlib.suppress(av.FFmpegError):  # a damaged packet costs its frame, as in a player
            yield from packet.decode()
