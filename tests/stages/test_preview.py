import io

import av
import numpy as np
import pytest
import torch

from streamflow.errors import UsageError
from streamflow.items import Batch
from streamflow.monitor.preview import preview
from streamflow.video.video import Video
from tests.footage import draw_frame, frame_numbers

FRAMES = np.array([[draw_frame(100 * clip + step) for step in range(5)] for clip in range(3)])


def batch_of(frames=FRAMES, **changes):
    steps = np.tile(np.arange(5), (3, 1))
    paths = ["v/a.mp4", "v/café.mp4", "rtsp://me:secret@camera"]
    batch = Batch(frames, steps / 10, steps, steps >= 0, paths, np.arange(3), np.array([1, 0, 1]), np.ones(3, bool))
    return batch.replace(**changes)


def place_of(frame, image):
    """Return the top and left of `frame` in `image`, or None."""
    for top, left in np.argwhere((image == frame[-1, -1]).all(axis=2)) - np.array(frame.shape[:2]) + 1:
        if np.array_equal(image[top : top + frame.shape[0], left : left + frame.shape[1]], frame):
            return int(top), int(left)
    return None


def test_the_grid_has_a_row_for_each_clip_with_frames_spread_over_it():
    image = preview(batch_of(), max_clips=2, max_frames=3).image
    places = np.array([[place_of(frame, image) for frame in clip[::2]] for clip in FRAMES[:2]])
    assert (np.diff(places, axis=0)[..., 0] > 0).all() and (np.diff(places, axis=1)[..., 1] > 0).all()
    assert place_of(FRAMES[0, 1], image) is None and place_of(FRAMES[2, 0], image) is None


def test_layout_library_number_type_and_channel_order_make_no_difference():
    expected = preview(batch_of()).image
    for grid in (
        preview(batch_of(FRAMES.transpose(1, 4, 0, 2, 3), layout="TCBHW").to("cpu")),
        preview(batch_of(torch.tensor(FRAMES / 255, requires_grad=True))),
        preview(batch_of(torch.tensor(FRAMES, dtype=torch.bfloat16))),
        preview(batch_of(FRAMES[..., ::-1]), color="bgr"),
    ):
        assert np.array_equal(grid.image, expected)


def test_normalised_gray_frames_are_stretched_and_shrunk():
    gray = (FRAMES[..., :1] / 255 - 0.45) / 0.225
    gray[0, 0, 0, 0] = np.nan
    top, left = place_of(FRAMES[0, 4], preview(FRAMES).image)
    tile = preview(gray).image[top : top + 64, left : left + 96]
    assert frame_numbers([tile]) == [4] and (tile.min(), tile.max()) == (0, 255)
    assert preview(gray, height=32).image.shape[0] == preview(gray).image.shape[0] - 3 * 32


def test_padding_is_crossed_out_and_the_batch_is_left_alone():
    batch = batch_of(FRAMES.copy())
    batch.valid[1, 4] = False
    image = preview(batch).image
    assert place_of(FRAMES[1, 3], image) and not place_of(FRAMES[1, 4], image)
    assert np.array_equal(batch.frames, FRAMES)


def test_captions_show_class_names_and_no_password():
    named = preview(batch_of(), classes=["cat", "dog"]).image
    assert not np.array_equal(named, preview(batch_of()).image)
    same = batch_of(labels=["dog", "cat", "dog"], paths=["a.mp4", "café.mp4", "rtsp://me:other@camera"])
    assert np.array_equal(named, preview(same).image)


def test_a_png_holds_the_grid_that_a_notebook_shows(tmp_path):
    grid = preview(next(batch_of().clips()), tmp_path / "a.PNG")
    assert (tmp_path / "a.PNG").read_bytes() == grid._repr_png_()
    with av.open(io.BytesIO(grid._repr_png_())) as png:
        assert np.array_equal(next(png.decode()).to_ndarray(format="rgb24"), grid.image)


def test_an_mp4_plays_every_frame_at_the_clips_pace(tmp_path):
    grid = preview(batch_of(), tmp_path / "a.mp4", max_frames=2)
    top, left = place_of(FRAMES[0, 0], grid.image)
    with Video(tmp_path / "a.mp4") as video:
        assert video.rate == 10
        assert frame_numbers(video.read(range(len(video)))[:, top : top + 64, left : left + 96]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FRAMES, "a.gif"), r"\.png or \.mp4"),
        ((iter([FRAMES]),), "takes one batch"),
        ((FRAMES.transpose(0, 4, 1, 2, 3),), r"not \[3, 3, 5, 64, 96\]"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        preview(*arguments)
