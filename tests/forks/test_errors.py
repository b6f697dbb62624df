"""An error's traceback holds the locals of our functions. A child that collects it must free nothing with threads."""

import gc
import os

import numpy as np
import pytest

import streamflow as sf
from streamflow.video.prepare.dataset import prepare_videos
from tests.conftest import need_module
from tests.footage import make_video
from tests.forks.children import in_child, needs_fork

pytestmark = [needs_fork, pytest.mark.usefixtures("no_leaks")]
needs_full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")


def assert_a_child_can_collect_the_error(fail, match):
    gc.disable()
    try:
        with pytest.raises(Exception, match=match) as caught:
            fail()
        caught.value.cycle = caught.value
        del caught
        in_child(gc.collect)
    finally:
        gc.enable()


@needs_full_disk
def test_of_preparing_a_video(tmp_path):
    source = str(make_video(tmp_path / "a.mp4"))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.a.mp4.part").symlink_to("/dev/full")
    assert_a_child_can_collect_the_error(lambda: prepare_videos([source], tmp_path / "out", workers=2), "No space left")


def test_of_writing_a_video(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left")

    monkeypatch.setattr("streamflow.video.write.encoder.EncodedFrame", full_disk)
    clips = sf.clips([make_video(tmp_path / "a.mp4", size=(256, 256))], 8) | sf.decode()
    assert_a_child_can_collect_the_error(lambda: list(clips | sf.write(tmp_path / "b.mp4")), "No space left")


@needs_full_disk
def test_of_saving_a_preview(tmp_path):
    (batch,) = sf.source([sf.Clip(np.zeros((4, 256, 256, 3), np.uint8))]) | sf.batch(1)
    (tmp_path / "a.mp4").symlink_to("/dev/full")
    assert_a_child_can_collect_the_error(lambda: sf.preview(batch, tmp_path / "a.mp4"), "No space left")


def test_of_a_camera(tmp_path, monkeypatch):
    monkeypatch.setattr("streamflow.video.live.pictures.LiveFrame", lambda *_: 1 / 0)
    path = make_video(tmp_path / "a.mp4")
    assert_a_child_can_collect_the_error(lambda: list(sf.live({"door": path}, threads=2)), "ZeroDivisionError")


@pytest.mark.parametrize(("crop", "match"), [((6, 6), "In stage 'dali'"), ((2, 2), "must hold the 2 frames")])
def test_of_a_dali_graph(crop, match):
    dali = need_module("nvidia.dali")
    batches = sf.source([sf.Clip(np.zeros((2, 4, 4, 3), np.uint8))]) | sf.batch(1)
    assert_a_child_can_collect_the_error(
        lambda: list(batches | sf.dali(lambda frames: dali.fn.crop(frames, crop=crop)[0])), match
    )


@pytest.mark.parametrize(
    ("options", "match"),
    [({}, "In stage 'dali'"), ({"outputs": ["a", "b"]}, "1 outputs"), ({"reader_name": "other"}, "reader_name")],
)
def test_of_a_dali_source(options, match, tmp_path):
    dali = need_module("nvidia.dali")
    (tmp_path / "a").write_bytes(b"no picture")

    def build():
        with dali.Pipeline(batch_size=1, num_threads=2, device_id=None) as pipeline:
            files, _ = dali.fn.readers.file(files=[str(tmp_path / "a")], name="files")
            pipeline.set_outputs(dali.fn.decoders.image(files))
        return pipeline

    assert_a_child_can_collect_the_error(lambda: list(sf.dali(build, **options)), match)
