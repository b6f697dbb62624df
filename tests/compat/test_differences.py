"""What the look-alikes refuse, where they differ on purpose, and that they work in a DataLoader."""

import importlib.metadata
import json

import numpy as np
import pytest
import torch

import streamflow as sf
from streamflow import compat
from streamflow.compat import decord
from streamflow.compat.torchcodec import VideoDecoder
from tests.footage import frame_numbers, make_video


class Frames(torch.utils.data.Dataset):
    """Holds readers that the parent has used already."""

    def __init__(self, path):
        self.decoder, self.reader = VideoDecoder(path, dimension_order="NHWC"), decord.VideoReader(path, width=64)
        self[0]

    def __len__(self):
        return len(self.decoder)

    def __getitem__(self, number):
        return self.decoder[number], self.reader[number].asnumpy()


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_open_readers_work_in_a_dataloaders_workers(files, start):
    loader = torch.utils.data.DataLoader(
        Frames(files["plain.mp4"]), 10, num_workers=2, multiprocessing_context=start, timeout=100
    )
    for column in zip(*loader, strict=True):
        assert frame_numbers(torch.cat(column)) == list(range(40))


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda path: VideoDecoder(path, device="cuda"), "decodes on the CPU"),
        (lambda path: VideoDecoder(path, custom_frame_mappings=json.dumps({"frames": [{"pts": 0}]})), "other frames"),
        (lambda path: decord.VideoReader(path, decord.gpu(0)), "decodes on the CPU"),
        (lambda path: decord.VideoReader(path, fault_tol=3), "fault_tol"),
        (lambda _: decord.bridge.set_bridge("mxnet"), "'native', 'torch'"),
    ],
)
def test_what_cannot_be_done_is_refused(files, attempt, cause):
    with pytest.raises(sf.UsageError, match=cause):
        attempt(files["plain.mp4"])


def test_seeking_is_always_exact_and_a_bare_stream_reads(files, tmp_path):
    approximate = VideoDecoder(files["variable.mp4"], seek_mode="approximate", dimension_order="NHWC")
    assert frame_numbers(approximate[::-13]) == [39, 26, 13, 0]
    reader = decord.VideoReader(make_video(tmp_path / "bare.h264", 30))
    reader.seek(17)
    with decord.bridge.use_torch():
        assert frame_numbers(reader.next()[None]) == [17]
    assert frame_numbers(reader.next().asnumpy()[None]) == [18]


def test_a_host_of_an_unknown_release_is_named_and_left_alone(monkeypatch):
    def version(name):
        if name != "datasets":
            raise importlib.metadata.PackageNotFoundError(name)
        return "3.6.0"

    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.warns(RuntimeWarning, match=r"datasets 3\.6\.0 keeps its own video reader.*datasets>=4\.0,<6"):
        assert compat.enable() == []
    for host, cause in {"datasets": "keeps its own", "transformers": "not installed", "vllm": "one of"}.items():
        with pytest.raises(sf.UsageError, match=cause):
            compat.enable(host)


def test_a_transport_stream_and_uneven_b_frames_give_true_frames_and_durations(tmp_path):
    stream = make_video(tmp_path / "a.ts", 40, ticks=np.arange(40) + 250)
    assert frame_numbers(VideoDecoder(stream, dimension_order="NHWC").get_frames_at([20, 3]).data) == [20, 3]
    assert frame_numbers(decord.VideoReader(stream, width=80).get_batch([3, 20]).asnumpy()) == [3, 20]
    lengths = [3, 2, 30, 1, 4] * 2
    uneven = VideoDecoder(make_video(tmp_path / "a.mp4", 11, rate=100, ticks=np.cumsum([0, *lengths])))
    assert (uneven.get_frames_in_range(0, 10).duration_seconds * 100).tolist() == pytest.approx(lengths)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"filters": ["blur_it"]}, "blur_it"),
        ({"filters": "hflip"}, "a list"),
        ({"filters": ["select=0"]}, "each frame"),
    ],
)
def test_filters_that_cannot_work_are_refused(files, options, cause):
    with sf.Video(files["plain.mp4"]) as video, pytest.raises(sf.UsageError, match=cause):
        video.read([0], **options)
