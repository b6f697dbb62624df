"""`write` to a real RTSP and RTMP server."""

import asyncio
import itertools
import logging
import socket

import av
import numpy as np
import psutil
import pytest

import streamflow as sf
from benchmarks.kit.cameras import RtspServer, free_port
from streamflow.video.write import streams
from tests.conftest import need_program
from tests.live.watching import number_of, read, read_until, until
from tests.samples.media import make_talkie

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]

USERS = [
    {"user": "me", "pass": "secret", "permissions": [{"action": "publish"}]},
    {"user": "any", "permissions": [{"action": "read"}]},
]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_MAX_BACKOFF_S", 0.2)
    port = free_port()
    settings = {"rtmp": True, "rtmpAddress": f"127.0.0.1:{port}", "authInternalUsers": USERS}
    with RtspServer(need_program("mediamtx"), tmp_path, **settings) as running:
        running.targets = {
            "rtsp": running.url("out/{camera}").replace("://", "://me:secret@"),
            "rtmp": f"rtmp://127.0.0.1:{port}/out/{{camera}}?user=me&pass=secret",
        }
        yield running


def viewer(server, path):
    return sf.live(server.url(path), when_full="block", buffer=500, max_backoff_s=0.2) | sf.decode()


async def drain(pipeline):
    async with pipeline.open() as clips:
        async for _ in clips:
            pass


def unwritten(pipeline):
    return pipeline.stats()["write"].tallies["unwritten_frames"]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["rtsp", "rtmp"])
async def test_a_viewer_gets_the_frames_at_their_times_also_after_the_server_was_killed(server, video, scheme, caplog):
    caplog.set_level(logging.DEBUG, "streamflow")
    uneven = sf.filter(lambda clip: clip.indices[0] % 3 != 1)
    source = sf.live({"door": video}, loop=True, when_full="block") | sf.decode() | uneven
    writing = source | sf.write(server.targets[scheme])
    sending = asyncio.ensure_future(drain(writing))
    try:
        async with viewer(server, "out/door").open() as clips:
            before = await read(clips, 40)  # the file starts over meanwhile, and the stream goes on
            assert not any(clip.first for clip in before[1:]) and unwritten(writing) == 0
            commands = [each.as_dict(["cmdline"])["cmdline"] for each in psutil.Process().children()]
            assert "write.sending" in str(commands) and "secret" not in str(commands)
            server.kill()
            await until(lambda: unwritten(writing) > 3)
            await asyncio.to_thread(server.start)
            await read_until(clips, lambda clip: clip.first)
            after = await read(clips, 5)
    finally:
        sending.cancel()
        await asyncio.wait([sending])
    for one, other in [*itertools.pairwise(before[1:]), *itertools.pairwise(after)]:
        if (frames := number_of(other) - number_of(one)) > 0:
            assert frames == 1 + (number_of(one) % 3 == 0)
            assert other.times[0] - one.times[0] == pytest.approx(frames / 25, abs=0.002)
    lost = [record for record in caplog.records if "are lost" in record.message]
    assert [record.levelname for record in lost].count("WARNING") == 1 and "secret" not in caplog.text


@pytest.mark.slow
async def test_recordings_are_sent_one_after_another_in_real_time(server, video):
    writing = sf.clips([video] * 50, 25) | sf.decode() | sf.write(server.targets["rtsp"])
    sending = asyncio.ensure_future(drain(writing))
    try:
        async with viewer(server, "out/walk").open() as clips:
            seen = await read(clips, 55)
    finally:
        sending.cancel()
        await asyncio.wait([sending])
    assert set(np.diff([number_of(clip) for clip in seen]) % 50) == {1}
    assert np.diff([clip.times[0] for clip in seen[1:]]) == pytest.approx(0.04, abs=0.002)


@pytest.mark.slow
def test_a_refused_password_is_logged_without_it_and_every_frame_is_counted(server, video, caplog, capfd):
    target = server.targets["rtsp"].replace("secret", "mistaken")
    writing = sf.clips(video, 5, sampling="spaced") | sf.decode() | sf.write(target)
    assert len(list(writing)) == 1 and unwritten(writing) == 5
    assert "out/walk are lost" in caplog.text and "401" in caplog.text
    assert "mistaken" not in caplog.text + writing.explain() + str(writing.stats()) + "".join(capfd.readouterr())


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["rtsp", "rtmp"])
async def test_a_server_that_never_answers_holds_up_neither_the_frames_nor_the_end(video, scheme, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(30)
        url = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/out/door"
        writing = sf.live(video, loop=True, when_full="block") | sf.decode() | sf.write(url)
        async with writing.open() as clips:
            connection, _ = await asyncio.to_thread(silent.accept)
            await read(clips, 15)
            assert not caplog.messages  # these came while it still waited for the answer
        connection.close()
    assert unwritten(writing) >= 15 and "are lost" in caplog.text


def test_two_cameras_cannot_share_one_url(video):
    with socket.socket() as closed, pytest.raises(sf.UsageError, match=r"would both be sent to rtsp://.*127.0.0.1"):
        closed.bind(("127.0.0.1", 0))
        url = f"rtsp://me:secret@127.0.0.1:{closed.getsockname()[1]}/out"
        list(sf.live({"a": video, "b": video}) | sf.decode() | sf.write(url))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["rtsp", "rtmp"])
async def test_a_viewer_hears_the_sound(server, tmp_path, scheme):
    talkie = make_talkie(tmp_path / "talkie.mp4")
    writing = sf.clips([talkie] * 30, 25) | sf.decode(audio=48000) | sf.write(server.targets[scheme])

    def listen():
        with av.open(server.url("out/talkie"), options={"rtsp_transport": "tcp"}, timeout=60) as stream:
            frames = itertools.islice(stream.decode(audio=0), 100)  # two seconds, so two beeps
            return max(frame.to_ndarray().max() for frame in frames)

    sending = asyncio.ensure_future(drain(writing))
    try:
        async with viewer(server, "out/talkie").open() as clips:
            await read(clips, 1)
        assert await asyncio.to_thread(listen) == pytest.approx(0.6, abs=0.1)
    finally:
        sending.cancel()
        await asyncio.wait([sending])
