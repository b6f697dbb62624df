"""SPDL: its threaded pipeline, with scaling and colour conversion in the decoder's filter graph."""

import asyncio
from collections import defaultdict
from itertools import chain

import numpy as np
import spdl.io
from spdl.pipeline import PipelineBuilder

MARGIN_S = 0.001  # less than a frame, more than a rounding error
REORDER_S = 0.5  # a window that ends on the last frame can lose B-frames; `num_frames` stops the decoder in time


def build(workload):
    pixels = "gray" if workload.color == "gray" else "rgb24"
    shrink = f"scale={workload.width}:{workload.height}:flags=fast_bilinear,format={pixels}"
    config = spdl.io.decode_config(decoder_options={"threads": str(workload.decoder_threads)})
    open_files, turns = {}, defaultdict(asyncio.Lock)

    def to_array(frames):
        return spdl.io.to_numpy(spdl.io.convert_frames(frames)).reshape(-1, *workload.frame_shape)

    def read_window(run):
        start_s = max(0, run.times[0] - MARGIN_S)
        wanted, places = np.unique(np.subtract(run.indices, run.indices[0]), return_inverse=True)
        select = "" if workload.in_order else "select='" + "+".join(f"eq(n,{n})" for n in wanted) + "',"
        graph = f"trim=start={start_s},{select}{shrink}"
        packets = spdl.io.demux_video(run.path, timestamp=(start_s, run.times[-1] + REORDER_S))
        frames = to_array(
            spdl.io.decode_packets(packets, filter_desc=graph, decode_config=config, num_frames=len(wanted))
        )
        return frames if len(wanted) == len(places) else frames[places]

    def stream(path):
        demuxer = spdl.io.Demuxer(path)
        decoder = spdl.io.Decoder(demuxer.video_codec, filter_desc=shrink, decode_config=config)
        decoder.set_buffer_size(workload.frames)
        for packets in demuxer.streaming_demux(demuxer.video_stream_index, num_packets=workload.frames):
            yield from chain.from_iterable(map(to_array, decoder.streaming_decode_packets(packets)))
        yield from chain.from_iterable(map(to_array, decoder.flush()))

    async def read_next(run):
        async with turns[run.slot]:
            if run.indices[0] == 0:
                open_files[run.slot] = stream(run.path)
            return await asyncio.to_thread(lambda: np.stack([next(open_files[run.slot]) for _ in run.indices]))

    read = read_next if workload.name == "streams" else read_window
    pipeline = (
        PipelineBuilder()
        .add_source(workload.runs)
        .pipe(read, concurrency=workload.runs_ahead, output_order="input", max_failures=0)
        .add_sink(2)
        .build(num_threads=workload.workers)
    )
    with pipeline.auto_stop():
        clips = (clip for run in pipeline for clip in run.reshape(-1, workload.frames, *workload.frame_shape))
        for batch in workload.batches:
            frames = np.stack([next(clips) for _ in batch], workload.layout.index("B"))
            slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
            yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}
