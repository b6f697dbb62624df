"""Boxes and masks that follow a random crop and flip, and the way back to the source picture.

python examples/samples/annotations.py objects.jsonl

Each line of the file is like {"path": "a.mp4", "indices": [0, 5], "boxes": [[30, 16, 58, 40]], "mask": "/data/a.npy"}.
"""

import sys

import numpy as np

import streamflow as sf


def annotate(clip):
    brighter = clip.frames * np.float32(clip.rng.uniform(0.9, 1.1))
    boxes, mask = clip.geometry.boxes(clip.meta["boxes"]), clip.geometry.mask(np.load(clip.meta["mask"]))
    return clip.replace(frames=brighter, extras={"boxes": boxes, "mask": mask})


loader = (
    sf.clips(sys.argv[1], sampling="given")
    | sf.decode()
    | sf.crop(64, 64, mode="random_resized", area=(0.8, 1.0))
    | sf.flip()
    | sf.map(annotate)
    | sf.batch(2)
)
for batch in loader:
    predicted = batch.extras["boxes"]  # as from a perfect model
    for geometry, boxes, frames, mask in zip(
        batch.geometry, predicted, batch.frames, batch.extras["mask"], strict=True
    ):
        print(f"in the source {geometry.inverse().boxes(boxes).round().tolist()}, level {frames[0][mask].mean():.0f}")
