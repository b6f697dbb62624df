import json
import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamflow as sf
from tests.conftest import need_module
from tests.footage import frame_numbers, make_video
from tests.forks.children import Child, in_child, needs_fork

pytestmark = [needs_fork, pytest.mark.usefixtures("no_leaks")]


@pytest.mark.slow
def test_an_executor_of_the_parent_is_refused_once_it_has_been_used():
    with ThreadPoolExecutor(1) as executor:
        pipeline = sf.source([-1, -2]) | sf.map(abs, executor=executor)
        assert in_child(list, pipeline) == list(pipeline) == [1, 2]
        with pytest.raises(sf.UsageError, match="forked"):
            in_child(list, pipeline)


def test_a_child_connects_to_the_cameras_by_itself(tmp_path):
    path = make_video(tmp_path / "a.mp4", 20, rate=100)
    with sf.live({"door": path}, when_full="block") | sf.decode() as pipeline:
        clips = iter(pipeline)
        next(clips)
        assert in_child(lambda: [frame_numbers(clip.frames)[0] for clip in pipeline]) == list(range(20))
        assert [frame_numbers(clip.frames)[0] for clip in clips] == list(range(1, 20))


@pytest.mark.slow
def test_the_exporter_and_its_port_stay_the_parents():
    (reading, writing), started = os.pipe(), os.pipe()
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with sf.serve_metrics(port=0) as server:
        in_child(server.close)
        with fetch(server.url, timeout=20) as answer:
            assert answer.status == 200
        child = Child(lambda: (os.write(started[1], b"!"), os.read(reading, 1)))
        os.read(started[0], 1)
    try:
        sf.serve_metrics(port=server.port).close()
    finally:
        os.write(writing, b"!")
        child.result()
        for descriptor in (reading, writing, *started):
            os.close(descriptor)


def test_a_child_writes_nothing_into_its_parents_trace(tmp_path):
    pipeline = sf.source(range(3)) | sf.map(abs)
    with (tracing := sf.trace(pipeline, tmp_path / "trace.json")):
        list(pipeline)
        in_child(lambda: (list(pipeline), tracing.__exit__(None, None, None)))
    events = json.loads((tmp_path / "trace.json").read_text())
    assert sum(event["name"] == "map" for event in events) == 3


@pytest.mark.slow
def test_a_dali_pipeline_is_built_again_or_refused(tmp_path):
    dali = need_module("nvidia.dali")
    (tmp_path / "a").write_bytes(b"\7")

    def build():
        with dali.Pipeline(batch_size=1, num_threads=1, device_id=None) as pipeline:
            pipeline.set_outputs(dali.fn.readers.file(files=[str(tmp_path / "a")], name="files")[0])
        return pipeline

    def read(loader):
        return [batch["frames"].tolist() for batch in loader]

    with sf.dali(build) as rebuilding, sf.dali(build()) as given:
        assert read(rebuilding) == read(given) == in_child(read, rebuilding) == [[[7]]]
        with pytest.raises(sf.UsageError, match="forked"):
            in_child(read, given)
