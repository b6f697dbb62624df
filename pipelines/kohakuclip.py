"""KohakuClip, which plans and decodes whole batches in native threads. It needs Python 3.13: see --python."""

import os
import shutil
import tempfile
from collections import deque

import kohakuclip
import numpy as np

# It can't stretch a picture, and gives the channels first. Its frames are checked as they are, at no cost to it.
CENTER_CROP = True
CHANNELS_FIRST = True
CODECS = {"av1", "h264", "hevc"}


def describe(workload):
    return (
        "it numbers frames as they are stored, so it is told where each one is. It can only crop to a square, so"
        " from a wider video it scales fewer pixels than the others do"
    )


def build(workload):
    if workload.color != "rgb" or workload.height != workload.width or workload.layout != "BTHWC":
        raise NotImplementedError("it gives only squares of RGB, with the batch first")
    if workload.name not in ("sequences", "clips"):
        raise NotImplementedError("it has neither slots nor pathways")
    if not set(workload.codecs) <= CODECS or not all(path.endswith(".mp4") for path in workload.videos):
        raise NotImplementedError("it reads only H.264, HEVC and AV1, from MP4 files")
    folder = tempfile.mkdtemp()  # it takes folders, and follows no symbolic links
    for number, path in enumerate(workload.videos):
        try:
            os.link(path, f"{folder}/{number:09}.mp4")
        except OSError:
            shutil.copyfile(path, f"{folder}/{number:09}.mp4")
    reader = kohakuclip.Reader([folder], workload.height, threads=workload.workers, crop="center")
    numbers = {path: number for number, path in enumerate(workload.videos)}

    def stored(run):
        packets = workload.frame_packets[workload.origins[run.path]]
        return numbers[run.path], [packets[index] for index in run.indices]

    def read_ahead(requests):
        pending = deque()
        for request in requests:
            pending.append(reader.submit(list(map(stored, request))))
            if len(pending) > (workload.runs_ahead if workload.in_order else workload.prefetch):
                yield pending.popleft().result().video
        yield from (each.result().video for each in pending)

    if not workload.in_order:
        return (np.moveaxis(frames, 2, -1) for frames in read_ahead(workload.batches))
    # It starts at a keyframe for each request, so clips that follow each other are asked for as one.
    runs = read_ahead([run] for run in workload.runs)
    clips = (clip for run in runs for clip in run.reshape(-1, workload.frames, *run.shape[2:]))
    frames = np.empty(np.take(workload.shape, [0, 1, 4, 2, 3]), np.uint8)  # valid until the next batch is asked for
    return (np.moveaxis(np.stack([next(clips) for _ in batch], out=frames), 2, -1) for batch in workload.batches)
