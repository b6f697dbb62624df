"""The fastest harness that we could write around another library's reader. Several files here use it.

Worker processes write straight into a ring of shared batches, so no frame is pickled, stacked or put in new memory.
Threads are no faster on two cores, and on many they would wait for the GIL.
"""

import itertools
import mmap
import multiprocessing
import traceback

import numpy as np

try:
    import cv2
except ImportError:  # only `put` needs it, and a file that calls that imports it too
    cv2 = None

MOST_EMPTY_PACKETS = 1000  # in a row


def grab(capture, path):
    """Decode the next frame, and convert nothing. OpenCV fails once at each empty packet, which Theora has."""
    if not capture.grab() and not any(capture.grab() for _ in range(MOST_EMPTY_PACKETS)):
        raise RuntimeError(f"OpenCV finds too few frames in {path}")


def put(picture, out, conversion=None):
    """Write a picture into its place in the batch, with no step that it doesn't need."""
    if picture.shape[:2] != out.shape[:2]:
        scaler = cv2.INTER_NEAREST  # OpenCV's fastest, and faster than any of the readers' own
        picture = cv2.resize(picture, out.shape[1::-1], out if conversion is None else None, interpolation=scaler)
    elif conversion is None:
        out[:] = picture.reshape(out.shape)
    if conversion is not None:
        cv2.cvtColor(picture, conversion, dst=out)


def batches(workload, read):
    """Yield the workload's batches. `read(run, rows)` fills `out` for each `(clip, out)` of `rows`, in order."""
    if cv2:
        cv2.setNumThreads(1)
    by_slot = workload.name == "streams"
    # A slot stays with one worker. With a worker for each, the system shares the cores between cheap and dear videos.
    count = max(workload.readers, workload.batch_size) if by_slot and workload.auto_workers else workload.readers
    lengths = [len(run.indices) // workload.frames for run in workload.runs]
    firsts = [0, *itertools.accumulate(lengths)]
    size = count * max(lengths) // workload.batch_size + workload.prefetch + 1
    ring = np.ndarray((size, *workload.shape), np.uint8, mmap.mmap(-1, size * int(np.prod(workload.shape))))
    by_row = np.moveaxis(ring, 1 + workload.layout.index("B"), 1)
    fork = multiprocessing.get_context("fork")
    filled, released, changed = [fork.Semaphore(0) for _ in ring], fork.RawValue("q"), fork.Condition()
    taken, failures = fork.Value("q"), fork.SimpleQueue()

    def next_run():
        with taken.get_lock():
            taken.value += 1
            return min(taken.value - 1, len(lengths))

    def rows(run):
        for number in range(firsts[run], firsts[run + 1]):
            batch, row = divmod(number, workload.batch_size)
            with changed:
                changed.wait_for(lambda batch=batch: batch < released.value + size)
            yield workload.clips[number], by_row[batch % size, row]
            filled[batch % size].release()

    def work(worker):
        try:
            for run in range(worker, len(lengths), count) if by_slot else iter(next_run, len(lengths)):
                read(workload.runs[run], rows(run))
        except Exception:
            failures.put(traceback.format_exc()[-4000:])

    workers = [fork.Process(target=work, args=[number], daemon=True) for number in range(count)]
    for worker in workers:
        worker.start()
    try:
        for number, batch in enumerate(workload.batches):
            for _ in batch:
                while not filled[number % size].acquire(timeout=1):
                    if not failures.empty() or any(worker.exitcode for worker in workers):
                        raise RuntimeError("a worker died" if failures.empty() else failures.get())
            frames = ring[number % size]  # valid until the next batch is asked for
            slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
            yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}
            with changed:
                released.value += 1
                changed.notify_all()
    finally:
        for worker in workers:
            worker.terminate()
