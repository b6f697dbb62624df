import numpy as np

import streamflow as sf


def test_the_ball_rolls_the_way_that_its_label_says_and_no_file_is_replaced(tmp_path):
    (own := tmp_path / "left" / "2.mp4").parent.mkdir()
    own.write_bytes(b"mine")
    sf.sample_videos(tmp_path, count=3, frames=4)
    assert own.read_bytes() == b"mine"
    own.unlink()
    ways = {}
    for clip in sf.clips(tmp_path, 4) | sf.decode():
        first, last = (clip.frames[[0, 3]].min(axis=-1) > 135).sum(axis=1)
        ways[clip.label] = max((-6, 6), key=lambda shift: np.roll(first, shift) @ last)
    assert ways == {0: -6, 1: 6}
