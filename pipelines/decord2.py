"""decord2 as it is mostly used: a `VideoReader` in each DataLoader worker."""

import cv2
import decord
import numpy as np
from torch.utils.data import DataLoader, Dataset


class Runs(Dataset):
    def __init__(self, workload):
        self.workload = workload
        self.open_files = {}  # slot: (path, reader)

    def __len__(self):
        return len(self.workload.runs)

    def __getitem__(self, number):
        workload, run = self.workload, self.workload.runs[number]
        path, reader = self.open_files.get(run.slot, (None, None))
        if path != run.path:
            reader = decord.VideoReader(run.path, num_threads=workload.decoder_threads)
            self.open_files[run.slot] = run.path, reader
        if workload.in_order:  # faster than get_batch when no frame is left out
            reader.seek_accurate(run.indices[0])
            pictures = (reader.next().asnumpy() for _ in run.indices)
        else:
            pictures = reader.get_batch(run.indices).asnumpy()
        # OpenCV resizes faster than the reader's own `width` and `height` do.
        frames = np.stack([cv2.resize(picture, (workload.width, workload.height)) for picture in pictures])
        if workload.color == "gray":
            frames = cv2.cvtColor(frames.reshape(-1, workload.width, 3), cv2.COLOR_RGB2GRAY)
        return frames.reshape(-1, workload.frames, *workload.frame_shape)


def build(workload):
    cv2.setNumThreads(1)
    depth = workload.runs_ahead // workload.readers
    loader = DataLoader(Runs(workload), batch_size=None, num_workers=workload.readers, prefetch_factor=depth)
    clips = (clip for run in loader for clip in run.numpy())
    for batch in workload.batches:
        frames = np.stack([next(clips) for _ in batch], workload.layout.index("B"))
        slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
        yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}
