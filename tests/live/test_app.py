"""The example app, in a real browser."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import ClassVar

import pytest
import torch

import streamflow as sf
from streamflow.bench.live.cameras import free_port
from tests.conftest import need_module, need_program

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


@pytest.fixture(scope="module")
def address(example, video):
    uvicorn, port = need_module("uvicorn"), free_port()
    cameras = {"gate": video, ODD_NAME: video, "usb": "/dev/video-absent"}
    app = example["app"].create_app(sf.live(cameras, fps=5, loop=True), RedThing())
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture
def browser(tmp_path):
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


def fetch(url, body=None):
    try:
        with urllib.request.urlopen(url, body, timeout=30) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()
    except OSError:
        return None, b""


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


def test_one_command_starts_it_and_ctrl_c_ends_it(example, tmp_path):
    transformers, port = need_module("transformers"), free_port()
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    tiny = transformers.DetrConfig(backbone_config=backbone, num_queries=3, **sizes)
    transformers.DetrForObjectDetection(tiny).save_pretrained(tmp_path)
    command = [sys.executable, EXAMPLE / "app.py", "--model", tmp_path, "--port", str(port)]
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
