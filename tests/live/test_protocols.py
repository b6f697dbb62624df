"""Cameras that speak something other than RTSP, or speak HTTP loosely."""

import contextlib
import ctypes.util
import functools
import http.server
import itertools
import select
import socket
import socketserver
import ssl
import subprocess
import threading
import time

import av
import pytest

import streamflow as sf
from benchmarks.kit.cameras import Publisher, RtspServer, free_port
from tests.conftest import missing, need_program
from tests.footage import make_video
from tests.live.sounding import packets_in
from tests.live.watching import number_of, read, read_all, seconds_to_stop, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]

LIKE_A_CAMERA = {"rate": 50, "gop": 10, "options": {"bf": "0", "x264-params": "repeat-headers=1"}}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("camera") / "a.mp4", 50, **LIKE_A_CAMERA)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return packets_in("video", make_video(tmp_path_factory.mktemp("camera") / "a.avi", 50, codec="mjpeg"))


async def take(url, count, **options):
    """Check that so many frames come in a row."""
    pipeline = sf.live({"a": url}, when_full="block", max_backoff_s=0.3, **options) | sf.decode()
    async with pipeline.open() as clips:
        seen = await read(clips, count)
    numbers = list(map(number_of, seen))
    assert numbers == [(numbers[0] + at) % 50 for at in range(count)]
    return seen


@contextlib.contextmanager
def serving(handler, certificate=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # readers hang up
        if certificate:
            (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*certificate)
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https://localhost' if certificate else 'http://127.0.0.1'}:{server.server_port}"
        finally:
            server.shutdown()


def answering(answer):
    """`answer()` gives the pieces of a response, as they are sent."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            for piece in answer():
                self.wfile.write(piece)
                time.sleep(0.01)

    return serving(Handler)


@pytest.mark.parametrize("states_length", [True, False])
async def test_a_snapshot_url_is_asked_again_and_again(pictures, states_length):
    turns = itertools.cycle(pictures)

    def answer():
        length = b"Content-Length: %d\r\n" % len(picture := next(turns))
        yield b"HTTP/1.0 200 OK\r\nContent-Type: image/jpeg\r\n%b\r\n%b" % (length * states_length, picture)

    with answering(answer) as url:
        async with (sf.live(f"{url}/a.jpg", fps=50, when_full="block") | sf.decode()).open() as clips:
            seen = await read(clips, 12)
    assert [clip.first for clip in seen] == [True] + [False] * 11 and len(set(map(number_of, seen))) == 12


@pytest.mark.parametrize(
    "part",
    [b"Content-Type: image/jpeg\r\n\r\n%b\r\n--edge\r\n", b"--edge\r\n\r\n%b\r\n", b"%b"],
    ids=["boundary last", "no type", "bare"],
)
async def test_mjpeg_as_small_boards_send_it(pictures, part):
    def answer():
        yield b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=edge\r\n\r\n"
        yield from (part % picture for picture in itertools.cycle(pictures))

    with answering(answer) as url:
        await take(f"{url}/stream", 20)


async def test_an_endless_mp4_is_connected_to_again_when_its_relay_ends_the_response(tmp_path):
    fragments = {"movflags": "frag_keyframe+empty_moov+default_base_moof+skip_trailer"}
    data = make_video(tmp_path / "a.mp4", 50, container_options=fragments, **LIKE_A_CAMERA).read_bytes()
    head = b"HTTP/1.1 200 OK\r\nContent-Type: video/mp4\r\nTransfer-Encoding: chunked\r\n\r\n"
    with answering(lambda: [head, b"%x\r\n%b\r\n" % (len(data), data), b"0\r\n\r\n"]) as url:
        assert (await take(f"{url}/stream.mp4", 60))[50].first


@pytest.fixture
def secure_site(tmp_path):
    (folder := tmp_path / "trusted").mkdir()
    key, certificate, openssl = tmp_path / "key.pem", folder / "certificate.pem", need_program("openssl")
    request = [
        "req",
        "-x509",
        "-nodes",
        "-newkey",
        "rsa:2048",
        "-subj",
        "/CN=localhost",
        "-addext",
        "subjectAltName=DNS:localhost",
    ]
    subprocess.run([openssl, *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    subprocess.run([openssl, "rehash", folder], check=True)
    make_video(tmp_path / "a.m3u8", 30, container_options={"hls_time": "0.2", "hls_list_size": "0"}, **LIKE_A_CAMERA)

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with serving(functools.partial(Files, directory=tmp_path), (certificate, key)) as url:
        yield url, certificate


@pytest.mark.slow
@pytest.mark.parametrize("through", ["ca_file", "folder"])
async def test_every_piece_of_a_secure_playlist_comes_from_a_server_that_is_trusted(secure_site, through, monkeypatch):
    url, certificate = secure_site
    async with (wary := sf.live({"a": f"{url}/a.m3u8"})).open():
        await until(lambda: wary.status()["a"].error)
        assert "certificate" in wary.status()["a"].error and not wary.status()["a"].received
    if through == "folder":
        monkeypatch.setenv("SSL_CERT_DIR", str(certificate.parent))
    options = {"ca_file": certificate} if through == "ca_file" else None
    async with (sf.live(f"{url}/a.m3u8", when_full="block", options=options) | sf.decode()).open() as clips:
        assert list(map(number_of, await read_all(clips))) == list(range(30))


@pytest.fixture
def relay(tmp_path, video):
    """An RTSP server with a camera, which it also gives out over RTMP and SRT."""
    ports = {"rtmp": free_port(), "srt": free_port()}
    settings = dict.fromkeys(ports, True) | {f"{kind}Address": f"127.0.0.1:{port}" for kind, port in ports.items()}
    paths = {"all_others": {}, "locked": {"srtReadPassphrase": "hunter2hunter2"}}
    with (
        RtspServer(need_program("mediamtx"), tmp_path, paths=paths, **settings) as server,
        Publisher(server.url("a"), video, rate=50),
        Publisher(server.url("locked"), video, rate=50),
    ):
        yield ports


@pytest.mark.slow
async def test_rtmp(relay):
    await take(f"rtmp://127.0.0.1:{relay['rtmp']}/a", 20)


@pytest.mark.slow
async def test_srt_with_and_without_a_passphrase(relay):
    if not any(map(ctypes.util.find_library, ("srt", "srt-gnutls", "srt-openssl"))):
        missing("libsrt")
    url = f"srt://127.0.0.1:{relay['srt']}?streamid="
    await take(f"{url}#!::m=request,r=a", 20)
    await take(f"{url}read:locked&passphrase=hunter2hunter2&latency=200000", 5)
    async with (wrong := sf.live(f"{url}read:locked&passphrase=hunter2hunter3")).open():
        await until(lambda: all(each.error for each in wrong.status().values()))
        assert "hunter" not in str(wrong.status())
    silent = sf.live({"a": f"srt://127.0.0.1:{free_port()}"}, connect_timeout_s=100)
    assert await seconds_to_stop(silent, lambda: silent.status()["a"].state == "connecting") < 30
    with pytest.raises(sf.UsageError, match="only streamid"):
        sf.live(f"{url}a&mode=listener")


class RefusesSound(socketserver.BaseRequestHandler):
    """Passes RTSP on, but names a track that the server lacks in place of the sound."""

    def handle(self):
        with socket.create_connection(self.server.upstream, 30) as upstream, contextlib.suppress(OSError):
            while ready := select.select([self.request, upstream], [], [], 30)[0]:
                if not (data := ready[0].recv(65536)):
                    break
                self.server.has_refused |= b"trackID=1 RTSP" in data
                (self.request if ready[0] is upstream else upstream).sendall(
                    data.replace(b"trackID=1 RTSP", b"trackID=9 RTSP")
                )


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["silent", "refused"])
async def test_a_camera_that_offers_sound_and_gives_none_still_gives_pictures_and_is_recorded(video, tmp_path, fault):
    def publish():
        with av.open(
            server.url("a"), "w", "rtsp", container_options={"rtsp_transport": "tcp", "max_interleave_delta": "1"}
        ) as output:
            send_round_and_round(video, output, done, with_mute_sound=True)

    done = threading.Event()
    with (
        RtspServer(need_program("mediamtx"), tmp_path) as server,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), RefusesSound) as relay,
    ):
        relay.upstream, relay.has_refused = ("127.0.0.1", server.port), False
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        (publisher := threading.Thread(target=publish)).start()
        url = f"rtsp://127.0.0.1:{server.port if fault == 'silent' else relay.server_address[1]}/a"
        try:
            await take(url, 5)
            assert relay.has_refused == (fault == "refused")
            async with sf.live({"a": url}).record(tmp_path / "{camera}/{time}.mp4"):
                await until(lambda: any(tmp_path.glob("a/*.mp4")))
                assert packets_in("video", *tmp_path.glob("a/*.mp4"))
        finally:
            done.set(), publisher.join(), relay.shutdown()


def send_round_and_round(video, output, done, *, with_mute_sound=False):
    with av.open(video) as file:
        stream, ticks = output.add_stream_from_template(file.streams[0]), itertools.count()
        if with_mute_sound:
            output.add_stream("pcm_mulaw", 8000, layout="mono")
        while not done.is_set():
            for packet in (each for each in file.demux() if each.size and not done.wait(0.02)):
                packet.pts = packet.dts = round(next(ticks) / 50 / packet.time_base)
                packet.stream = stream
                output.mux(packet)
            file.seek(0)


async def test_udp(video):
    port, done = free_port(), threading.Event()

    def send():
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            wire = type("Wire", (), {"write": lambda _, data: sender.sendto(data, ("127.0.0.1", port))})()
            with av.open(wire, "w", "mpegts", buffer_size=1316) as output:
                send_round_and_round(video, output, done)

    (thread := threading.Thread(target=send)).start()
    try:
        await take(f"udp://127.0.0.1:{port}", 20)
    finally:
        done.set()
        thread.join()


def test_an_unknown_option_is_refused_and_those_of_every_layer_are_not(short):
    known = (
        "rtsp_transport",
        "ca_file",
        "headers",
        "video_size",
        "fflags",
        "live_start_index",
        "rtmp_live",
        "fifo_size",
    )
    cameras = sf.live(options=dict.fromkeys(known, "1"))
    for mistake in (
        lambda: sf.live(options={"rtsp_transprot": "udp"}),
        lambda: cameras.add("a", short, options={"-rtsp_transprot": 1}),
    ):
        with pytest.raises(sf.UsageError, match=r"no option '-?rtsp_transprot'"):
            mistake()
