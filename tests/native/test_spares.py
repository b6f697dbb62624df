from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from streamflow.video.decode import native, pyav
from streamflow.video.decode.reader import Reader
from tests.footage import make_video
from tests.native.reading import read


@pytest.mark.parametrize(("room", "decoders"), [(3, 3), (2, 3), (1, 9)])
def test_a_thread_keeps_decoders_of_other_settings_as_far_as_there_is_room(room, decoders, tmp_path, monkeypatch):
    paths = [make_video(tmp_path / f"{width}.mp4", 14, size=(64, width)) for width in (64, 96, 128)]
    made, plain = [], native._new_decoder
    monkeypatch.setattr(native, "_new_decoder", lambda *all: made.append(all) or plain(*all))
    monkeypatch.setattr(pyav, "_SPARE_PIXELS", room * pyav._LEAST_PIXELS)

    def frames(path):
        with Reader(path) as reader:
            return read(reader, [3, 13], (32, 32))

    with ThreadPoolExecutor(1) as thread:  # a new one has no spares
        results = list(thread.map(frames, paths * 3))
    assert len(made) == decoders
    assert np.array_equal(results[:3] * 3, results)
