"""Hand-written multiprocessing: OpenCV workers write straight into a ring of shared NumPy batches."""

import mmap
import multiprocessing

import cv2
import numpy as np

CONVERSIONS = {"rgb": cv2.COLOR_BGR2RGB, "gray": cv2.COLOR_BGR2GRAY}
FULL_RANGE = ((np.arange(256) - 16) * 255 / 219).round().clip(0, 255).astype(np.uint8)


def open_video(path, workload):
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, workload.decoder_threads])
    if workload.color == "gray" and capture.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT) == cv2.VideoWriter.fourcc(*"I420"):
        # This gives the Y plane alone. OpenCV calls that unsupported, and can't tell its range: most video is limited.
        capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
    return capture


def work(workload, worker, rows, filled, released, changed):
    cv2.setNumThreads(1)
    open_files = {}  # slot: (path, capture, number of the next frame)
    owners = [n % workload.readers for n, run in enumerate(workload.runs) for _ in run.indices[:: workload.frames]]
    for number, clip in enumerate(workload.clips):
        if owners[number] != worker:
            continue
        batch, row = divmod(number, workload.batch_size)
        with changed:
            while batch >= released.value + len(rows):
                changed.wait()
        path, capture, position = open_files.get(clip.slot, (None, None, 0))
        if path != clip.path:
            capture, position = open_video(clip.path, workload), 0
        if position != clip.indices[0]:
            capture.set(cv2.CAP_PROP_POS_FRAMES, position := clip.indices[0])
        for frame, index in zip(rows[batch % len(rows), row], clip.indices, strict=True):
            while position <= index:
                capture.grab()
                position += 1
            small = cv2.resize(capture.retrieve()[1], (workload.width, workload.height))
            if small.ndim == 2:
                cv2.LUT(small, FULL_RANGE, dst=frame)
            else:
                cv2.cvtColor(small, CONVERSIONS[workload.color], dst=frame)
        open_files[clip.slot] = clip.path, capture, position
        filled[batch % len(rows)].release()


def build(workload):
    longest_run = max(len(run.indices) for run in workload.runs) // workload.frames
    size = workload.runs_ahead * longest_run // workload.batch_size + 2
    ring = np.ndarray((size, *workload.shape), np.uint8, mmap.mmap(-1, size * int(np.prod(workload.shape))))
    fork = multiprocessing.get_context("fork")
    filled, released, changed = [fork.Semaphore(0) for _ in ring], fork.RawValue("q"), fork.Condition()
    shared = np.moveaxis(ring, 1 + workload.layout.index("B"), 1), filled, released, changed
    workers = [fork.Process(target=work, args=(workload, n, *shared), daemon=True) for n in range(workload.readers)]
    for worker in workers:
        worker.start()
    try:
        for number, batch in enumerate(workload.batches):
            for _ in batch:
                while not filled[number % size].acquire(timeout=1):
                    if any(worker.exitcode for worker in workers):
                        raise RuntimeError("a worker died")
            frames = ring[number % size]  # valid until the next batch is asked for
            slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
            yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}
            with changed:
                released.value += 1
                changed.notify_all()
    finally:
        for worker in workers:
            worker.terminate()
