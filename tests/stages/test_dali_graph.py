import asyncio

import numpy as np
import pytest
import torch

import streamflow as sf
from streamflow.stages.dali import slicing
from tests.conftest import need_module
from tests.footage import frame_numbers, make_video

dali = need_module("nvidia.dali")
fn = dali.fn
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return [(make_video(folder / f"{n}.mp4", 36, start=100 * n), n) for n in range(5)]


def batches(videos, frames=8, size=2, layout="BTHWC", **options):
    return sf.clips(videos, frames, sampling="spaced", **options) | sf.decode() | sf.batch(size, layout)


def two_pathways(frames):
    fast = fn.resize(frames, size=(40, 48))
    return fast, fast[::4]


def shown(frames, layout="BTHWC"):
    return [frame_numbers(clip) for clip in frames.cpu().permute([layout.index(axis) for axis in "BTHWC"])]


@pytest.mark.parametrize("layout", ["BTHWC", "TBHWC", "BCTHW"])
def test_one_decode_gives_two_pathways_and_the_rest_passes_through(videos, layout):
    plain = batches(videos, 32, layout=layout)
    loader = plain | sf.dali(two_pathways, ["frames", "slow"])
    results = list(loader)
    assert [len(batch) for batch in results] == [2, 2, 1] and len(loader) == 3
    for batch, before in zip(results, plain, strict=True):
        sizes = {"B": len(batch), "T": 32, "H": 40, "W": 48, "C": 3}
        assert batch.frames.shape == tuple(sizes[axis] for axis in layout) and batch.frames.is_contiguous()
        assert (batch.layout, batch.pathways, batch.paths) == (layout, ("slow",), before.paths)
        wanted = [list(range(100 * label + 2, 100 * label + 34)) for label in before.labels]
        assert shown(batch.frames, layout) == wanted
        assert shown(batch.extras["slow"], layout) == [clip[::4] for clip in wanted]
        for field in ("times", "indices", "valid", "video_ids", "labels", "first"):
            np.testing.assert_array_equal(getattr(batch, field), getattr(before, field))


@pytest.mark.parametrize(("given", "expected"), [("BTHWC", "BCTHW"), ("TBHWC", "TBHWC")])
def test_the_graph_chooses_the_layout_unless_batch_was_given_one(videos, given, expected):
    def graph(frames):
        return fn.crop_mirror_normalize(frames, output_layout="CFHW"), frames[::2]

    batch = next(iter(batches(videos, layout=given) | sf.pathway("native", 4) | sf.dali(graph, ["frames", "half"])))
    wanted = [list(range(14, 22)), list(range(114, 122))]
    assert (batch.layout, batch.frames.dtype, batch.pathways) == (expected, torch.float32, ("native", "half"))
    assert shown(batch.frames, expected) == wanted
    assert shown(batch.extras["half"], expected) == [clip[::2] for clip in wanted]
    assert shown(torch.as_tensor(batch.extras["native"]), expected) == [clip[::4] for clip in wanted]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("graph", "outputs", "extras"),
    [
        (two_pathways, [None, "slow"], ["slow"]),
        (two_pathways, ["frames", None], []),
        (two_pathways, ["fast", "slow"], ["fast", "slow"]),
        (lambda frames: two_pathways(frames)[0], None, []),
        (lambda frames: {"slow": frames[::4], "unused": fn.flip(frames)}, "slow", ["slow"]),
        (lambda frames: {"draw": fn.random.coin_flip()}, None, ["draw"]),
    ],
)
def test_an_unused_output_or_input_is_no_error(videos, graph, outputs, extras):
    results = list(batches(videos) | sf.dali(graph, outputs))
    assert [list(batch.extras) for batch in results] == [extras] * 3
    assert [len(batch.extras[key]) for key in extras for batch in results] == [2, 2, 1] * len(extras)
    assert shown(torch.as_tensor(results[2].frames)) == [list(range(414, 422))]


@pytest.mark.parametrize(
    "key", [np.s_[::4], np.s_[1:-2:3], np.s_[::-1], np.s_[::2, 8:24, :, 0], np.s_[2:5, :, :, ::-1]]
)
@pytest.mark.parametrize(
    "before",
    [lambda v: v, lambda v: v + np.uint8(0), lambda v: fn.crop_mirror_normalize(v, output_layout="FHWC")],
)
def test_a_slice_with_a_step_gives_the_frames_that_it_names(key, before):
    clips = np.random.default_rng(0).integers(0, 255, (2, 12, 128, 128, 3), np.uint8)
    (result,) = sf.source([clips]) | sf.dali(lambda v: {"part": before(v)[key], "shape": v.shape()[::-1]})
    np.testing.assert_array_equal(result["part"], [clip[key] for clip in clips])
    assert result["shape"].tolist() == [[3, 128, 128, 12]] * 2


def test_only_outputs_that_hold_frames_are_normalized_later(videos):
    def graph(frames):
        return {"frames": frames, "slow": frames[::4], "brightest": fn.reductions.max(frames)}

    batch = next(iter(batches(videos) | sf.dali(graph) | sf.to_device("cpu") | sf.normalize()))
    assert torch.equal(batch.extras["slow"], batch.frames[:, ::4]) and batch.frames.max() <= 1
    assert batch.extras["brightest"].shape == (2,) and batch.extras["brightest"].min() > 200


@pytest.mark.parametrize("graph", [lambda frames: frames, lambda frames: frames[:], lambda frames: fn.copy(frames)])
def test_results_that_are_kept_stay_right(videos, graph):
    results = list(sf.clips(videos, 4) | sf.decode() | sf.resize(64, 96) | sf.batch(2) | sf.dali(graph))
    numbers = [number for batch in results for clip in shown(batch.frames) for number in clip]
    assert numbers == [100 * video + frame for video in range(5) for frame in range(36)]


def test_padding_and_gray_streams_go_through(videos):
    source = sf.streams(videos[:1], slots=2, frames=10) | sf.decode("gray") | sf.batch(layout="TBHWC")
    results = list(source | sf.dali(lambda frames: fn.resize(frames, size=(32, 32))))
    assert [batch.frames.shape for batch in results] == [(10, 2, 32, 32, 1)] * 4
    assert shown(results[-1].frames, "TBHWC") == [[*range(30, 36), 35, 35, 35, 35], [0] * 10]
    assert results[-1].valid.sum(1).tolist() == [6, 0]


def test_random_operators_follow_the_seed_the_epoch_and_the_rank(videos):
    def draws(**options):
        loader = batches(videos, **options) | sf.dali(lambda frames: fn.random.uniform(), "draw")
        return [tuple(torch.cat([batch.extras["draw"] for batch in loader]).tolist()) for _ in range(2)]

    assert draws(seed=1) == draws(seed=1)
    assert len({*draws(seed=1), *draws(seed=2), *draws(shard=(0, 2)), *draws(shard=(1, 2))}) == 8


def test_plain_arrays_give_a_tensor_or_a_dict_and_uneven_outputs_a_list():
    images = sf.source([np.full((4, 6, 3), n, np.uint8) for n in (1, 2, 3)]) | sf.batch(3)
    (resized,) = images | sf.dali(lambda images: fn.resize(images, size=(2, 2)))
    assert resized.shape == (3, 2, 2, 3) and resized[:, 0, 0, 0].tolist() == [1, 2, 3]
    (named,) = images | sf.dali(lambda images: images[: images[0, 0, 0]], "top")
    assert [len(rows) for rows in named["top"]] == [1, 2, 3]


@pytest.mark.anyio
async def test_a_served_request_is_answered_at_once_and_a_bad_one_costs_only_itself():
    def clip(height, value):
        return sf.Clip(np.full((2, height, 8, 3), value, np.uint8))

    async with (sf.batch(4) | sf.dali(lambda frames: fn.crop(frames, crop=(6, 6)))).serve() as crop:
        for value in (1, 2):
            answer = await asyncio.wait_for(crop(clip(8, value)), 60)
            assert answer.frames.shape == (2, 6, 6, 3) and answer.frames.unique().tolist() == [value]
            with pytest.raises(RuntimeError, match="In stage 'dali'"):
                await crop(clip(4, value))
        answers = await asyncio.gather(*(crop(clip(8, value)) for value in range(6)))
        assert [int(answer.frames.max()) for answer in answers] == list(range(6))


@pytest.mark.parametrize(
    ("graph", "outputs", "message"),
    [
        (two_pathways, None, "returns 2 nodes"),
        (lambda frames: None, None, "must return a DALI node"),
        (lambda frames: {"slow": frames}, "fast", "no output 'fast'"),
        (lambda frames: frames[::2], None, "must hold the 8 frames"),
        (lambda frames: frames[:, ::2], None, "a step within a frame"),
        (lambda frames: frames[0], None, "must hold the 8 frames"),
        (lambda frames: fn.resize(frames, resize_x=fn.random.uniform(range=(8, 900))), None, "differ in size"),
    ],
)
def test_a_graph_that_cannot_work_is_told_why(videos, graph, outputs, message):
    with pytest.raises(sf.UsageError, match=message):
        list(batches(videos) | sf.dali(graph, outputs))


def test_it_goes_after_batch(videos):
    with pytest.raises(sf.UsageError, match="after batch"):
        list(sf.clips(videos) | sf.decode() | sf.dali(lambda frames: frames))
    with pytest.raises(sf.UsageError, match="as a source"):
        sf.dali(lambda frames: frames, reader_name="videos")


@needs_gpu
@pytest.mark.parametrize("copied_by", ["dali", "to_device"])
def test_gpu_operators_give_the_same_frames(videos, copied_by):
    source = batches(videos, layout="BCTHW")
    source = source | sf.to_device("cuda") if copied_by == "to_device" else source
    results = list(source | sf.dali(lambda frames: two_pathways(frames.gpu()), ["frames", "slow"]))
    assert all(batch.frames.is_cuda and batch.extras["slow"].is_cuda for batch in results)
    wanted = [list(range(100 * video + 14, 100 * video + 22)) for video in range(5)]
    assert [clip for batch in results for clip in shown(batch.frames, "BCTHW")] == wanted
    assert [clip for batch in results for clip in shown(batch.extras["slow"], "BCTHW")] == [c[::4] for c in wanted]


@pytest.fixture
def another_version(monkeypatch):
    monkeypatch.setattr("nvidia.dali.__version__", "9.0.0")
    slicing._needs_patch.cache_clear()
    yield
    slicing._needs_patch.cache_clear()


@pytest.mark.slow
def test_another_version_with_the_same_fault_is_patched_with_a_warning(another_version):
    if slicing._steps_rightly():
        pytest.skip("this DALI slices rightly")
    frames = np.random.default_rng(0).integers(0, 255, (1, 16, 128, 128, 3), np.uint8)
    with pytest.warns(RuntimeWarning, match=r"DALI 9\.0\.0 gives wrong frames"):
        (thinned,) = sf.source([frames]) | sf.dali(lambda node: node[::4])
    assert np.array_equal(thinned, frames[:, ::4])


def test_another_version_that_slices_rightly_is_left_alone(another_version, monkeypatch):
    from nvidia.dali.data_node import DataNode

    monkeypatch.setattr(slicing, "_steps_rightly", lambda: True)
    plain = DataNode.__getitem__
    with slicing.exact_frame_steps(None):
        assert DataNode.__getitem__ is plain
