"""No part of a camera's login or query is in its name, and cameras that differ only there can be told apart."""

import os
import subprocess
import sys

import pytest

import streamflow as sf
from streamflow.video.live.address import parse_address

TWINS = [
    *(f"rtsp://127.0.0.1/a?channel={channel}&pw=hunter2" for channel in (1, 2)),
    *(f"rtsp://{login}@127.0.0.1/b" for login in ("me:hunter2", "me:hunter3", "you:hunter2")),
]


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://admin:hunter2@127.0.0.1/a",
        "rtsp://admin:a@b/c hunter2#@127.0.0.1/a",
        "rtsp://admin:hunter2?x@127.0.0.1/a",
        "http://hunter2@127.0.0.1/a",
        "http://127.0.0.1/a?loginuse=admin&loginpas=hunter2",
        "http://127.0.0.1/a?pw=x@hunter2",
        "http://127.0.0.1:81/a?hunter2",
        "rtsp://127.0.0.1/user=admin_password=hunter2_channel=1.sdp",
        "rtsp://127.0.0.1/user=admin&password=hunter2&channel=1.sdp",
        "rtmp://127.0.0.1/live/hunter2",
    ],
)
def test_a_name_made_from_a_url_holds_no_secret(url):
    for cameras, by_name in ((sf.live(url), True), (sf.live({url: url}), False)):
        [name] = cameras.status()
        assert "hunter2" not in name and "admin" not in name
        cameras.remove(name if by_name else url)
        assert not cameras.status()


def test_a_camera_with_only_a_login_is_named_by_the_rest():
    assert list(sf.live("rtsp://me:hunter2@127.0.0.1:554/a").status()) == ["rtsp://127.0.0.1:554/a"]


def test_twins_can_be_added_and_removed_one_by_one():
    cameras = sf.live()
    for url in TWINS:
        cameras.add(url, url)
    with pytest.raises(sf.UsageError, match="already"):
        cameras.add(TWINS[0], TWINS[0])
    names = list(cameras.status())
    for url in reversed(TWINS):
        cameras.remove(url)
        names.pop()
        assert list(cameras.status()) == names


@pytest.mark.slow
def test_their_names_are_the_same_in_every_run_and_depend_on_a_private_key(tmp_path):
    def names(urls, home):
        program = "import sys, streamflow as sf; print(*sf.live(sys.argv[1:]).status())"
        environment = os.environ | {"XDG_STATE_HOME": str(tmp_path / home)}
        output = subprocess.check_output(
            [sys.executable, "-c", program, *urls], env=environment, text=True, timeout=100
        )
        return dict(zip(urls, output.split(), strict=True))

    own = names(TWINS, "own")
    assert names(TWINS[::-1], "own") == own and "hunter" not in str(own.values())
    assert not {*own.values()} & {*names(TWINS, "guesser").values()}
    assert (tmp_path / "own/streamflow/naming-key").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("me:a#b@127.0.0.1/x", "me:a%23b@127.0.0.1/x"),
        ("me:12#b@c@127.0.0.1:554/x?to=a@b", "me:12%23b%40c@127.0.0.1:554/x?to=a@b"),
        ("me:a/b?c@[::1]/x", "me:a%2Fb%3Fc@[::1]/x"),
        ("me:a%23b@127.0.0.1/x", None),
        ("127.0.0.1:554/x@y?z=a@b", None),
    ],
)
def test_a_password_is_escaped_where_ffmpeg_would_cut_it(written, sent):
    assert parse_address(f"rtsp://{written}").target == f"rtsp://{sent or written}"
