"""SPDL's demuxer and decoder, with scaling and colour conversion in its filter graph."""

from itertools import chain

import _ring
import numpy as np
import spdl.io

MARGIN_S = 0.001  # less than a frame, more than a rounding error
REORDER = 16  # frames: a window that ends on the last one can lose B-frames. `num_frames` stops the decoder in time
AT_ONCE = 8  # frames: few enough to stay in the CPU's cache


def build(workload):
    # Scaling the planes first leaves the colours to FFmpeg's fast converter, which can't scale.
    scale = f"scale={workload.width}:{workload.height}:flags=fast_bilinear"
    shrink = f"{scale},format=gray" if workload.color == "gray" else f"{scale},format=yuv420p,format=rgb24"
    config = spdl.io.decode_config(decoder_options={"threads": str(workload.decoder_threads)})
    open_files = {}  # slot: its frames to come

    def to_array(frames):
        return spdl.io.to_numpy(spdl.io.convert_frames(frames)).reshape(-1, *workload.frame_shape)

    def window(run):
        start_s = max(0, run.times[0] - MARGIN_S)
        wanted, places = np.unique(np.subtract(run.indices, run.indices[0]), return_inverse=True)
        select = "" if workload.in_order else "select='" + "+".join(f"eq(n,{n})" for n in wanted) + "',"
        graph = f"trim=start={start_s},{select}{shrink}"
        frame_s = (run.times[-1] - run.times[0]) / wanted[-1] if wanted[-1] else 0.5
        packets = spdl.io.demux_video(run.path, timestamp=(start_s, run.times[-1] + REORDER * frame_s))
        decoded = spdl.io.decode_packets(packets, filter_desc=graph, decode_config=config, num_frames=len(wanted))
        return map(to_array(decoded).__getitem__, places)

    def from_the_start(path):
        demuxer = spdl.io.Demuxer(path)
        decoder = spdl.io.Decoder(demuxer.video_codec, filter_desc=shrink, decode_config=config)
        decoder.set_buffer_size(AT_ONCE)
        for packets in demuxer.streaming_demux(demuxer.video_stream_index, num_packets=AT_ONCE):
            yield from chain.from_iterable(map(to_array, decoder.streaming_decode_packets(packets)))
        yield from chain.from_iterable(map(to_array, decoder.flush()))

    def read(run, rows):
        if workload.in_order and run.indices[0] == 0:
            pictures = open_files[run.slot] = from_the_start(run.path)
        else:
            pictures = open_files[run.slot] if workload.name == "streams" else window(run)
        for _, out in rows:
            for frame in out:
                frame[:] = next(pictures)

    return _ring.batches(workload, read)
