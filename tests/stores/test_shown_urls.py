import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamflow.errors import VideoError, redact, shown_url
from streamflow.video.io.inputs import describe

SHOWN = {
    "rtsp://me:pw@cam:554/a": "rtsp://***@cam:554/a",
    "rtsp://me@cam/a": "rtsp://***@cam/a",
    "rtsp://me:p@s/s#w@cam/a": "rtsp://***@cam/a",
    "rtsp://me:12/34@cam/a": "rtsp://***@cam/a",
    "rtsp://me:two words@cam/a": "rtsp://***@cam/a",
    "rtsp://me:p?w@cam/a": "rtsp://***",
    "http://cam:81/a?loginuse=me&loginpas=p@s#s": "http://cam:81/a?***",
    "http://me:pw@[::1]:81/a b.mp4?pw=x@y": "http://***@[::1]:81/a b.mp4?***",
    "rtsp://cam/user=me&password=x&channel=1": "rtsp://cam/***",
    "rtsp://cam/stream;key=x": "rtsp://cam/stream;***",
    "http://relay/rtsp://me:pw@cam/a": "http://relay/rtsp://***@cam/a",
    "https://host/a.tar#0.mp4?sig=x": "https://host/a.tar#0.mp4?***",
}
PLAIN = ["hf://datasets/me/set@main/a.mp4", "s3://bucket/split=train/a&b.mp4", "http://host:81/a.mp4", "what?@a:b.mp4"]


@pytest.mark.parametrize(("url", "shown"), [*SHOWN.items(), *zip(PLAIN, PLAIN, strict=True)])
def test_a_url_is_shown_without_its_login_and_query(url, shown):
    assert shown_url(url) == shown_url(shown) == shown
    assert redact(f"'{url}' and {url}: it failed.\nWhy?") == f"'{shown}' and {shown}: it failed.\nWhy?"


SECRETS = st.text("XY7@/?#:;&% ", min_size=1, max_size=12)


@given(password=SECRETS, query=SECRETS)
def test_no_character_of_a_password_or_query_is_shown(password, query):
    for url in (f"rtsp://Z:{password}@cam/a", f"http://cam:81/a?Z={query}", f"http://Z:{password}@cam/a?Z={query}"):
        assert set("XYZ7").isdisjoint(shown_url(url))


def test_videos_that_differ_only_in_their_query_keep_distinct_names():
    one, two = (describe(f"https://me:pw@host/download?id=secret{number}") for number in (1, 2))
    assert one != two and "secret" not in one
    assert one == describe("https://me:new@host/download?id=secret1&X-Amz-Signature=new")
    assert pickle.loads(pickle.dumps(VideoError(one, "it failed."))).path == one == describe(one)
