import functools
import http.server
import os
import threading
from pathlib import Path

import pytest

from streamflow.bench.workloads.videos import Encoding, fetch, gather
from streamflow.errors import VideoError
from streamflow.video.io.inputs import identity
from streamflow.video.video import Video
from tests.footage import frame_numbers, make_video


@pytest.fixture
def server(tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path != "/short.mp4":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as listener:
        thread = threading.Thread(target=listener.serve_forever, args=(0.01,))
        thread.start()
        yield f"127.0.0.1:{listener.server_port}", asked
        listener.shutdown()
        thread.join()


def test_a_url_is_fetched_once_and_its_password_stays_out_of_the_report(tmp_path, server):
    host, asked = server
    video = make_video(tmp_path / "a.mp4")
    for _ in range(2):
        (source,), facts = gather([f"http://me:secret@{host}/a.mp4"], Encoding(), 1, tmp_path)
    assert Path(source.path).read_bytes() == video.read_bytes()
    assert asked == ["/a.mp4"]
    assert "secret" not in str(facts) + source.path


@pytest.mark.parametrize(("name", "cause"), [("gone.mp4", "404"), ("short.mp4", "1000 bytes short"), ("page.mp4", "")])
def test_a_bad_download_is_an_error_each_time(tmp_path, server, name, cause):
    host, asked = server
    (tmp_path / "page.mp4").write_text("<html>Sign in</html>")
    for _ in range(2):
        with pytest.raises(VideoError, match=f"{host}/{name}.*{cause}"):
            fetch(f"http://{host}/{name}")
    assert len(asked) == 2


def test_flags_trim_loop_scale_and_space_keyframes_and_the_report_states_them(tmp_path):
    encoding = Encoding(trim=(0.2, 0.6), length=1.0, scale=(192, 128), keyframes=5)
    (source,), facts = gather([str(make_video(tmp_path / "a.mp4"))], encoding, 1, tmp_path)
    with Video(source.path) as video:
        assert frame_numbers(video.read(range(len(video)))) == (list(range(5, 15)) * 3)[:25]
    assert source.keyframes == [0, 5, 10, 15, 20]
    assert facts["kinds"] == ["h264 192×128 at 25 fps"]
    assert "trimmed to 0.2–0.6 s" in facts["origin"]


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mjpeg"])
def test_every_codec_keeps_the_frames(tmp_path, codec):
    (source,), _ = gather([str(make_video(tmp_path / "a.mp4", 6))], Encoding(codec=codec), 1, tmp_path)
    with Video(source.path) as video:
        assert (source.codec, frame_numbers(video.read(range(len(video))))) == (codec, list(range(6)))


def test_h264_has_the_defaults_of_x264(tmp_path):
    (source,), _ = gather([str(make_video(tmp_path / "a.mp4"))], Encoding(codec="h264"), 1, tmp_path)
    settings = Path(source.path).read_bytes()
    assert all(word in settings for word in (b"crf=23.0", b"keyint=250", b"bframes=3", b"sliced_threads=0"))


def test_a_video_is_encoded_again_only_when_it_changes(tmp_path):
    def encoded():
        return identity(gather([str(tmp_path / "a.mp4")], Encoding(codec="h264"), 1, tmp_path)[0][0].path)

    make_video(tmp_path / "a.mp4", 5)
    first = encoded()
    assert encoded() == first
    make_video(tmp_path / "a.mp4", 9)
    assert encoded() != first


def test_copies_share_no_cached_index(tmp_path, videos):
    sources, facts = gather([str(videos)], Encoding(), 7, tmp_path)
    assert len({identity(source.path) for source in sources}) == facts["files"] == 7
    assert len({source.origin for source in sources}) == facts["videos"] == 3


def test_encoding_av1_as_root_leaves_no_real_time_priority(tmp_path):
    gather([str(make_video(tmp_path / "a.mp4", 6, codec="libsvtav1"))], Encoding(codec="av1"), 1, tmp_path)
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


def test_a_long_video_joins_the_footage_and_repeats_its_packets(tmp_path, monkeypatch):
    monkeypatch.setattr("streamflow.bench.workloads.videos._LONGEST_LAP_S", 0.5)
    paths = [str(make_video(tmp_path / f"{start}.mp4", 10, start=start)) for start in (0, 100)]
    (source,), _ = gather(paths, Encoding(length=1.0, scale=(96, 64), joined=True), 0, tmp_path)
    with Video(source.path) as video:
        assert frame_numbers(video[:]) == [*range(10), *range(100, 105)] * 2
    assert source.has_constant_rate
