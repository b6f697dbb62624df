import logging

import pytest

import streamflow as sf
from streamflow.video.io.remote.buckets import file_system
from streamflow.video.io.remote.session import RemoteSession
from tests.conftest import need_module
from tests.footage import frame_numbers, make_video
from tests.stores.hub import serving_hub
from tests.video.http_server import serving
from tests.video.kinds import PADDED

MANIFEST = b"path,label\na.mp4,7\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for number, name in enumerate(["train/cat/a.mp4", "train/dog/b c.mp4", "test/cat/d.mp4"]):
        make_video(tmp_path / "set" / name, 8, start=10 * number)
    with serving_hub(tmp_path / "set", monkeypatch) as hub:
        yield hub


def first_frames(source):
    return [frame_numbers(clip.frames)[0] for clip in source | sf.decode()]


def test_a_manifest_is_asked_for_with_its_login_and_tried_again():
    with serving(MANIFEST) as server:
        server.ranges, server.login, server.faults = False, b"me:s3cret", [503, "hang up"]
        url = server.url.replace("a b.mp4", "list.csv")
        assert [video.label for video in sf.clips(url.replace("//", "//me:s3cret@")).videos] == [7]
        assert server.requests == 3
        with pytest.raises(sf.UsageError, match=r"list\.csv.*HTTP 401") as caught:
            sf.clips(url.replace("//", "//who:wr0ng@") + "?pw=hush")
    assert not any(secret in str(caught.value) for secret in ("who", "wr0ng", "hush"))


def test_the_wait_of_a_rate_limit_is_sat_out_and_told(tmp_path, monkeypatch, caplog):
    waits = []
    monkeypatch.setattr(RemoteSession, "pause", lambda _, seconds: waits.append(seconds))
    with serving(make_video(tmp_path / "a.mp4", 5).read_bytes()) as server:
        server.faults = [(429, {"RateLimit": '"resolvers";r=0;t=280'})]
        assert len(sf.Video(server.url)) == 5
    assert 280 <= max(waits) < 285 and "HTTP 429" in caplog.text


def test_no_log_of_a_redirect_or_a_retry_shows_a_query(tmp_path, caplog):
    with serving(make_video(tmp_path / "a.mp4", 5).read_bytes()) as server, serving(b"") as front:
        front.usual_fault, server.faults = (302, {"Location": server.url + "?k=s3cret"}), [503]
        with caplog.at_level(logging.DEBUG):
            assert len(sf.Video(front.url + "?k=s3cret")) == 5
    assert "Redirecting" in caplog.text and "s3cret" not in caplog.text


def test_a_redirect_takes_the_proxy_of_its_own_host(tmp_path, monkeypatch):
    with serving(make_video(tmp_path / "a.mp4", 5).read_bytes()) as server, serving(b"") as proxy:
        proxy.usual_fault = 302, {"Location": server.url}
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", f"127.0.0.1:{server.server_port}")
        with RemoteSession().using():
            assert len(sf.Video(proxy.url)) == 5
    assert proxy.requests == 1
    assert {headers["Host"] for _, headers in server.seen} == {f"127.0.0.1:{server.server_port}"}


def test_the_hub_is_asked_once_for_each_file_and_its_indexes_are_kept(hub, cache):
    urls = [f"{hub.url}/train/cat/a.mp4", f"{hub.url}/train/dog/b c.mp4"]
    assert first_frames(sf.clips(urls, 2, sampling="uniform")) == [2, 12]
    assert (hub.calls["api"], hub.calls["resolve"]) == (1, 2)
    assert len(list(cache.glob("index/*/*"))) == 2
    with pytest.raises(sf.VideoError, match=r"hf://datasets/me/set/none\.mp4: .*404"):
        sf.Video(f"{hub.url}/none.mp4")


def test_a_signed_url_is_used_until_it_fails(hub):
    make_video(hub.folder / "long.mp4", 400, options=PADDED)
    sf.Video(f"{hub.url}/long.mp4").close()
    hub.calls.clear()
    with sf.Video(f"{hub.url}/long.mp4") as video:
        assert frame_numbers(video.read([300])) == [300] and hub.calls["resolve"] == 1
        hub.signature += 1
        assert [frame_numbers(video.read([number])) for number in (150, 10)] == [[150], [10]]
    assert hub.calls["resolve"] == 2


def test_a_file_that_is_replaced_on_the_hub_is_read_anew(hub):
    source = sf.clips(f"{hub.url}/test", 8)
    assert first_frames(source) == [20]
    make_video(hub.folder / "test/cat/d.mp4", 16, start=50)
    assert first_frames(source) == [50, 58]


def test_ranks_notice_a_replaced_file_from_one_listing(hub):
    content = (hub.folder / "test/cat/d.mp4").read_bytes()
    for number in range(63):
        (hub.folder / f"test/cat/{number}.mp4").write_bytes(content)
    source = sf.clips(f"{hub.url}/test/cat", 8, shard=(0, 2))
    assert len(source) == 32
    make_video(hub.folder / "test/cat/d.mp4", 24)
    hub.calls.clear()
    source.set_epoch(1)
    assert len(source) == 33 and hub.calls["resolve"] == 1 and hub.calls["api"] <= 2


def test_a_remote_glob_lists_only_the_levels_that_it_names(hub):
    make_video(hub.folder / "train/cat/deeper/e.mp4", 2)
    source = sf.clips(f"{hub.url}/tr*/*/*.mp4", 8)
    assert sorted(hub.listed) == ["", "train", "train/cat", "train/dog"]
    assert first_frames(source) == [0, 10]
    assert len(sf.clips(f"{hub.url}/train/**/*.mp4").videos) == 3


def test_s3_has_a_connection_for_each_fetching_thread_and_keeps_the_users_settings(tmp_path, monkeypatch):
    need_module("s3fs")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serving(b"") as server:
        settings = {"key": "a", "secret": "b", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        settings |= {"client_kwargs": {"region_name": "eu-west-1"}, "config_kwargs": {"read_timeout": 77}}
        monkeypatch.setitem(need_module("fsspec").config.conf, "s3", settings)
        config = file_system("s3://videos/a.mp4")[0].s3.meta.config
    assert config.max_pool_connections >= 32 and config.read_timeout == 77
