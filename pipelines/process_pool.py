"""streamflow with worker processes, which hand their frames over in shared memory."""

import streamflow as sf


def build(workload):
    spans = [visit._asdict() for visit in workload.visits]
    if workload.name == "streams":
        source = sf.streams(spans, slots=workload.batch_size, frames=workload.frames)
    else:
        spacing = {"fps": workload.fps} if workload.fps else {"stride": workload.stride}
        sampling = "sequential" if workload.in_order else "spaced"
        source = sf.clips(spans, workload.frames, sampling=sampling, group_size=workload.group_size, **spacing)
    loader = (
        source
        | sf.decode(color=workload.color, workers=workload.workers, executor="process")
        | sf.resize(workload.height, workload.width)
        | sf.batch(workload.batch_size, layout=workload.layout)
        | sf.to_device(workload.device)
    )
    return loader | sf.pathway("slow", stride=workload.slow_stride) if workload.slow_stride else loader
