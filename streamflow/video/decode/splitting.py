"""One read on several cores: its frames are split at keyframes, and each part has a decoder to itself.

FFmpeg's own threads, which share out the frames of one run, are never used on files. With them the H.264 decoder
misses some damage, and the HEVC decoder can lock up.
"""

import contextvars
import multiprocessing
import threading
from collections import deque
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from streamflow.forks import ProcessBound
from streamflow.system import usable_cores
from streamflow.video.decode.runs import FrameNumbers, runs_by_keyframe
from streamflow.video.index.model import VideoIndex

Threads: TypeAlias = int | Literal["auto"]
CheckStop: TypeAlias = Callable[[], None]

LEAST_PIXELS = 2**22  # that a part decodes. With fewer, a thread and a decoder cost about what they save
_PARTS_PER_THREAD = 8
_MOST_THREADS = 16


class _Readers(ProcessBound):
    """The threads of this process that are decoding a file."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self.busy: set[threading.Thread] = set()


readers = _Readers()


def split(index: VideoIndex, wanted: FrameNumbers, threads: Threads) -> tuple[list[FrameNumbers], int]:
    """Return the parts of a read by one of the busy `readers`, in the order to take them, and for how many threads."""
    least = LEAST_PIXELS / (index.height * index.width)
    if threads == 1 or index.keyframe_for(wanted[-1]) <= wanted[0]:
        return [wanted], 1
    runs = runs_by_keyframe(index, wanted)
    costs = [run.end - run.start + 1 for run in runs]
    if sum(costs) < 2 * least or (count := _free_cores() if threads == "auto" else threads) == 1:
        return [wanted], 1
    firsts, part_costs, least = [], [0], max(least, sum(costs) / (count * _PARTS_PER_THREAD))
    for run, cost in zip(runs, costs, strict=True):
        if part_costs[-1] >= least:
            firsts.append(run.first)
            part_costs.append(0)
        part_costs[-1] += cost
    parts = np.split(wanted, wanted.searchsorted(firsts))
    if threads == "auto":  # the long ones go first, so that the cores end together. Part 0 may go on from the last read
        parts[1:] = [parts[at] for at in sorted(range(1, len(parts)), key=part_costs.__getitem__, reverse=True)]
    if threads == "auto" and len(readers.busy) == 1 and len(parts) < 2 * count:
        count = len(parts)  # three parts take a quarter less time if they share two cores than if one waits its turn
    return parts, min(count, len(parts))


def _free_cores() -> int:
    if multiprocessing.parent_process() is not None:  # such as a DataLoader's worker, whose siblings have the others
        return 1
    return max(1, min(_MOST_THREADS, usable_cores() - len(readers.busy) + 1))


class _Abandoned(Exception):
    pass


def share_out(
    parts: int, threads: int, read: Callable[[int, int, CheckStop], None], check_stop: CheckStop, *, yields: bool
) -> None:
    """Call `read(thread, part, check_stop)` for each part, and raise the error of the first that has one.

    This thread is number 0, and takes part 0. If it `yields`, the others end once the process has too many readers.
    """
    waiting, cores = deque(range(1, parts)), usable_cores()
    errors: dict[int, BaseException] = {}  # by part; an interrupt comes before all

    def read_part(thread: int, part: int) -> None:
        def check() -> None:
            check_stop()
            if min(errors.copy(), default=part) < part:
                raise _Abandoned

        try:
            read(thread, part, check)
        except BaseException as error:
            errors[part if isinstance(error, Exception) else -1] = error

    def take_parts(thread: int) -> None:
        while not errors:
            try:
                part = waiting.popleft()
            except IndexError:
                return
            read_part(thread, part)
            if thread and yields and len(readers.busy) > cores:
                return

    def assist(thread: int) -> None:
        readers.busy.add(me := threading.current_thread())
        try:
            take_parts(thread)
        finally:
            readers.busy.discard(me)

    helpers = []
    try:
        for thread in range(1, threads):
            helper = threading.Thread(None, contextvars.copy_context().run, "streamflow-part", (assist, thread))
            try:
                helper.start()
            except RuntimeError:  # no more threads, or Python is ending
                break
            helpers.append(helper)
        read_part(0, 0)
        take_parts(0)
        for helper in helpers:
            helper.join()
    except BaseException as error:
        errors[-1] = error
        for helper in helpers:
            helper.join()
    if errors:
        try:
            raise errors[min(errors)]
        finally:
            errors.clear()  # their tracebacks lead back here
