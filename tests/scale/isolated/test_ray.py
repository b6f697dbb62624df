import asyncio
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import streamflow as sf
from streamflow.engine.workers.ray import actors as ray_actors
from tests.soak.pipelines import Unpicklable, rows_of
from tests.user.test_tensor_travel import check_tensors_travel

SOURCES = {
    "sequential": lambda videos: sf.clips(videos, 4),
    "random": lambda videos: sf.clips(videos, 4, sampling="random", clips_per_video=5, shuffle=True),
    "sharded": lambda videos: sf.clips(videos, 4, stride=2, shuffle=True, shard=(1, 2)),
    "streams": lambda videos: sf.streams(videos, 2, 4),
}


def loader(source, **options):
    size = None if repr(source) == "<Pipeline streams>" else 3
    pixels = sf.resize(48, 64) | sf.crop(40, 56, "random") | sf.flip()
    return source | sf.decode(**options) | pixels | sf.batch(size)


def read(batches):
    return [(rows_of(b), b.paths, b.times.tolist(), b.first.tolist(), b.video_ids.tolist()) for b in batches]


def actors():
    return [
        each
        for each in psutil.process_iter(["cmdline"])
        if "ray::StreamflowWorker" in "".join(each.info["cmdline"] or "")
    ]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def start_actors(pipeline, count):
    wait_until(lambda: list(pipeline) and sum(each.is_ready() for each in ray_actors._actors) == count)


@pytest.fixture
def another_job(cluster):
    group = ray.util.placement_group([{"CPU": 1}] * 2)
    assert group.wait(60)
    wait_until(lambda: not ray.available_resources().get("CPU"))
    yield
    ray.util.remove_placement_group(group)


def test_a_cluster_with_no_free_cpu_is_an_error_and_can_be_left(another_job, videos, monkeypatch, recwarn):
    pipeline = loader(sf.clips(videos), executor="ray")

    async def give_up():
        async with pipeline.open() as batches:
            await asyncio.wait_for(anext(batches), 0.3)

    with pytest.raises(TimeoutError):
        asyncio.run(give_up())
    assert not [each for each in recwarn if "has not returned" in str(each.message)]
    monkeypatch.setattr(ray_actors, "CAPACITY_TIMEOUT_S", 0.3)
    with pytest.raises(sf.WorkerError, match="0 of the cluster's 2 are free"):
        list(pipeline)


class TestBesideAnIdleLoader:
    """It holds every CPU, as a training loader does during validation. The others take turns on its actors."""

    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def idle_loader(cluster, videos):
        with loader(sf.clips(videos, 2, sampling="spaced"), executor="ray") as pipeline:
            start_actors(pipeline, 2)
            yield pipeline

    @pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
    def test_batches_and_counters_equal_the_local_ones(self, source, videos):
        with loader(source(videos), executor="ray") as remote, loader(source(videos)) as local:
            assert [read(remote), read(remote)] == [read(local), read(local)]
        for theirs, ours in zip(remote.stats().stages, local.stats().stages, strict=True):
            assert (theirs.name, theirs.items, theirs.frames) == (ours.name, ours.items, ours.frames)
            assert theirs.busy_s > 0 or theirs.name in ("crop", "flip")  # which are part of the resize's one operation
        assert remote.stats()["resize"].executor == "ray"
        assert remote.stats()["decode"].bytes == local.stats()["decode"].bytes

    @pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
    def test_a_state_saved_on_ray_resumes_locally_and_back(self, source, videos):
        first, second, third = (loader(source(videos), executor=each) for each in ("ray", "thread", "ray"))
        batches = read(itertools.islice(first, 1))
        second.load_state_dict(first.state_dict())
        batches += read(itertools.islice(second, 1))
        with third:
            third.load_state_dict(second.state_dict())
            assert batches + read(third) == read(loader(source(videos)))

    def test_streams_keep_their_readers_so_no_frame_is_decoded_twice(self, videos):
        with loader(sf.streams(videos, 2, 4), executor="ray") as pipeline:
            list(pipeline)
        assert pipeline.stats()["decode"].tallies["frames_decoded"] == pipeline.stats().frames == 152

    def test_actors_outlive_an_epoch_and_keep_no_file_open(self, idle_loader):
        start_actors(idle_loader, 2)
        before = actors()
        list(idle_loader)
        assert actors() == before
        assert len({actor.ppid() for actor in before}) == 2  # one on each node
        wait_until(lambda: not any(file.path.endswith(".mp4") for actor in before for file in actor.open_files()))

    def test_workers_follow_the_cluster_and_ranks_share_it(self, videos):
        for shard, workers in [(False, 2), ((0, 2), 1)]:
            with sf.clips(videos, sampling="spaced", shard=shard) | sf.decode(executor="ray") as pipeline:
                list(pipeline)
            assert pipeline.stats()["decode"].workers == workers

    def test_frames_are_writable_and_do_not_fill_the_object_store(self):
        with sf.source(range(40)) | sf.map(lambda n: np.full(2**23, n, np.uint8), 2, "ray") as pipeline:
            kept = list(pipeline)  # twice the size of the store
        assert [(array[-1], array.flags.writeable) for array in kept] == [(n, True) for n in range(40)]

    def test_a_large_result_crosses_a_slow_network(self):
        slow = "tc qdisc add dev lo root tbf rate 200mbit burst 256kb latency 200ms"
        if subprocess.run(slow, shell=True).returncode:
            pytest.skip("tc can't slow the network here")
        try:
            with sf.source([7]) | sf.map(lambda n: np.full(2**24, n, np.uint8), executor="ray") as pipeline:
                assert [array[-1] for array in pipeline] == [7]
        finally:
            subprocess.run("tc qdisc del dev lo root", shell=True, check=True)

    def test_relative_paths_follow_the_current_directory(self, videos, monkeypatch):
        monkeypatch.chdir(videos)
        with loader(sf.clips("*.mp4"), executor="ray") as pipeline:
            assert read(pipeline) == read(loader(sf.clips("*.mp4")))

    def test_the_cache_works_on_the_nodes(self, videos, tmp_path):
        with sf.clips(videos, 4) | sf.decode(executor="ray") | sf.resize(32, 32) | sf.cache(tmp_path) as pipeline:
            assert list(map(rows_of, pipeline)) == list(map(rows_of, pipeline))
        assert pipeline.stats()["decode"].tallies["cache_hits"] >= 152

    def test_a_broken_file_is_named_with_its_node_or_skipped(self, videos, tmp_path):
        (broken := tmp_path / "broken.mp4").write_bytes(b"not a video")
        source = sf.clips([videos / "0.mp4", broken], sampling="spaced")
        with pytest.raises(sf.VideoError, match="On the Ray node") as caught:
            list(loader(source, executor="ray"))
        assert (caught.value.path, "decode/work.py" in str(caught.value.__cause__)) == (str(broken), True)
        with loader(source, executor="ray", on_error="skip") as pipeline:
            assert read(pipeline) == read(loader(source, on_error="skip"))
        assert list(pipeline.stats().skipped) == [str(broken)]

    def test_errors_of_a_function_arrive_as_themselves(self):
        class Local(Exception):
            pass

        def fail(kind):
            raise Local("why") if kind == "local" else Unpicklable("with", "a lock")

        for function, item, error, message in [
            (fail, "local", Local, "why"),
            (fail, "locked", sf.StreamflowError, "Unpicklable: with a lock"),
            (lambda _: threading.Lock(), 0, sf.UsageError, "the result can't be pickled"),
            (str, threading.Lock(), sf.UsageError, "the item can't be pickled"),
        ]:
            with pytest.raises(error, match=message):
                list(sf.source([item]) | sf.map(function, executor="ray"))

    def test_more_workers_than_cpus_still_finish(self, videos):
        with loader(sf.streams(videos, 4, 4), executor="ray", workers=5) as pipeline:
            assert read(pipeline) == read(loader(sf.streams(videos, 4, 4)))


def test_a_break_ends_a_stuck_call_and_frees_the_cluster(cluster, recwarn, tmp_path):
    answered = threading.Event()

    def pauses():
        yield 0
        answered.wait(100)  # or a long call could take the only actor that has started
        yield from (600, 600)

    def pause(seconds):
        (tmp_path / str(seconds)).touch()
        time.sleep(seconds)

    for _ in sf.source(pauses) | sf.map(pause, 2, "ray"):
        answered.set()
        wait_until((tmp_path / "600").exists)
        break
    wait_until(lambda: not actors() and ray.available_resources().get("CPU") == 2)
    assert not [each for each in recwarn if "has not returned" in str(each.message)]


def test_work_on_a_killed_actor_and_a_killed_node_is_done_again(cluster, videos):
    node = cluster.add_node(num_cpus=2)
    source = sf.streams([videos / f"{number % 4}.mp4" for number in range(8)], 4, 2)
    with loader(source, executor="ray", workers=4) as pipeline:
        start_actors(pipeline, 4)
        pipeline.set_epoch(0)
        batches = iter(pipeline)
        got = read(itertools.islice(batches, 2))
        raylet = node.all_processes["raylet"][0].process.pid
        next(actor for actor in actors() if actor.ppid() != raylet).send_signal(signal.SIGKILL)
        got += read(itertools.islice(batches, 8))
        doomed = [actor for actor in actors() if actor.ppid() == raylet]
        assert len(doomed) == 2
        for actor in doomed:
            actor.suspend()  # or they would finish the epoch before they notice that their node has gone
        cluster.remove_node(node, allow_graceful=False)
        for actor in psutil.wait_procs(doomed, 0)[1]:
            actor.kill()
        assert got + read(batches) == read(loader(source))
    assert pipeline.stats()["decode"].errors == 0


def test_a_file_that_kills_its_actor_costs_that_file_alone(cluster, videos, tmp_path):
    deadly = shutil.copy(videos / "0.mp4", tmp_path / "deadly.mp4")
    files = [videos / "0.mp4", deadly, videos / "1.mp4", videos / "2.mp4"]
    with sf.clips(files, 4, sampling="spaced") | sf.decode(executor="ray", on_error="skip") as pipeline:
        assert [bool(clip.valid.all()) for clip in pipeline] == [True, False, True, True]
    assert "lost 3 times" in pipeline.stats().skipped[str(deadly)]


def test_a_task_that_always_kills_its_actor_ends_the_run(cluster, tmp_path):
    def die(log):
        with log.open("a") as file:
            file.write("try\n")
        os._exit(1)

    with pytest.raises(sf.WorkerError, match="lost 3 times"):
        list(sf.source([tmp_path / "log"]) | sf.map(die, executor="ray"))
    assert (tmp_path / "log").read_text() == "try\n" * 3


SCRIPT = """
import sys, time, ray, streamflow as sf
pipeline = sf.source(range(10**6)) | sf.map(lambda n: time.sleep(0.01) or -n, executor="ray")
items = iter(pipeline)
print(next(items), next(items), ray.is_initialized())
"""


def run_script(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)


def test_a_script_joins_the_running_cluster_and_may_exit_in_mid_epoch(cluster):
    result = run_script(SCRIPT)
    assert (result.returncode, result.stdout) == (0, "0 -1 True\n"), result.stderr
    assert "Traceback" not in result.stderr
    wait_until(lambda: not actors())


def test_the_example_runs(cluster, videos):
    example = Path(sf.__file__).parents[1] / "examples/decode_on_ray.py"
    result = subprocess.run([sys.executable, example, videos], capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    assert "(4, 16, 224, 224, 3)" in result.stdout


def test_a_pipeline_survives_a_new_connection_between_epochs(cluster):
    with sf.source(range(3)) | sf.map(abs, executor="ray") as pipeline:
        assert list(pipeline) == [0, 1, 2]
        ray.shutdown()
        ray.init(address=cluster.address)
        assert list(pipeline) == [0, 1, 2]


def test_tensors_of_every_type_pass_through_an_actor(cluster):
    check_tensors_travel("ray")


def test_workers_that_cannot_import_streamflow_say_so(cluster, tmp_path):
    (tmp_path / "xxhash.py").write_text("raise ImportError('not on this node')")
    ray.shutdown()
    ray.init(address=cluster.address, runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})
    with pytest.raises(sf.WorkerError, match=r"(?s)Is streamflow installed on every node.*not on this node"):
        list(sf.source([1]) | sf.map(abs, executor="ray"))


# This one ends the cluster, so it comes last.
def test_with_no_cluster_the_error_says_how_to_get_one(cluster):
    ray.shutdown()
    cluster.shutdown()
    with pytest.raises(sf.WorkerError, match=r"found no cluster\. Call ray\.init\(\)"):
        list(sf.source([1]) | sf.map(abs, executor="ray"))
