import inspect

import pytest

import streamflow as sf
from tests.conftest import need_module

need_module("hypothesis")

from tests.chains import functions as user  # noqa: E402
from tests.chains.chain import MEANINGS, Chain, Step, Way  # noqa: E402
from tests.chains.checks import Case, check  # noqa: E402
from tests.chains.drawing import search  # noqa: E402
from tests.chains.inputs import Items  # noqa: E402
from tests.chains.meanings import pixels, rows, skipping, sources, stages, views  # noqa: E402
from tests.chains.meanings.datasets import Videos  # noqa: E402

NOT_STAGES = {"metrics_collector", "preview", "read_header", "serve_metrics", "trace", "whole_videos"}
NOT_STAGES |= {"sample_lerobot", "sample_videos"}
SET_BY_THE_WAY = {"name", "workers", "executor", "shard"}
NOT_DRAWN = {
    "stateful.timeout_s": "it depends on the clock",
    "write.audio": "it changes only the files, which tests/write reads",
    "views.pieces": "they are drawn as near= and far=",
    "live": "its items depend on the clock",
    "dali": "its items are DALI's",
    "clips.classes": "it only numbers the labels",
    "streams.classes": "it only numbers the labels",
    "decode.max_skips": "it only ends a run",
    "decode.backend": "tests/video compares the back ends",
    "cache.max_bytes": "it only decides what is decoded again",
}


def test_drawn_chains_are_right_or_refused():
    """`python -m tests.chains --seed 0` starts with the same chains, and makes a wrong one as short as it can."""
    outcomes = search(130, number=0)
    assert outcomes["right"] > 100


@pytest.mark.slow
def test_drawn_chains_are_right_in_worker_processes(no_leaks):
    assert search(6, number=1, processes=True)["right"]


def test_every_public_stage_and_option_has_a_meaning():
    drawn = {f"{meaning.name}.{option}" for meaning in MEANINGS.values() for option in ["", *meaning.options]}
    wanted = set()
    for name in set(sf.__all__) - NOT_STAGES - set(NOT_DRAWN):
        if inspect.isfunction(stage := getattr(sf, name)):
            wanted |= {f"{name}.{option}" for option in {"", *inspect.signature(stage).parameters} - SET_BY_THE_WAY}
    lacking = sorted(wanted - drawn - set(NOT_DRAWN))
    assert not lacking, f"say in tests/chains what these mean: {lacking}"


def step(meaning, **options):
    return Step(meaning, options)


NUMBERS = step(sources.source, items=Items("numbers", 10))
CLIPS = step(sources.every_clip, videos=Videos(("twelve", "nine")), frames=2), step(pixels.decode, on_error="raise")
ONE_CLIP = step(sources.every_clip, videos=Videos(("two",)), frames=2)
PAIRS, UNBATCH = step(stages.batch, size=2), step(stages.unbatch)
FILTER = step(stages.filter_items, fn=user.keep_few)
OWN_EXTRAS = step(stages.map_clips, fn=user.only_own_extras)
THREE = step(pixels.crop, height=12, width=12, mode="three")
PADDED = step(pixels.resize, height=30, width=16, fit="pad")
BARE, AS_CLIP = step(stages.map_clips, fn=user.frames_only), step(stages.map_frames, fn=user.as_clip)
POINT = step(rows.follow_point, fn=user.with_point)
BUCKETS, SMALL = step(rows.resize_to_bucket, buckets=[(14, 30), (30, 14)]), step(pixels.resize, height=16, width=13)
COUNTER, SKIP = step(stages.stateful, factory=user.Counter), step(pixels.decode, on_error="skip")
SHAPES = Videos(("five", "tall", "absent", "nine"))
DEPTH = step(sources.every_clip, videos=Videos(("five",), cameras=("top", "depth")), frames=2)
RGB16, SAME = step(pixels.decode, on_error="raise", color="rgb16"), step(stages.map_items, fn=user.same)
WEIGHTED = {"videos": Videos(("five", "two", "nine")), "frames": 2, "weights": "share"}
BAD_END = step(sources.every_clip, videos=Videos(("five", "two")), frames=3), SKIP
BAD_FILE = step(sources.every_clip, videos=Videos(("five", "empty", "two")), frames=3), SKIP
SLOTS = step(sources.streams, videos=Videos(("five", "twelve")), slots=2, frames=2), CLIPS[1]
FUSSY = step(skipping.map_or_skip, fn=user.fussy, on_error="skip")

# Each of these once went wrong, and takes more luck to draw than a short search has.
RARE_CHAINS = {
    "a map keeps the view": Chain((*CLIPS, OWN_EXTRAS, THREE)),
    "a map to frames keeps the view": Chain((*CLIPS, step(stages.map_clips, fn=user.frames_only), THREE)),
    "a map keeps scale and offset": Chain((*CLIPS, PADDED, OWN_EXTRAS, step(pixels.flip))),
    "len after two batches": Chain((NUMBERS, PAIRS, UNBATCH, step(stages.batch, size=4), UNBATCH)),
    "resuming before a dropped batch": Chain((NUMBERS, step(stages.batch, size=4, drop_last=True), UNBATCH)),
    "resuming in a changed batch": Chain((NUMBERS, PAIRS, step(stages.reorder_rows, fn=user.reverse_rows), UNBATCH)),
    "ranks draw apart": Chain((step(sources.source, items=Items("frames", 10)), step(pixels.flip)), 2),
    "a rejected batch has the later form": Chain((*CLIPS, PAIRS, FILTER, step(stages.normalize)), 2),
    "a rejected batch keeps its rows": Chain((*CLIPS, PAIRS, FILTER, UNBATCH), 2),
    "a rank with only padding": Chain((ONE_CLIP, CLIPS[1], PAIRS, UNBATCH, OWN_EXTRAS), 2),
    "a rank with only padding, decoded in place": Chain((ONE_CLIP, SKIP, SMALL, PAIRS, UNBATCH, OWN_EXTRAS), 2),
    "a window spans no gap": Chain((*CLIPS, FILTER, step(stages.window, frames=3))),
    "no invented sample": Chain((step(sources.source, items=Items("pictures", 7)), PAIRS), 2),
    "geometry outlives bare frames": Chain((*CLIPS, BARE, step(pixels.flip, probability=1.0), AS_CLIP, POINT), 2),
    "each sample has its own draws": Chain((*CLIPS, step(rows.own_draw, fn=user.with_draw), PAIRS), 2),
    "sound is padded": Chain((CLIPS[0], step(rows.decode_sound, audio=8000, on_error="skip"), PAIRS), 3),
    "buckets on three ranks": Chain((step(sources.every_clip, videos=SHAPES, frames=2), SKIP, BUCKETS, PAIRS), 3),
    "buckets keep videos apart": Chain(
        (step(sources.every_clip, videos=SHAPES, frames=2), SKIP, BUCKETS, COUNTER, PAIRS)
    ),
    "depth beside 16-bit colour": Chain((DEPTH, RGB16, SAME, SMALL, step(stages.normalize))),
    "16-bit colour is not depth": Chain((DEPTH, CLIPS[1], SMALL, step(stages.normalize))),
    "each draw has a last clip": Chain(
        (step(sources.some_clips, sampling="random", clips_per_video=2, **WEIGHTED), SKIP)
    ),
    "one window is the last": Chain((*CLIPS, step(stages.window, frames=2))),
    "a skipped clip is still the last": Chain((*BAD_END, FUSSY, PAIRS)),
    "padding is still the last after a batch of bare frames": Chain((*BAD_FILE, BARE, PAIRS, UNBATCH, AS_CLIP)),
    "a skipped batch keeps its rows": Chain((*BAD_END, PAIRS, FUSSY)),
    "a skipped batch gives its rows": Chain((*BAD_END, PAIRS, FUSSY, UNBATCH)),
    "a short rank repeats a dict": Chain((*CLIPS, step(stages.map_clips, fn=user.as_actions), PAIRS), 3),
    "skipped floats are left out": Chain((*BAD_FILE, step(stages.map_clips, fn=user.as_float))),
    "slots keep their rows by the user's padding": Chain(
        (*SLOTS, step(stages.map_clips, fn=user.as_dict), step(stages.batch, size=2, pad=user.all_ones))
    ),
    "views of cameras": Chain(
        (DEPTH, CLIPS[1], step(views.views, near=views.PIECES[2], far=views.PIECES[1]), PAIRS), 2
    ),
    "a rank of one batch of pairs": Chain((ONE_CLIP, SKIP, step(stages.map_clips, fn=user.as_floats), PAIRS), 2),
    "the first camera follows a map": Chain((DEPTH, CLIPS[1], SMALL, step(stages.map_clips, fn=user.upside_down))),
    "depth is mirrored before its pixels are picked": Chain(
        (DEPTH, CLIPS[1], step(pixels.flip, probability=1.0), step(pixels.resize, height=16, width=16))
    ),
    "one bad row of 16-bit tensors costs no other": Chain(
        (CLIPS[0], RGB16, PAIRS, step(stages.to_device, device="cpu"), FUSSY)
    ),
    "a video whose first frame is skipped has its own state": Chain(
        (
            step(sources.some_clips, videos=Videos(("five", "five")), frames=3, sampling="uniform"),
            CLIPS[1],
            step(stages.flat_map_clips, fn=user.each_frame),
            FUSSY,
            COUNTER,
        )
    ),
    "frames become gray": Chain(
        (step(sources.source, items=Items("frames", 2)), step(pixels.decode_frames, color="gray"))
    ),
}


@pytest.mark.parametrize("name", RARE_CHAINS)
def test_rare_chains_are_right(name):
    assert (
        check(Case(RARE_CHAINS[name], other_way=Way(workers=2, settings={"fuse": False}), stops=(0.1, 0.25))) == "right"
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_augmented_views_are_right():
    last = step(views.augmented_views, near=views.AUGMENTED, far=views.AUGMENTED)
    assert check(Case(Chain((*BAD_FILE, last, PAIRS)))) == "right"
