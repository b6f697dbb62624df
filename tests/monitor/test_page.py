"""The live page in Chromium, against real pipelines."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

import streamflow as sf
from streamflow.bench.results import Reading
from streamflow.bench.run.metrics import LiveView
from streamflow.cli import main
from tests.conftest import need_module, need_program
from tests.monitor.test_grafana import ROOT
from tests.monitor.watching import Scrape, get, on_the_page, reading, same, sleep, wait_until

MARKUP = '<img src=x onerror="document.title=1">'
FLAGS = [
    *("--headless", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
]

pytestmark = pytest.mark.slow


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, *, width=1280, scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.set_scheme(scheme)
        self.driver.get(url)

    def set_scheme(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def each(self, selector, expression="element.innerText"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((element) => {expression})"
        return self.driver.execute_script(script, selector)

    def wait_for(self, selector, pattern):
        return wait_until(lambda: re.search(pattern, "\n".join(self.each(selector))))

    def press(self, *keys):
        for key in keys:
            self.driver.switch_to.active_element.send_keys(getattr(need_module("selenium.webdriver").Keys, key))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = need_module("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = need_program("chromium")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in [*FLAGS, *as_root, f"--user-data-dir={tmp_path_factory.mktemp('browser')}"]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(need_program("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.get("about:blank")
    assert not [entry for entry in browser.get_log("browser") if entry["source"] != "network"]


@contextlib.contextmanager
def program(*arguments, **variables):
    """Yield a Python process, with the URL that it has printed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, env=os.environ | variables, **pipes) as process:
        try:
            process.url = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()


def two_free_ports():
    def pair():
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            second.bind(("127.0.0.1", first.getsockname()[1] + 1))
            return first.getsockname()[1]

    return wait_until(pair)


def test_a_loader_shows_its_stages_its_bottleneck_and_its_advice(page, video):
    slow = sf.map(lambda clip: sleep(sleep(sleep(clip))), name=MARKUP)
    loader = (sf.clips([video] * 1000, 4) | sf.decode() | slow | sf.batch(2)).named(MARKUP)
    with sf.serve_metrics(loader, port=0) as server, reading(loader):
        page.open(server.page_url)
        page.wait_for(".note", f"(?s)The bottleneck is '{MARKUP}'.* workers=")
        assert page.each(".stage h3 span:first-child") == ["clips", "decode", MARKUP, "batch", "consumer"]
        page.wait_for(
            ".blamed", r"bottleneck\s+thread ×1\s+frames/s\s+[\d.]+\s+latency\s+[\d.]+ m?s\s+p99\s+[\d.]+ m?s"
        )
        painted = "element.toDataURL() != element.cloneNode().toDataURL()"  # a copy has the size, but is blank
        wait_until(lambda: page.each(".blamed canvas", painted) == [True] * 4)
        assert len(set(page.each(".stage", "element.offsetTop"))) == 1
        assert not page.each("img") and page.driver.title == "streamflow"
        fetched = page.driver.execute_script("return performance.getEntriesByType('resource').map((it) => it.name)")
        assert fetched and all(url.startswith(server.page_url) for url in fetched)

        page.press("TAB", "ENTER")
        assert page.each("#pause", "element.ariaPressed") == ["true"]
        still, cursor = page.each(".totals"), on_the_page(server)["cursor"]
        for _ in range(2):
            cursor = on_the_page(server, f"cursor={cursor}")["cursor"]
        assert page.each(".totals") == still
        page.press("TAB", "LEFT")
        page.wait_for(".span", r"^\d+ s earlier")
        page.press("ESCAPE")
        page.wait_for(".span", "The charts show the last")


def test_cameras_have_a_row_each_on_a_phone_and_in_the_dark(page, video):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        cameras = sf.live({MARKUP: video, video: video}, loop=True, when_full="block")
        cameras.add("gate", f"rtsp://admin:hunter2@127.0.0.1:{refusing.getsockname()[1]}/live?key=hunter3")
        with sf.serve_metrics(cameras, port=0) as server, reading(cameras):
            page.open(server.page_url, width=360)
            page.wait_for(".cameras tbody tr", r"(?s)live.*\nfile-\w+\s+live.*\ngate\s+down.*refused")
            assert page.each(".cameras tbody th")[0] == MARKUP
            assert page.each("html", "element.scrollWidth <= innerWidth") == [True]
            assert not re.search("admin|hunter|holiday", str([on_the_page(server), get(f"{server.page_url}stats")]))
            light = page.each("body", "getComputedStyle(element).backgroundColor")
            page.set_scheme("dark")
            assert page.each("body", "getComputedStyle(element).backgroundColor") != light


def test_it_says_when_the_process_stalls_comes_back_and_is_killed(page):
    with program("tests.monitor.training", "0") as process:
        page.open(process.url)
        page.wait_for(".pipeline", "running for")
        process.send_signal(signal.SIGSTOP)
        page.wait_for("#state", "Not answering")
        process.send_signal(signal.SIGCONT)
        page.wait_for("#state", "Live")
        process.kill()
        page.wait_for("#notes", "gone.*These figures are")
        assert page.each(".past h2 span") == ["train"]


def test_it_tells_a_program_that_has_finished_from_one_that_has_failed(page):
    for line, state in {"end\n": "Finished", "fail\n": "Failed"}.items():
        with program("tests.monitor.training", "0") as process:
            page.open(process.url)
            page.wait_for(".pipeline", "running for")
            process.stdin.write(line)
            page.wait_for("#state", state)


def test_rank_0_shows_the_slow_rank_and_so_does_the_command(page):
    port, job = str(two_free_ports()), {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with (
        program("tests.monitor.training", port, RANK="0", LOCAL_RANK="0", **job) as first,
        program("tests.monitor.training", port, RANK="1", LOCAL_RANK="1", **job) as second,
        program("streamflow", "monitor", f"{second.url}metrics", port, "--port", "0") as command,
    ):
        for url in (first.url, command.url):
            page.open(url)
            page.wait_for("#notes", "Rank 1 is the slowest.*The bottleneck is 'augment'")
            assert page.each("#processes tbody th") == ["Rank 0", "Rank 1 slowest"]
        assert Scrape(get(f"{second.url}metrics")[1]).labels("running", "rank") == ["1"]
        page.press("TAB", "TAB", "ENTER")
        page.wait_for("#where", "Rank 0")
        second.kill()
        page.wait_for("#processes", r"Rank 0\s+Live(?s:.*)Rank 1\s+Gone")


def test_the_race_shows_each_loader(page, tmp_path, capsys):
    with LiveView(0, "127.0.0.1", watch=False) as view:
        page.open(re.search(r"live at (\S+)", capsys.readouterr().err)[1])
        for loader, frames, status in [("peer", 500, "ok"), ("bad", 9000, "wrong"), ("ours", 2000, "ok")]:
            row = SimpleNamespace(loader=loader, contest="clips", setting="", status=status, unit="frames")
            view.update(row, tmp_path / loader, Reading(frames, 1.0, 2.0, 2.0, 2**20), running=True)
        page.wait_for(".race tbody tr", r"(?s)peer\s+250\s.*\nbad\s+wrong\s+–.*\nours\s+running\s+1,000\s")
        assert page.each(".bar", "element.style.width") == ["25%", "0%", "100%"]


def test_the_page_is_sent_only_what_it_lacks():
    list(pipeline := sf.source(range(3)) | sf.map(same))
    with sf.serve_metrics(pipeline, port=0) as server:
        first = on_the_page(server)
        second = wait_until(
            lambda: (it := on_the_page(server, f"cursor={first['cursor']}"))["processes"][0]["points"] and it
        )
        stale = on_the_page(server, "cursor=another-9")
    counts = [len(answer["processes"][0]["points"]) for answer in (first, second, stale)]
    assert counts[0] + counts[1] <= counts[2] and (second["whole"], stale["whole"]) == (False, True)


@pytest.mark.parametrize("url", ["ftp://host", "http://me:hunter2@127.0.0.1:1", "127.0.0.1:port", "http://"])
def test_the_command_refuses_what_is_no_address(url, capsys):
    assert main(["monitor", url]) == 2
    assert "is not the address of serve_metrics()" in (said := capsys.readouterr().err) and "hunter2" not in said
