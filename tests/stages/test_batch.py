import collections
import threading

import numpy as np
import pytest
import torch

import streamflow as sf
from tests.engine.functions import wait_until
from tests.footage import frame_numbers

pytestmark = pytest.mark.usefixtures("no_leaks")
Pair = collections.namedtuple("Pair", "image name")


def test_values_tuples_and_dicts_are_stacked_by_part():
    items = [{"pair": Pair(np.full(2, n), f"n{n}"), "weight": n / 2, "tensor": torch.ones(3) * n} for n in range(3)]
    full, rest = sf.source(items) | sf.batch(2)
    assert full["pair"].image.tolist() == [[0, 0], [1, 1]]
    assert (full["pair"].name, rest["pair"].name) == (["n0", "n1"], ["n2"])
    assert full["weight"].tolist() == [0, 0.5]
    assert torch.equal(full["tensor"], torch.tensor([[0.0] * 3, [1.0] * 3]))


def test_collate_and_drop_last():
    assert list(sf.source(range(7)) | sf.batch(3, collate=sum)) == [3, 12, 6]
    assert list(sf.source(range(7)) | sf.batch(3, collate=sum, drop_last=True)) == [3, 12]


@pytest.mark.parametrize(
    ("labels", "stacked"),
    [([1, 2], [1, 2]), ([0.5, 1], [0.5, 1]), ([[0, 1], [1, 1]], [[0, 1], [1, 1]]), ([3, None], [3, -100])],
)
def test_labels_keep_their_type(labels, stacked):
    (batch,) = sf.source([sf.Clip(np.zeros((1, 2, 2, 1), np.uint8), label=label) for label in labels]) | sf.batch(2)
    assert batch.labels.tolist() == stacked


@pytest.mark.parametrize("between", [sf.flip(0), sf.map(lambda clip: clip), sf.to_device("cpu")])
@pytest.mark.parametrize("layout", ["BTHWC", "TBHWC", "BCTHW", "WHCTB"])
def test_every_layout_holds_the_same_frames(videos, layout, between):
    pipeline = sf.clips(videos[0], 4) | sf.decode() | sf.resize(32, 40) | between | sf.batch(3, layout)
    batches = list(pipeline)
    sizes = {"B": 2, "T": 4, "H": 32, "W": 40, "C": 3}
    assert batches[-1].frames.shape == tuple(sizes[axis] for axis in layout)
    assert batches[-1].valid.shape == (2, 4)
    shown = [number for batch in batches for clip in batch.clips() for number in frame_numbers(clip.frames)]
    assert shown == [*range(30), 29, 29]


def test_a_time_out_sends_a_partial_batch():
    go = threading.Event()

    def slow():
        yield from (0, 1)
        go.wait(20)
        yield 2

    batches = iter(sf.source(slow) | sf.batch(8, timeout_s=0.3))
    assert next(batches).tolist() == [0, 1]
    go.set()
    assert [batch.tolist() for batch in batches] == [[2]]


def test_a_partial_batch_goes_on_filling_while_the_next_stage_is_busy():
    busy = threading.Event()

    def trickle():
        yield 0
        busy.wait(20)
        for number in range(1, 5):
            yield number
            threading.Event().wait(0.01)

    def hold(batch):
        busy.set()
        wait_until(lambda: pipeline.stats()["source"].items == 5)
        return batch.tolist()

    pipeline = sf.source(trickle) | sf.batch(4, timeout_s=0) | sf.map(hold)
    batches = list(pipeline)
    assert batches[0] == [0]
    assert batches[1][:3] == [1, 2, 3]


def test_unbatch_hands_each_result_back_with_its_own_clip(videos):
    stages = sf.decode() | sf.resize(32, 32) | sf.batch(2, "BCTHW") | sf.model(lambda x: x.flatten(1).sum(1))
    clips = list(sf.clips(videos, 2, sampling="uniform") | stages | sf.unbatch())
    assert [clip.path for clip in clips] == videos
    assert all(clip.frames.shape == (2, 32, 32, 3) and clip.extras["result"] == clip.frames.sum() for clip in clips)


@pytest.mark.parametrize(
    "stage",
    [sf.batch(3), sf.batch(timeout_s=1), sf.filter(bool), sf.flat_map(list), sf.map(str, ordered=False)],
)
def test_what_would_shift_the_slots_of_streams_is_refused(videos, stage):
    with pytest.raises(sf.UsageError, match="slots"):
        (sf.streams(videos, slots=2, frames=4) | sf.decode() | stage).explain()


@pytest.mark.parametrize("before", [sf.flip(0), sf.resize(32, 32) | sf.batch()])
def test_stateful_has_one_instance_a_slot_made_anew_for_each_video(videos, before):
    class Counter:
        seen = 0

        def __call__(self, clip):
            self.seen += 1
            return clip.replace(extras={"seen": self.seen})

    clips = list(sf.streams(videos, slots=2, frames=10) | sf.decode() | before | sf.stateful(Counter, workers=3))
    real = [clip for clip in clips if clip.valid.any()]
    assert len(real) == 28 < len(clips)
    assert all(clip.extras["seen"] == clip.indices[0] // 10 + 1 for clip in real)
