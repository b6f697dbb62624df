"""streamflow's default: decoding and resizing fused in worker threads, straight into the batch."""

import streamflow as sf


def build(workload):
    # A training script would name a folder here. The benchmark names spans, so that all loaders read the same clips.
    spans = [visit._asdict() for visit in workload.visits]
    if workload.name == "streams":
        source = sf.streams(spans, slots=workload.batch_size, frames=workload.frames)
    else:
        spacing = {"fps": workload.fps} if workload.fps else {"stride": workload.stride}
        sampling = "sequential" if workload.in_order else "spaced"
        source = sf.clips(spans, workload.frames, sampling=sampling, group_size=workload.group_size, **spacing)
    loader = (
        source
        | sf.decode(workload.color, workers="auto" if workload.auto_workers else workload.workers, **workload.decoding)
        | sf.resize(workload.height, workload.width, workload.interpolation)
    )
    if workload.cache:
        loader |= sf.cache(workload.cache, max_bytes=8 * 2**30)
    loader = loader | sf.batch(workload.batch_size, layout=workload.layout) | sf.to_device(workload.device)
    return loader | sf.pathway("slow", stride=workload.slow_stride) if workload.slow_stride else loader


def read_upload(content, indices, workload):
    with sf.Video(content) as video:
        return video.read(indices, size=(workload.height, workload.width), color=workload.color)
