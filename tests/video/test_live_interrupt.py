import socket
import time

import av
import av.container.core
import pytest

from streamflow.video.live.network.interrupt import Interrupter


@pytest.mark.skipif(av.__version__ < "17", reason="a wait ends at its own time-out before PyAV 17")
def test_a_stop_ends_an_open_that_waits_for_a_silent_server():
    stop, deadline = Interrupter(), time.monotonic() + 100
    stop.set()
    with socket.create_server(("127.0.0.1", 0)) as server, stop.watched(), pytest.raises(av.ExitError):
        av.open(f"http://127.0.0.1:{server.getsockname()[1]}/", timeout=100)
    assert time.monotonic() < deadline


def test_a_pyav_that_the_patch_was_not_made_for_is_left_alone(monkeypatch):
    monkeypatch.setattr(av, "__version__", "20.0.0")
    with Interrupter().watched():
        assert vars(av.container.core)["time"] is time
