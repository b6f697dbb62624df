import asyncio
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import streamflow as sf
from tests.conftest import need_module
from tests.footage import frame_numbers, make_video

dali = need_module("nvidia.dali")
fn = dali.fn
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    for number in range(11):
        (folder / f"{number:02}").write_bytes(bytes([number]))
    return sorted(map(str, folder.iterdir()))


def make_pipeline(outputs, batch_size=4, device_id=None, **options):
    pipeline = dali.Pipeline(batch_size=batch_size, num_threads=1, device_id=device_id, seed=1, **options)
    with pipeline:
        pipeline.set_outputs(*outputs())
    return pipeline


def reading(files, batch_size=4, **options):
    return make_pipeline(lambda: fn.readers.file(files=files, name="files", **options), batch_size)


def counting():
    batches = [np.arange(4), np.arange(4, 8), np.arange(8, 10)]
    return make_pipeline(lambda: [fn.external_source(batches, cycle="raise")])


def numbers(loader):
    return [batch["frames"].flatten().tolist() for batch in list(loader)]


def test_a_video_reader_gives_every_sequence_once_in_each_epoch(tmp_path):
    videos = [str(make_video(tmp_path / f"{n}.webm", 12, codec="libvpx-vp9", start=100 * n)) for n in range(2)]
    options = {"filenames": videos, "labels": [7, 8], "sequence_length": 4, "name": "videos", "initial_fill": 1}
    pipeline = make_pipeline(lambda: fn.experimental.readers.video(device="cpu", **options))
    loader = sf.dali(pipeline, outputs=["frames", "labels"], reader_name="videos") | sf.to_device("cpu")
    assert len(loader) == 2
    for _ in range(2):
        batches = list(loader)
        assert [tuple(batch["frames"].shape) for batch in batches] == [(4, 4, 64, 96, 3), (2, 4, 64, 96, 3)]
        shown = frame_numbers(torch.cat([batch["frames"] for batch in batches]).flatten(0, 1))
        assert shown == [*range(12), *range(100, 112)]
        assert torch.cat([batch["labels"] for batch in batches]).flatten().tolist() == [7, 7, 7, 8, 8, 8]


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize(
    ("batch_size", "drop_last", "expected"),
    [
        (4, False, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]),
        (4, True, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (11, False, [list(range(11))]),
        (32, False, [list(range(11))]),
        (32, True, []),
    ],
)
def test_the_last_batch_is_partial_and_the_next_epoch_is_not_shifted(files, pads, batch_size, drop_last, expected):
    loader = sf.dali(reading(files, batch_size, pad_last_batch=pads), ["frames", None], drop_last=drop_last)
    assert len(loader) == len(expected)
    assert [numbers(loader) for _ in range(4)] == [expected] * 4


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("sticks", [False, True])
@pytest.mark.parametrize("batch_size", [2, 3])
def test_shuffled_shards_cover_each_epoch_once_in_equal_numbers_of_batches(files, pads, sticks, batch_size):
    options = {"num_shards": 3, "pad_last_batch": pads, "stick_to_shard": sticks, "random_shuffle": True}
    ranks = [sf.dali(reading(files, batch_size, shard_id=rank, **options), ["frames", None]) for rank in range(3)]
    for _ in range(4):
        epochs = [numbers(loader) for loader in ranks]
        assert [len(batches) for batches in epochs] == [len(loader) for loader in ranks] == [2, 2, 2]
        assert sorted(number for batches in epochs for batch in batches for number in batch) == list(range(11))


@pytest.mark.parametrize("given", [lambda make: make(), lambda make: make], ids=["pipeline", "function"])
def test_the_epoch_after_a_break_is_whole(files, given):
    loader = sf.dali(given(lambda: reading(files, 1)), ["frames", "labels"])
    for _ in range(2):
        assert next(iter(loader))["frames"].tolist() == [[0]]
        assert numbers(loader) == numbers(loader) == [[number] for number in range(11)]


def test_a_break_does_not_make_the_shuffle_repeat(files):
    loader = sf.dali(reading(files, 8, random_shuffle=True, initial_fill=11), ["frames", None])
    assert len({tuple(next(iter(loader))["frames"].flatten().tolist()) for _ in range(4)}) == 4


def test_an_external_source_ends_its_own_epochs_and_gives_no_length():
    loader = sf.dali(counting())
    assert numbers(loader) == numbers(loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert numbers(sf.dali(counting(), drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(TypeError, match="no reader"):
        len(loader)


def test_a_pipeline_that_calls_python_needs_a_function_to_start_again():
    def endless():
        return make_pipeline(lambda: [fn.external_source(lambda step: np.full(4, step))])

    rebuilt, stuck = sf.dali(endless), sf.dali(endless())
    assert [next(iter(loader))["frames"].tolist() for loader in (rebuilt, rebuilt, stuck)] == [[0] * 4] * 3
    with pytest.raises(sf.UsageError, match="a function that builds the pipeline"):
        next(iter(stuck))


def test_it_refuses_to_save_or_restore_a_position(files):
    loader = sf.dali(reading(files), ["frames", "labels"]) | sf.to_device("cpu")
    for attempt in (loader.state_dict, lambda: loader.load_state_dict(sf.source([1]).state_dict())):
        with pytest.raises(sf.UsageError, match="your own DALI pipeline"):
            attempt()


@pytest.mark.anyio
async def test_the_loop_runs_while_dali_waits():
    waiting, released = threading.Event(), threading.Event()

    def batches():
        waiting.set()
        yield np.full(4, released.wait(20))

    async with sf.dali(make_pipeline(lambda: [fn.external_source(batches())])).open() as loader:
        await asyncio.to_thread(waiting.wait, 20)
        released.set()
        assert [batch["frames"].tolist() async for batch in loader] == [[True] * 4]


def test_an_error_in_dali_reaches_the_consumer_with_the_stage():
    def broken():
        raise KeyError("no such sample")

    with pytest.raises(KeyError, match="In stage 'loader'"):
        list(sf.dali(make_pipeline(lambda: [fn.external_source(broken)]), name="loader"))


def test_mistakes_are_named(files):
    def two_readers():
        return make_pipeline(lambda: [fn.readers.file(files=files, name=name)[0] for name in "ab"])

    mistakes = {
        "has 2 outputs": lambda: sf.dali(reading(files)),
        r"one of \['files'\], not 'Reader'": lambda: sf.dali(reading(files), ["a", "b"], reader_name="Reader"),
        r"one of \['a', 'b'\], not None": lambda: sf.dali(two_readers, ["a", "b"]),
        "different names": lambda: sf.dali(reading(files), ["a", "a"]),
        "must return a DALI pipeline": lambda: sf.dali(lambda: 3),
        "not a str": lambda: sf.dali("videos"),
        "its own num_threads": lambda: sf.dali(reading(files), threads=2),
        "must come first": lambda: sf.source([1]) | sf.dali(reading(files)),
    }
    for message, make in mistakes.items():
        with pytest.raises(sf.UsageError, match=message):
            list(make())
    assert len(sf.dali(two_readers, ["a", "b"], reader_name="b")) == 3


def test_without_dali_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(sf.UsageError, match='the "dali" extra'):
        sf.dali(lambda frames: frames)


@pytest.mark.slow
def test_dali_is_imported_late_and_python_exits_cleanly_in_mid_epoch():
    script = """
import sys, streamflow as sf
assert "nvidia.dali" not in sys.modules
from nvidia.dali import fn, pipeline_def

@pipeline_def(batch_size=8, num_threads=1, device_id=None)
def noise():
    return fn.random.uniform(shape=(4, 128, 128, 3))

batches = iter(sf.dali(noise) | sf.map(lambda batch: batch["frames"]) | sf.dali(lambda frames: fn.flip(frames)))
print(tuple(next(batches).shape))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "(8, 4, 128, 128, 3)\n"), done.stderr
    assert "Traceback" not in done.stderr


@needs_gpu
def test_gpu_outputs_stay_right_while_later_batches_are_made(files):
    pipeline = make_pipeline(lambda: [fn.readers.file(files=files)[0].gpu()], device_id=torch.cuda.current_device())
    loader = sf.dali(pipeline)
    assert next(iter(loader))["frames"].is_cuda
    assert numbers(loader) == numbers(loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]


def test_a_pipeline_with_no_device_id_is_made_with_the_callers_gpu_current(monkeypatch):
    current, seen = threading.local(), []  # as in CUDA, each thread has its own, and a new thread's is 0
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "index", index))

    def make():
        seen.append(torch.cuda.current_device())
        return counting()

    torch.cuda.set_device(3)
    loader = sf.dali(make)
    for _ in range(2):  # an epoch that is left half read needs a new pipeline
        with loader:
            next(iter(loader))
    assert seen == [3, 3]
