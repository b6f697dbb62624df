"""DALI at its best here: its own decoder (NVDEC on a GPU) where that takes the videos, and otherwise fed by PyAV."""

import heapq
import itertools
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator

MOST_GPU_READERS = 16  # a reader uses one of a card's decoders, of up to seven, and not all of the time
TRIAL_S = 0.4
chosen = {}


def choose_readers(workload):
    """Return how many readers are fastest, or 0 if DALI refuses the videos. It is found once, off the clock."""
    if not chosen:
        chosen["readers"] = 0 if refuses(workload) else best_count(workload)
    return chosen["readers"]


def describe(workload):
    decoder, scaler = ("its own CPU decoder", "nearest") if workload.device == "cpu" else ("NVDEC", "bilinear")
    if not (readers := choose_readers(workload)):
        refused = f"{decoder} refused these videos ({', '.join(workload.codecs)})"
        return f"PyAV decodes and feeds external_source, since {refused}; DALI scales ({scaler})"
    operator = "fn.experimental.readers.video" if workload.in_order else "fn.decoders.video"
    return f"{decoder} ({operator}), in {readers} reader{'s' * (readers > 1)}; DALI scales ({scaler})"


def build(workload):
    readers, axis = choose_readers(workload), workload.layout.index("B")
    if readers:
        clips = (clip for run in read_ahead(workload, readers) for clip in run)
        stack = np.stack if workload.device == "cpu" else torch.stack  # torch's CPU threads spin, and slow the readers
        batches = (stack([next(clips) for _ in batch], axis) for batch in workload.batches)
    else:
        batches = (frames.movedim(0, axis) for frames in fed_by_pyav(workload))
    for batch, frames in zip(workload.batches, batches, strict=False):
        slow = frames[:, :: workload.slow_stride] if workload.slow_stride else None
        yield {"frames": frames, "slow": slow, "labels": [clip.label for clip in batch]}


def new_pipeline(workload, batch_size=1, threads=1):
    device_id = None if workload.device == "cpu" else int(workload.device.partition(":")[2] or 0)
    return Pipeline(batch_size, threads, device_id, prefetch_queue_depth=workload.prefetch)


def outputs(workload, pipeline, video, *, is_rgb=True):
    """Finish a pipeline with the workload's size and colours, and return an iterator over its batches."""
    # On the CPU, DALI's bilinear filter costs as much as decoding, and nearest an eighth of that.
    scaler = types.INTERP_NN if workload.device == "cpu" else types.INTERP_LINEAR
    with pipeline:
        if workload.sizes != {workload.frame_shape[:2]}:
            video = fn.resize(video, size=workload.frame_shape[:2], interp_type=scaler, antialias=False)
        if workload.color == "gray" and is_rgb:
            video = fn.color_space_conversion(video, image_type=types.RGB, output_type=types.GRAY)
        pipeline.set_outputs(video)
    return (batch["frames"] for (batch,) in DALIGenericIterator(pipeline, ["frames"]))


def video_reader(workload, spans, frames, folder):
    """Return the node that reads each (path, first frame, end frame) in order."""
    links = {path: Path(folder, str(number)) for number, path in enumerate({path for path, *_ in spans})}
    for path, link in links.items():
        link.symlink_to(path)  # a file list can't hold a name with a space
    file_list = Path(folder, "list.txt")
    file_list.write_text("".join(f"{links[path]} 0 {start} {end}\n" for path, start, end in spans))
    video, _ = fn.experimental.readers.video(
        name="reader",
        device="cpu" if workload.device == "cpu" else "gpu",
        file_list=str(file_list),
        file_list_format="frames",
        file_list_include_end=False,
        sequence_length=frames,
        initial_fill=workload.initial_fill,
        prefetch_queue_depth=workload.prefetch,
    )
    return video


def refuses(workload):
    """Try each kind of video: what DALI decodes depends on the card, and a reader leaves the rest out in silence."""
    for path in workload.examples:
        with tempfile.TemporaryDirectory() as folder:
            with new_pipeline(workload) as pipeline:
                pipeline.set_outputs(video_reader(workload, [(path, 0, 1)], 1, folder))
            try:
                pipeline.run()
            except (RuntimeError, ValueError) as error:
                print(f"DALI refused {path}: {error}")
                return True
    return False


def reader(workload, number, readers):
    """Yield the clips of every `readers`-th run, from a pipeline of its own."""
    runs = workload.runs[number::readers]
    with tempfile.TemporaryDirectory() as folder:
        with new_pipeline(workload) as pipeline:
            if workload.name == "streams":
                spans = [visit[:3] for visit in workload.visits if visit.slot == number]
                video = video_reader(workload, spans, workload.frames, folder)
            elif workload.in_order:
                spans = [(run.path, run.indices[0], run.indices[-1] + 1) for run in runs]
                video = video_reader(workload, spans, workload.frames, folder)
            else:
                samples = (([np.fromfile(run.path, np.uint8)], [np.int32(run.indices)]) for run in runs)
                encoded, indices = fn.external_source(samples, num_outputs=2)
                video = fn.decoders.video(
                    encoded, frames=indices, device="cpu" if workload.device == "cpu" else "mixed"
                )
        yield from (batch[0] for batch in outputs(workload, pipeline, video))


def read_ahead(workload, count):
    """Yield each run as a list of clips. A thread drives each reader, so that all of them work at once."""
    readers = [(ThreadPoolExecutor(1), reader(workload, number, count)) for number in range(count)]
    pending = deque()
    for run, (pool, clips) in zip(workload.runs, itertools.cycle(readers)):
        pending.append(pool.submit(list, itertools.islice(clips, len(run.indices) // workload.frames)))
        if len(pending) > max(2 * count, workload.runs_ahead):
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def best_count(workload):
    if workload.name == "streams":
        return workload.batch_size  # one for each slot: a reader would rebuild its decoder whenever the file changed
    most = min(len(workload.runs), 2 * workload.workers if workload.device == "cpu" else MOST_GPU_READERS)
    if not workload.auto_workers:
        return min(workload.workers, len(workload.runs))
    counts = [2**power for power in range(most.bit_length())]
    return max(counts, key=lambda count: clips_a_second(workload, count))


def clips_a_second(workload, count):
    def timed(clips):
        for _ in itertools.islice(clips, 3 * workload.prefetch):  # these were made while other readers started
            pass
        start, done = time.perf_counter(), 0
        while time.perf_counter() - start < TRIAL_S and next(clips, None) is not None:
            done += 1
        return done / (time.perf_counter() - start)

    readers = [reader(workload, number, count) for number in range(count)]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(next, readers))
        return sum(pool.map(timed, readers))


def fed_by_pyav(workload):
    on_gpu = workload.device != "cpu"
    with new_pipeline(workload, workload.batch_size, workload.workers) as pipeline:
        decoded = fn.external_source(pyav_batches(workload), layout="FHWC", no_copy=not on_gpu)
        video = decoded.gpu() if on_gpu else decoded
    return outputs(workload, pipeline, video, is_rgb=False)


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
            if not packet.size and packet.dts is not None:
                continue  # Theora's mark for a repeated picture. The decoder would take it for the end
            if start_s and packet.size:
                stamp = packet.dts if packet.pts is None else packet.pts
                keyframe = stamp if keyframe is None else keyframe
                if stamp >= keyframe:
                    heapq.heappush(stamps, stamp)
            try:
                yield from (frame for frame in packet.decode() if not stamps or heapq.heappop(stamps) >= start)
            except av.InvalidDataError:
                continue  # a damaged packet, which a player would pass over too
