"""The example app, in a real browser."""

import contextlib
import functools
import http.server
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import ClassVar

import pytest

import streamflow as sf
from benchmarks.kit.cameras import free_port
from tests.conftest import need_module, need_program
from tests.footage import make_video

torch = need_module("torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "cameras"
ODD_NAME = "<img src=x onerror=alert(1)> & #1"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


class RedThing(torch.nn.Module):
    """Finds the box around all that is as red as a stop sign."""

    classes: ClassVar = {0: "stop sign"}

    def forward(self, frames):
        red = (frames[..., 0] > 170) & (frames[..., 0] < 220) & (frames[..., 1] < 45)
        columns, rows = red.any(2).int(), red.any(3).int()
        ends = [each.shape[-1] - each.flip(-1).argmax(-1) for each in (columns, rows)]
        boxes = torch.stack([columns.argmax(-1), rows.argmax(-1), *ends], -1)[:, :, None].float()
        scores = columns.amax(-1, keepdim=True).float()
        return {"boxes": boxes, "scores": scores, "labels": torch.zeros_like(scores).long()}


@pytest.fixture(scope="module")
def example():
    need_module("fastapi"), need_module("uvicorn")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        yield {name: __import__(name) for name in ("app", "street", "tracker")}


@pytest.fixture(scope="module")
def video(example, tmp_path_factory):
    street, path = example["street"], tmp_path_factory.mktemp("street") / "sign.mp4"
    street.write_pan(path, street.draw_street(360, 400, [street.stop_sign], 0), 360)
    return path


@contextlib.contextmanager
def serving(app, port=None):
    uvicorn, port = need_module("uvicorn"), port or free_port()
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return tmp_path_factory.mktemp("kept") / "{recordings}"


@pytest.fixture(scope="module")
def address(example, video, recordings):
    cameras = sf.live({"gate": video, ODD_NAME: video, "usb": "/dev/video-absent"}, fps=5, loop=True)
    with serving(example["app"].create_app(cameras, RedThing(), recordings=recordings)) as address:
        yield address


@pytest.fixture(scope="module")
def site(video):
    """Another web server. It has the video, and playlists and a redirection that lead to the local file."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/moved":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", video.as_uri())
            self.end_headers()

        def log_message(self, *_):
            pass

    folder = video.parent
    segment = make_video(folder / "segment.ts", 25)
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    (folder / "remote.m3u8").write_text(playlist.format(segment.name))
    (folder / "local.m3u8").write_text(playlist.format(segment.as_uri()))
    (folder / "nested.m3u8").write_text(playlist.format(f"crypto+{segment.as_uri()}"))
    (folder / "local.ffconcat").write_text(f"ffconcat version 1.0\nfile {segment.as_uri()}\n")
    (folder / "other.html").write_text("<title>Another site</title>")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.handle_error = lambda *_: None  # readers hang up
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("browser")
    webdriver = need_module("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = need_program("chromium")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in [
        "--headless",
        "--disable-gpu",
        f"--user-data-dir={tmp_path}/profile",
        only_loopback,
        *OFFLINE,
        *as_root,
    ]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(need_program("chromedriver"))) as driver:
        yield driver


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def fetch(url, body=None, method=None, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers, method=method), timeout=30) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()
    except OSError:
        return None, b""


def add(address, name, camera, **headers):
    body = json.dumps({"name": name, "address": str(camera)}).encode()
    return fetch(f"{address}/cameras", body, **{"Content-Type": "application/json"}, **headers)


def cameras_of(address):
    return {camera["name"]: camera for camera in json.loads(fetch(f"{address}/cameras")[1])}


@pytest.mark.slow
def test_the_page_shows_moving_pictures_and_takes_an_upload(address, browser, video, tmp_path):
    def cards(parent):
        script = """return [...document.querySelectorAll(arguments[0] + ' article')].map(card => {
            const picture = card.querySelector('img');
            return {text: card.innerText, width: picture.naturalWidth, source: picture.src};
        })"""
        return browser.execute_script(script, parent)

    browser.get(address)
    wait_for(lambda: [card["width"] for card in cards("#cameras")] == [360, 360, 0])
    gate, odd, usb = cards("#cameras")
    assert "live" in gate["text"] and "stop sign #1" in gate["text"]
    assert ODD_NAME in odd["text"]
    assert "connecting" in usb["text"] and "No such file" in usb["text"]
    wait_for(lambda: cards("#cameras")[0]["source"] != gate["source"])

    browser.find_element("id", "video").send_keys(str(video))
    results = wait_for(lambda: [card["width"] for card in cards("#results")] == [512] * 3 and cards("#results"))
    assert all("stop sign" in card["text"] for card in results)

    (empty := tmp_path / "page.mp4").write_text("<html>")
    browser.find_element("id", "video").send_keys(str(empty))
    wait_for(lambda: "it is a web page" in browser.find_element("id", "progress").text)


@pytest.mark.slow
def test_cameras_are_added_recorded_and_removed_on_the_page(address, browser, site, recordings):
    def submit(name, camera):
        for field, text in {"name": name, "address": camera}.items():
            browser.find_element("id", field).clear()
            browser.find_element("id", field).send_keys(text)
        browser.find_element("css selector", "#add button").click()

    def card(name):
        return next(iter(browser.find_elements("xpath", f"//div[@id='cameras']/article[.//h3='{name}']")), None)

    def press(name, label):
        wait_for(lambda: card(name).find_elements("xpath", f".//button[.='{label}' and not(@aria-disabled='true')]"))[
            0
        ].click()

    browser.get(address)
    submit("mine", "ftp://me:secret@127.0.0.1/door")
    wait_for(lambda: "--allow-files" in browser.find_element("id", "refusal").text)
    assert not browser.find_element("id", "address").get_property("value")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        submit("dead", f"rtsp://me:secret@127.0.0.1:{closed.getsockname()[1]}/door")
        wait_for(lambda: card("dead") and "refused" in card("dead").text)
        submit("../web", f"{site}/remote.m3u8")
        figures = r"live.*Frames/s\s+[\d.]+\s+Analysed/s\s+[\d.]+\s+Dropped\s+\d+%"
        wait_for(lambda: card("../web") and re.search(figures, card("../web").text, re.DOTALL))
        assert "secret" not in browser.page_source + str(cameras_of(address))
        press("dead", "Record")
        wait_for(lambda: "nothing to record" in card("dead").text)
        assert not cameras_of(address)["dead"]["recording"]
        remove = card("dead").find_element("class name", "remove")
        need_module("selenium.webdriver").ActionChains(browser).click(remove).pause(0.4).click().perform()
        wait_for(lambda: not card("dead"))

    press("../web", "Record")
    wait_for(lambda: json.loads(fetch(f"{address}/recordings")[1]))
    wait_for(lambda: re.search(r"Recording\. \d+ frames kept, none lost", card("../web").text))
    press("../web", "Stop recording")
    wait_for(lambda: "Stop" not in card("../web").text)
    press("../web", "Remove")
    wait_for(lambda: not card("../web"))
    plays = """const [done] = arguments, video = document.createElement('video');
        video.onloadeddata = video.onerror = () => done(video.videoWidth);
        video.src = document.querySelector('#recordings a').href;"""
    wait_for(lambda: browser.find_elements("css selector", "#recordings a"))
    assert browser.execute_async_script(plays) == 96
    assert {file.parent.parent for file in recordings.parent.rglob("*.mp4")} == {recordings}
    assert list(cameras_of(address)) == ["gate", ODD_NAME, "usb"]


@pytest.mark.slow
def test_every_recording_can_be_reached_with_its_length_and_new_ones_leave_the_focus_alone(example, browser, tmp_path):
    def listed():
        return browser.execute_script("return [...document.querySelectorAll('#recordings li')].map(li => li.innerText)")

    first = make_video(tmp_path / "door/00.mp4", 65, rate=1)
    for number in range(1, 25):
        os.link(first, first.with_stem(f"{number:02}"))
    with serving(example["app"].create_app(sf.live(), RedThing(), recordings=tmp_path)) as address:
        browser.get(address)
        assert wait_for(listed)[0].startswith("door: 24.mp4 1:05") and len(listed()) == 20
        browser.execute_script("document.querySelectorAll('#recordings a')[3].focus()")
        os.link(first, first.with_stem("25"))
        wait_for(lambda: listed()[0].startswith("door: 25"))
        assert browser.switch_to.active_element.text == "door: 21.mp4"
        browser.find_element("id", "older").click()
        wait_for(lambda: len(listed()) == 6 and listed()[-1].startswith("door: 00"))


@pytest.mark.slow
def test_a_restart_keeps_cameras_and_recordings_and_shows_no_negative_rate(example, browser, site, tmp_path):
    def start():
        return serving(example["app"].create_app(sf.live(loop=True), RedThing(), recordings=tmp_path), port)

    port = free_port()
    with start() as address:
        for name in ("door", "gone"):
            assert add(address, name, f"{site}/remote.m3u8".replace("//", "//me:secret@"))[0] == 201
        browser.get(address)
        wait_for(lambda: cameras_of(address)["door"]["received"] > 60)
        assert fetch(f"{address}/recording?camera=door", method="PUT")[0] == 200
        assert fetch(f"{address}/cameras?camera=gone", method="DELETE")[0] == 200
        browser.execute_script("""window.shown = new Set();
            setInterval(() => document.querySelectorAll('dd').forEach(cell => shown.add(cell.textContent)), 20)""")
    assert (tmp_path / "cameras.json").stat().st_mode & 0o777 == 0o600
    with start() as address:
        wait_for(lambda: cameras_of(address)["door"]["recorded_frames"] > 50)
        assert list(cameras_of(address)) == ["door"]
    assert not [text for text in browser.execute_script("return [...shown]") if text.startswith("-")]


def test_on_a_phone_the_figures_keep_apart(address, browser):
    phone = {"width": 300, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    gaps = """const boxes = [...document.querySelector('dl')?.children ?? []].map(cell => cell.getBoundingClientRect());
        return boxes.slice(1).map((box, at) => box.top > boxes[at].top ? 99 : box.left - boxes[at].right)"""
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        browser.get(address)
        assert min(wait_for(lambda: browser.execute_script(gaps))) >= 8
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 300
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_recording_has_the_cameras_full_rate(address, recordings):
    assert fetch(f"{address}/recording?camera=gate", method="PUT")[0] == 200
    wait_for(lambda: list(recordings.glob("gate/*.mp4")))
    assert fetch(f"{address}/recording?camera=gate", method="DELETE")[0] == 200
    with sf.Video(max(recordings.glob("gate/*.mp4"), key=os.path.getsize)) as recorded:
        assert recorded.times[1] == pytest.approx(1 / 15, abs=1e-3)  # the detector gets 5 a second
    assert not cameras_of(address)["gate"]["recording"]


def test_a_caller_can_open_no_local_file(address, video, site, recordings):
    spellings = [video, f" {video}", os.path.relpath(video), video.as_uri(), f"FILE://{video}", f"file:{video}"]
    spellings += [f"concat:{video}", f"cache:{video.as_uri()}", f"http:/../..{video}", video.with_name("absent.mp4")]
    assert len({add(address, "mine", spelling) for spelling in spellings}) == 1
    assert add(address, "mine", video)[0] == 403 and add(address, "mine", f"{site}/a\r\nb")[0] == 422
    indirect = ["local.m3u8", "nested.m3u8", "local.ffconcat", "moved"]
    assert [add(address, name, f"{site}/{name}")[0] for name in indirect] == [201] * 4
    wait_for(lambda: all(each["error"] or each["frames"] for each in map(cameras_of(address).get, indirect)))
    assert [cameras_of(address)[name]["frames"] for name in indirect] == [0] * 4
    assert [fetch(f"{address}/cameras?camera={name}", method="DELETE")[0] for name in indirect] == [200] * 4
    (recordings.parent / "private.mp4").touch()
    assert fetch(f"{address}/recordings/%2E%2E/private.mp4")[0] == 404
    (recordings.parent / "private.mp4").unlink()


@pytest.mark.slow
def test_with_files_allowed_one_that_fails_stops_no_later_camera(example, video, tmp_path):
    (broken := tmp_path / "broken.mp4").write_text("<html>")
    app = example["app"].create_app(sf.live(fps=5, loop=True), RedThing(), recordings=tmp_path, allow_files=True)
    with serving(app) as address:
        assert [add(address, "a", file)[0] for file in (tmp_path / "absent.mp4", broken, video)] == [422, 201, 422]
        wait_for(lambda: cameras_of(address)["a"]["state"] == "failed")
        assert add(address, "b", video)[0] == 201
        wait_for(lambda: cameras_of(address)["b"]["things"])


def test_another_sites_page_cannot_drive_it_or_see_it(address, browser, site):
    browser.get(f"{site}/other.html")
    attempts = """const [app, camera, done] = arguments, body = JSON.stringify({name: 'theirs', address: camera});
        const picture = Object.assign(new Image(), {src: app + '/picture?camera=gate'});
        Promise.allSettled([
            fetch(app + '/cameras', {method: 'POST', mode: 'no-cors', body: new Blob([body])}),
            fetch(app + '/cameras', {method: 'POST', body, headers: {'Content-Type': 'application/json'}}),
            fetch(app + '/cameras?camera=gate', {method: 'DELETE'}),
            picture.decode(),
        ]).then(() => done(picture.naturalWidth));"""
    wait_for(lambda: cameras_of(address)["gate"]["things"])
    assert browser.execute_async_script(attempts, address, f"{site}/remote.m3u8") == 0
    rebound = f"other.example:{address.rpartition(':')[2]}"
    for headers in [{"Origin": site}, {"Origin": "null"}, {"Host": rebound, "Origin": f"http://{rebound}"}]:
        assert add(address, "theirs", f"{site}/remote.m3u8", **headers)[0] == 403
    assert list(cameras_of(address)) == ["gate", ODD_NAME, "usb"]
    with urllib.request.urlopen(address, timeout=30) as page:
        assert page.headers["Content-Security-Policy"] == "frame-ancestors 'none'"


def test_boxes_are_in_the_pixels_of_the_original(address, video):
    status, body = fetch(f"{address}/upload", video.read_bytes())
    frames = json.loads(body)["frames"]
    assert status == 200 and len(frames) == 3
    watched = wait_for(lambda: json.loads(fetch(f"{address}/cameras")[1])[0]["things"])
    for [thing] in (watched, *(frame["things"] for frame in frames)):
        left, top, right, bottom = thing["box"]
        assert (top, bottom, right - left) == pytest.approx((67, 173, 106), abs=4)  # an octagon of radius 57 at 120
        assert 155 < (left + right) / 2 < 205


def test_the_routes_refuse_what_they_cannot_serve(address, example, monkeypatch):
    monkeypatch.setattr(example["app"], "MAX_UPLOAD_BYTES", 100)
    assert [fetch(f"{address}/upload", body)[0] for body in (b"", b"/etc/passwd", bytes(101))] == [422, 422, 413]
    assert fetch(f"{address}/picture?camera=usb")[0] == 404


def test_the_metrics_tell_of_each_camera_and_both_pipelines(address):
    wait_for(lambda: all(part in fetch(f"{address}/metrics")[1] for part in (b'source="gate"', b'"uploads"')))


def test_the_tracker_keeps_numbers_apart_and_forgets(example):
    tracker, thing = example["tracker"].Tracker(), example["tracker"].Thing

    def tracks(*things):
        return [each.track for each in tracker.update([thing(label, 1, [x, 0, x + 10, 10]) for label, x in things])]

    assert tracks(("cat", 0), ("cat", 15)) == [1, 2]
    assert tracks(("cat", 17), ("dog", 0), ("cat", 3), ("cat", 500)) == [2, 3, 1, 4]
    assert tracks() == [] and tracks(("cat", 4)) == [1]
    for _ in range(6):
        tracks()
    assert tracks(("cat", 4)) == [5]


@pytest.mark.slow
def test_one_command_starts_it_and_ctrl_c_ends_it(example, tmp_path):
    transformers, port = need_module("transformers"), free_port()
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    tiny = transformers.DetrConfig(backbone_config=backbone, num_queries=3, **sizes)
    transformers.DetrForObjectDetection(tiny).save_pretrained(tmp_path)
    command = [sys.executable, EXAMPLE / "app.py", "--model", tmp_path, "--port", str(port), "--recordings", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as app:
        try:
            for camera in ("crossing", "station", "square"):
                url = f"http://127.0.0.1:{port}/picture?camera={camera}"
                wait_for(lambda url=url: app.poll() is not None or fetch(url)[1].startswith(b"\xff\xd8"))
            app.send_signal(signal.SIGINT)
            log = app.communicate(timeout=30)[1]
        finally:
            app.kill()
    assert app.returncode == 0 and "shutdown complete" in log and "Traceback" not in log, log
