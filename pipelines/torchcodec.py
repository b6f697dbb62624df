"""TorchCodec: a decoder in each worker process, or on a GPU, NVDEC from each of several threads."""

import itertools
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import _ring
import cv2
import numpy as np
import torch
from torchcodec.decoders import VideoDecoder

SMALL, AT_ONCE = 256 * 256, 4  # small frames in order come faster a few at a time, and all others one by one
torch.set_num_threads(1)
cv2.setNumThreads(1)


def build(workload):
    options = {"dimension_order": "NHWC", "num_ffmpeg_threads": workload.decoder_threads, "device": workload.device}
    conversion = cv2.COLOR_RGB2GRAY if workload.color == "gray" else None
    open_files = {}  # slot: (path, decoder)

    def decoder_for(run):
        path, decoder = open_files.get(run.slot, (None, None))
        if path != run.path or run.slot is None:
            # "approximate" saves a scan of the file, but numbers frames rightly only at a constant rate.
            mode = "approximate" if run.path in workload.constant_rate else "exact"
            decoder = VideoDecoder(run.path, seek_mode=mode, **options)
            open_files[run.slot] = run.path, decoder
        return decoder

    def read(run, rows):
        decoder = decoder_for(run)
        in_ranges = workload.in_order and decoder.metadata.width * decoder.metadata.height <= SMALL
        for clip, out in rows:
            for picture, frame in zip((ranges if in_ranges else singly)(decoder, clip.indices), out, strict=True):
                _ring.put(picture, frame, conversion)

    if workload.device != "cpu":
        return gpu_batches(workload, decoder_for)
    return _ring.batches(workload, read)


def ranges(decoder, indices):
    for first in indices[::AT_ONCE]:
        yield from decoder.get_frames_in_range(first, min(first + AT_ONCE, indices[-1] + 1)).data.numpy()


def singly(decoder, indices):
    for index, repeats in itertools.groupby(indices):  # asking twice would seek to a keyframe
        yield from [decoder[index].numpy()] * len(list(repeats))


def read_upload(content, indices, workload):
    """Give each core a decoder of its own, and an equal part of the frames."""
    conversion = cv2.COLOR_RGB2GRAY if workload.color == "gray" else None
    frames = np.empty((len(indices), *workload.frame_shape), np.uint8)
    encoded = torch.frombuffer(content, dtype=torch.uint8)

    def read(places):
        decoder = VideoDecoder(encoded, seek_mode="approximate", dimension_order="NHWC", num_ffmpeg_threads=1)
        for place, picture in zip(places, singly(decoder, [indices[place] for place in places]), strict=True):
            _ring.put(picture, frames[place], conversion)

    with ThreadPoolExecutor(workload.workers) as pool:
        list(pool.map(read, np.array_split(range(len(indices)), workload.workers)))
    return frames


def gpu_batches(workload, decoder_for):
    def read(run):
        decoder, clips = decoder_for(run), np.reshape(run.indices, (-1, workload.frames)).tolist()
        return torch.cat([shrink(decoder.get_frames_at(clip).data) for clip in clips])

    def shrink(frames):
        if frames.shape[1:] == workload.frame_shape:
            return frames
        planes = frames.permute(0, 3, 1, 2).half()
        small = torch.nn.functional.interpolate(planes, workload.frame_shape[:2], mode="bilinear").permute(0, 2, 3, 1)
        if workload.color == "gray":
            small = small @ small.new_tensor([[0.299], [0.587], [0.114]])
        return small.round().to(torch.uint8)

    def read_ahead():
        # In `streams` a slot stays on one thread, so that its decoder sees its runs in order.
        lanes = workload.readers if workload.name == "streams" else 1
        pools, pending = [ThreadPoolExecutor(workload.readers // lanes) for _ in range(lanes)], deque()
        for number, run in enumerate(workload.runs):
            pending.append(pools[number % lanes].submit(read, run))
            if len(pending) > workload.runs_ahead:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    clips = (clip for run in read_ahead() for clip in run.reshape(-1, workload.frames, *workload.frame_shape))
    for batch in workload.batches:
        frames = torch.stack([next(clips) for _ in batch], workload.layout.index("B"))
        slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
        yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}
