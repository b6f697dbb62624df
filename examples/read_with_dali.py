"""Read videos with DALI's own reader, as the source of a pipeline.

    python examples/read_with_dali.py VIDEO...

With a GPU it decodes on NVDEC. Without one, DALI reads only VP8, VP9 and MJPEG.
"""

import sys

import torch
from nvidia.dali import fn, pipeline_def

import streamflow as sf

on_gpu, videos = torch.cuda.is_available(), sys.argv[1:] or sys.exit(__doc__)


@pipeline_def(batch_size=4, num_threads=2, device_id=0 if on_gpu else None)
def sequences():
    frames, labels = fn.experimental.readers.video(
        device="gpu" if on_gpu else "cpu",
        filenames=videos,
        labels=list(range(len(videos))),
        sequence_length=8,
        random_shuffle=True,
        initial_fill=16,
    )
    return fn.resize(frames, size=(112, 112)), labels


loader = sf.dali(sequences, outputs=["frames", "labels"]) | sf.to_device("auto")
for epoch in range(2):
    for batch in loader:
        print(epoch, list(batch["frames"].shape), batch["labels"].flatten().tolist())
