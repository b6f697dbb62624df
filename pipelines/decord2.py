"""decord2: a `VideoReader` in each worker process."""

import _ring
import cv2
import decord
import torch


def build(workload):
    conversion = cv2.COLOR_RGB2GRAY if workload.color == "gray" else None
    open_files = {}  # slot: (path, reader, number of the next frame)

    def as_array(frames):
        return torch.from_dlpack(frames.to_dlpack()).numpy()  # `asnumpy` would copy

    def read(run, rows):
        path, reader, position = open_files.get(run.slot, (None, None, 0))
        if path != run.path:
            reader, position = decord.VideoReader(run.path, num_threads=workload.decoder_threads), 0
        if workload.in_order and position != run.indices[0]:
            reader.seek_accurate(run.indices[0])
        for clip, out in rows:
            if workload.in_order:  # large frames come faster one by one than from get_batch
                pictures = (as_array(reader.next()) for _ in out)
            else:
                pictures = as_array(reader.get_batch(clip.indices))
            for picture, frame in zip(pictures, out, strict=True):
                _ring.put(picture, frame, conversion)
        open_files[run.slot] = run.path, reader, run.indices[-1] + 1

    return _ring.batches(workload, read)
