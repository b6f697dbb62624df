"""TorchCodec: a decoder for each worker thread, and NVDEC on a GPU."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
from torchcodec.decoders import VideoDecoder


def build(workload):
    cv2.setNumThreads(1)
    on_cpu = workload.device == "cpu"
    options = {"dimension_order": "NHWC", "num_ffmpeg_threads": workload.decoder_threads, "device": workload.device}
    open_files = {}  # slot: (path, decoder)

    def read(run):
        path, decoder = open_files.get(run.slot, (None, None))
        if path != run.path or run.slot is None:
            # "approximate" saves a scan of the file, but numbers frames rightly only at a constant rate.
            mode = "approximate" if run.path in workload.constant_rate else "exact"
            decoder = VideoDecoder(run.path, seek_mode=mode, **options)
            open_files[run.slot] = run.path, decoder
        if not on_cpu:
            clips = np.reshape(run.indices, (-1, workload.frames)).tolist()
            return torch.cat([shrink_on_gpu(decoder.get_frames_at(clip).data) for clip in clips])
        # Frame by frame with OpenCV's resize is about twice as fast as the decoder's own Resize transform.
        frames = np.empty((len(run.indices), *workload.frame_shape), np.uint8)
        for place, index in enumerate(run.indices):
            if place and index == run.indices[place - 1]:
                frames[place] = frames[place - 1]  # asking again would seek back to a keyframe
                continue
            small = cv2.resize(decoder.get_frame_at(index).data.numpy(), (workload.width, workload.height))
            frames[place] = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)[..., None] if workload.color == "gray" else small
        return frames

    def shrink_on_gpu(frames):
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
        frames = (np.stack if on_cpu else torch.stack)([next(clips) for _ in batch], workload.layout.index("B"))
        slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
        yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}
