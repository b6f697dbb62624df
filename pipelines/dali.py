"""DALI at its best here: NVDEC on a GPU, its own CPU decoder for the codecs that it has, else fed by PyAV."""

import heapq
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator

CPU_CODECS = {"vp8", "vp9", "mjpeg"}
GPU_CODECS = CPU_CODECS | {"h264", "hevc", "av1", "mpeg4"}


def needs_pyav(workload):
    return not set(workload.codecs) <= (CPU_CODECS if workload.device == "cpu" else GPU_CODECS)


def describe(workload):
    decoder, scaler = ("its own CPU decoder", "nearest") if workload.device == "cpu" else ("NVDEC", "bilinear")
    if needs_pyav(workload):
        return f"PyAV decodes, since DALI can't decode these codecs here (external_source); DALI scales ({scaler})"
    operator = "fn.experimental.readers.video" if workload.in_order else "fn.decoders.video"
    return f"{decoder} ({operator}); DALI scales ({scaler})"


def build(workload):
    on_gpu, fed = workload.device != "cpu", needs_pyav(workload)
    # One reader for each slot: with an interleaved file list, DALI would rebuild its decoder for every clip.
    by_slot = workload.name == "streams" and not fed
    pipeline = Pipeline(
        batch_size=1 if by_slot else workload.batch_size,
        num_threads=workload.workers,
        device_id=int(workload.device.partition(":")[2] or 0) if on_gpu else None,
        prefetch_queue_depth=workload.prefetch,
    )
    with tempfile.TemporaryDirectory() as folder:
        with pipeline:
            if fed:
                decoded = fn.external_source(pyav_batches(workload), layout="FHWC", no_copy=not on_gpu)
                videos = [decoded.gpu() if on_gpu else decoded]
            elif workload.in_order:
                slots = range(workload.batch_size) if by_slot else [None]
                videos = [reader(workload, slot, Path(folder)) for slot in slots]
            else:
                encoded, indices = fn.external_source(encoded_batches(workload), num_outputs=2)
                videos = [fn.decoders.video(encoded, frames=indices, device="mixed" if on_gpu else "cpu")]
            # On the CPU, DALI's bilinear filter costs as much as decoding, and nearest an eighth of that.
            scaler = {"interp_type": types.INTERP_LINEAR if on_gpu else types.INTERP_NN, "antialias": False}
            if workload.sizes != {workload.frame_shape[:2]}:
                videos = [fn.resize(video, size=workload.frame_shape[:2], **scaler) for video in videos]
            if workload.color == "gray" and not fed:
                videos = [fn.color_space_conversion(v, image_type=types.RGB, output_type=types.GRAY) for v in videos]
            pipeline.set_outputs(fn.stack(*videos) if by_slot else videos[0])
        for batch, (outputs,) in zip(workload.batches, DALIGenericIterator(pipeline, ["frames"]), strict=False):
            frames = outputs["frames"][0] if by_slot else outputs["frames"]
            frames = frames.movedim(0, workload.layout.index("B"))
            slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
            yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}


def reader(workload, slot, folder):
    visits = [visit for visit in workload.visits if visit.slot == slot]
    links = {path: folder / f"{slot}-{n}" for n, path in enumerate({visit.path for visit in visits})}
    for path, link in links.items():
        link.symlink_to(path)  # a file list can't hold a name with a space
    file_list = folder / f"{slot}.txt"
    file_list.write_text("".join(f"{links[v.path]} {v.label} {v.start_frame} {v.end_frame}\n" for v in visits))
    video, _ = fn.experimental.readers.video(
        device="cpu" if workload.device == "cpu" else "gpu",
        file_list=str(file_list),
        file_list_format="frames",
        file_list_include_end=False,
        sequence_length=workload.frames,
        initial_fill=workload.initial_fill,
        prefetch_queue_depth=workload.prefetch,
    )
    return video


def encoded_batches(workload):
    for batch in workload.batches:
        yield [np.fromfile(clip.path, np.uint8) for clip in batch], [np.int32(clip.indices) for clip in batch]


def pyav_batches(workload):
    """Yield batches of full-size clips. Slots and random clips get a thread each; one file in order, FFmpeg's."""
    lanes, threads = {"streams": (workload.readers, 1), "sequences": (1, 1)}.get(workload.name, (1, workload.workers))
    ffmpeg_threads = max(1, workload.workers // (lanes * threads))
    pixels = "gray" if workload.color == "gray" else "rgb24"
    pools, pending, open_files = [ThreadPoolExecutor(threads) for _ in range(lanes)], deque(), {}

    def read(clip):
        if clip.indices[0] == 0 or not workload.in_order:
            open_files[clip.slot] = opened = decode(clip.path, clip.times[0], ffmpeg_threads), VideoReformatter()
        frames, converter = open_files[clip.slot] if workload.in_order else opened
        out, position = None, clip.indices[0]
        for place, index in enumerate(clip.indices):
            while position <= index:
                frame, position = next(frames), position + 1
            picture = converter.reformat(frame, format=pixels, threads=ffmpeg_threads).to_ndarray()
            if out is None:
                out = np.empty((workload.frames, frame.height, frame.width, workload.frame_shape[2]), np.uint8)
            out[place] = np.atleast_3d(picture)
        return out

    for batch in workload.batches:
        pending.append([pools[row % lanes].submit(read, clip) for row, clip in enumerate(batch)])
        if len(pending) > 1:
            yield [future.result() for future in pending.popleft()]
    yield from ([future.result() for future in futures] for futures in pending)


def decode(path, start_s, threads):
    with av.open(path) as file:
        stream = file.streams.video[0]
        stream.thread_type, stream.thread_count = "AUTO", threads
        start = (stream.start_time or 0) + round(start_s / stream.time_base)
        if start_s:
            file.seek(start, stream=stream)
        stamps, keyframe = [], None  # some files stamp frames out of order, so each takes the earliest stamp left
        for packet in file.demux(stream):
            if start_s and packet.size:
                stamp = packet.dts if packet.pts is None else packet.pts
                keyframe = stamp if keyframe is None else keyframe
                if stamp >= keyframe:
                    heapq.heappush(stamps, stamp)
            try:
                yield from (frame for frame in packet.decode() if not stamps or heapq.heappop(stamps) >= start)
            except av.InvalidDataError:
                continue  # a damaged packet, which a player would pass over too
