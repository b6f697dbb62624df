"""OpenCV in a torch `IterableDataset`, with worker processes and pinned memory."""

import _ring
import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

CONVERSIONS = {"rgb": cv2.COLOR_BGR2RGB, "gray": cv2.COLOR_BGR2GRAY}


def shared_frames(shape):
    """Return a tensor that starts out in shared memory, as DataLoader's own collate does, which saves a copy."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(int(np.prod(shape)))).view(shape)


class Runs(IterableDataset):
    """Workers take the runs in turn, which is the order in which DataLoader collects them."""

    def __init__(self, workload):
        self.workload = workload
        self.open_files = {}  # slot: (path, capture, number of the next frame)

    def __iter__(self):
        cv2.setNumThreads(1)
        worker = get_worker_info()
        return map(self.read, self.workload.runs[worker.id :: worker.num_workers])

    def read(self, run):
        workload = self.workload
        path, capture, position = self.open_files.get(run.slot, (None, None, 0))
        if path != run.path:
            options = [cv2.CAP_PROP_N_THREADS, workload.decoder_threads]
            capture, position = cv2.VideoCapture(run.path, cv2.CAP_FFMPEG, options), 0
        if position != run.indices[0]:
            position = run.indices[0]
            capture.set(cv2.CAP_PROP_POS_FRAMES, position)
        frames = shared_frames((len(run.indices), *workload.frame_shape))
        for frame, index in zip(frames.numpy(), run.indices, strict=True):
            for _ in range(position, index + 1):
                _ring.grab(capture, run.path)
            position = index + 1
            _ring.put(capture.retrieve()[1], frame, CONVERSIONS[workload.color])
        self.open_files[run.slot] = run.path, capture, position
        return frames


def build(workload):
    loader = DataLoader(
        Runs(workload),
        batch_size=None,
        num_workers=workload.readers,
        prefetch_factor=workload.runs_ahead // workload.readers,
        pin_memory=workload.device != "cpu",
    )
    stack = np.stack if workload.device == "cpu" else torch.stack  # torch's CPU threads spin, and slow the workers
    clips = (clip for run in loader for clip in run.to(workload.device, non_blocking=True).split(workload.frames))
    reused = {"out": np.empty(workload.shape, np.uint8)} if workload.device == "cpu" else {}
    for batch in workload.batches:
        frames = stack([next(clips) for _ in batch], workload.layout.index("B"), **reused)
        slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
        yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}
