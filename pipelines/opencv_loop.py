"""One plain `cv2.VideoCapture` loop, with the threads that OpenCV starts by itself."""

import _ring
import cv2
import numpy as np

CONVERSIONS = {"rgb": cv2.COLOR_BGR2RGB, "gray": cv2.COLOR_BGR2GRAY}


def build(workload):
    open_files = {}  # slot: (path, capture, number of the next frame)

    def read(clip, out):
        path, capture, position = open_files.get(clip.slot, (None, None, 0))
        if path != clip.path:
            capture, position = cv2.VideoCapture(clip.path), 0
        if position != clip.indices[0]:
            position = clip.indices[0]
            capture.set(cv2.CAP_PROP_POS_FRAMES, position)
        for frame, index in zip(out, clip.indices, strict=True):
            for _ in range(position, index + 1):
                _ring.grab(capture, clip.path)
            position = index + 1
            _ring.put(capture.retrieve()[1], frame, CONVERSIONS[workload.color])
        open_files[clip.slot] = clip.path, capture, position

    frames = np.empty(workload.shape, np.uint8)  # valid until the next batch is asked for
    for batch in workload.batches:
        for clip, out in zip(batch, np.moveaxis(frames, workload.layout.index("B"), 0), strict=True):
            read(clip, out)
        slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
        yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}
