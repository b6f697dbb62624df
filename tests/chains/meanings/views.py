"""What `views` and `augment` mean."""

import functools
import hashlib
import operator
import random
from dataclasses import dataclass, replace

import numpy as np
import torch

import streamflow as sf
from tests.chains import functions as user
from tests.chains.chain import Step, means
from tests.chains.meanings import pixels
from tests.chains.samples import Refusal, Senseless, is_depth, pathways_of


def is_plain_clip(sample):
    return isinstance(sample.value, sf.Clip) and isinstance(sample.frames, np.ndarray) and sample.frames.ndim == 4


@means("augment", takes=is_plain_clip, weight=6, slow=True, transform=[user.roll_at_random])
def augment(samples, line, transform, *, of=None):
    """`of` is the view's name and the place among its changes. Saved states rely on the seeds."""
    stage = sum(step.name == "augment" or "augment" in repr(step.options) for step in line.steps[: line.at])

    def transformed(frames, seed):
        number = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little")
        with torch.random.fork_rng():
            random.seed(number)
            np.random.seed(divmod(number, 2**32))
            torch.manual_seed(number >> 1)
            return (
                transform(torch.from_numpy(np.asarray(frames).transpose(0, 3, 1, 2).copy()))
                .numpy()
                .transpose(0, 2, 3, 1)
            )

    for sample in samples:
        clip, seed = sample.value, f"{sample.seed}/augment/{stage}/{of or 'None/0'}"
        keys = [key for key in pathways_of(clip) if not is_depth(clip.extras[key], clip.frames)]
        cameras = {key: transformed(clip.extras[key], seed) for key in keys}
        yield sample.but(value=clip.replace(frames=transformed(clip.frames, seed), extras=clip.extras | cameras))


@dataclass(frozen=True)
class Piece:
    steps: tuple[Step, ...]

    def make(self, options):
        return functools.reduce(operator.or_, (getattr(sf, step.name)(**step.options) for step in self.steps))

    def apply(self, name, samples, line):
        """Yield this view of each sample. Its pixel stages count their draws from the start of the piece."""
        own, views = replace(line, steps=self.steps), samples
        for own.at, step in enumerate(self.steps):
            if step.name == "augment":
                views = [view.but(seed=sample.seed) for view, sample in zip(views, samples, strict=True)]
                views = list(augment(views, line, **step.options, of=f"{name}/0"))
            else:
                views = [
                    view.but(seed=f"{it.seed}/{name}", placed=False) for view, it in zip(views, samples, strict=True)
                ]
                views = list(step.meaning(views, own, **step.options))
        line.exact_pixels &= own.exact_pixels
        return views


CUT, FLIP = Step(pixels.crop, {"height": 9, "width": 11, "mode": "random"}), Step(pixels.flip, {})
SCALED = Step(pixels.resize, {"height": 16, "width": 13})
PIECES = [Piece((CUT,)), Piece((FLIP, CUT, FLIP)), Piece((CUT, SCALED, FLIP))]
AUGMENTED = Piece((CUT, Step(augment, {"transform": user.roll_at_random}), FLIP))


@means("views", takes=is_plain_clip, weight=3, near=PIECES, far=PIECES)
def views(samples, line, near, far):
    if any(step.name in (*pixels.PIXEL_STAGES, "views") for step in line.steps[line.at + 1 :]):
        raise Refusal("pixel stages go before the views, or into them")
    if any(sample.placed for sample in samples) or any(step.name == "window" for step in line.steps):
        raise Senseless("tests/stages follows each view's geometry, and a window's frames would have several")
    pieces = {name: {"near": near, "far": far}[name] for name in line.steps[line.at].options}  # in their order
    for sample, *made in zip(samples, *(it.apply(name, samples, line) for name, it in pieces.items()), strict=True):
        extras = {}
        for name, view in zip(pieces, made, strict=True):
            extras[name] = view.frames
            extras |= {f"{name}/{key}": view.value.extras[key] for key in pathways_of(view.value)[1:]}
        first = made[0].value
        clip = first.replace(extras=first.extras | extras, pathways=(*first.pathways, *extras))
        yield made[0].but(value=clip, seed=sample.seed)


@means("views", takes=is_plain_clip, weight=3, slow=True, near=[AUGMENTED], far=[AUGMENTED, *PIECES[:1]])
def augmented_views(samples, line, near, far):
    return views(samples, line, near, far)
