"""How fast batches reach a GPU, and what copying them there costs a training step."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.sides import BATCH, SIDE, random_clips

PUBLISHED = False
_FRAMES = 16
_SIZES = ((454, 256), (1280, 720), (1920, 1080))


def run(bench: Bench) -> None:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    bench.need(device == "cuda" or bench.quick, f"torch {torch.__version__} can use no GPU here")
    step = partial(_training, device, bench.pick(4096, 16))
    for width, height in bench.pick(_SIZES, ((320, 180),)):
        clips = partial(_clips, bench.videos((width, height)) * 100, device)
        sides = {"beside training steps": partial(step, clips), "alone": clips}
        bench.race(f"Random clips of {width}×{height}", sides, unit="frames", each=BATCH * _FRAMES, waits=True)
    ways = ("to_device()", '.to("cuda") in the loop', "on the GPU already")
    sides = {way: partial(step, partial(_one_batch, device, way)) for way in ways}
    bench.race("Training steps", sides, unit="steps", waits=True)


def _clips(paths: list[str], device: str) -> Iterator[Any]:
    return (batch.frames for batch in random_clips(paths, _FRAMES, 1) | sf.to_device(device))


def _one_batch(device: str, way: str) -> Iterable[Any]:
    import torch

    batch = np.random.default_rng(0).integers(0, 256, (8, _FRAMES, SIDE, SIDE, 3), np.uint8)
    if way == "to_device()":
        return sf.source(itertools.repeat(batch)) | sf.to_device(device)
    return itertools.repeat(torch.from_numpy(batch).to(device) if way == "on the GPU already" else batch)


def _training(device: str, side: int, batches: Any) -> Iterator[None]:
    """Products of matrices keep the default stream as busy as a model would."""
    import torch

    matrix = torch.randn(side, side, device=device, dtype=torch.float16)
    for batch in batches():
        torch.as_tensor(batch).to(device)
        for _ in range(50):
            torch.mm(matrix, matrix)
        if device == "cuda":
            torch.cuda.current_stream().synchronize()
        yield None
