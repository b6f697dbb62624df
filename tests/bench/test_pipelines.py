import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from streamflow.bench.run.loaders import BASELINES, OURS, find_loaders, packaged_folder
from streamflow.errors import UsageError
from tests.bench.racing import SHORT, SMALL, bench, make_videos, write_loader
from tests.conftest import missing, need_program
from tests.footage import make_video

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FILES = sorted(file.stem for file in packaged_folder().glob("[!_]*.py"))
WORKLOADS = ["streams", "sequences", "clips", "slowfast"]
ALL = ["--workload", ",".join(WORKLOADS), *SMALL]
OPTIONAL = {"dali": "nvidia.dali", "decord2": "decord", "spdl": "spdl", "torchcodec": "torchcodec"}
OPTIONAL |= dict.fromkeys(["iterable_dataset", "opencv_loop", "shared_memory"], "cv2")

NOTING = """
import hashlib
import streamflow as sf

def read_upload(content, indices, workload):
    print(hashlib.sha256(content).hexdigest(), indices, file=open(__file__ + ".seen", "a"), flush=True)
    return sf.Video(content).read(indices, size=(workload.height, workload.width))
"""


def skip_if_absent(name):
    package = OPTIONAL.get(name)
    if package and not (importlib.util.find_spec(package.split(".")[0]) and importlib.util.find_spec(package)):
        missing(package)
    if name in ("spdl", "torchcodec"):  # they load the system's FFmpeg libraries
        need_program("ffmpeg")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    videos = make_videos(folder / "videos", size=(144, 176))  # decord2 gives RGBA for smaller pictures
    return bench(folder, "pipelines/", "--videos", videos, *ALL, "--opt-in", "keyframe,prepare,cache,fast,quality")


@pytest.mark.parametrize("name", sorted(set(FILES) - {"kohakuclip"}))
def test_every_file_delivers_the_right_frames_on_every_workload(everything, name):
    skip_if_absent(name)
    outcomes = {row.workload: row.counts or row.problem for row in everything.results.rows if row.loader == name}
    assert outcomes == dict.fromkeys(WORKLOADS, True)


def test_the_limit_runs_on_every_workload(everything):
    assert [everything.row("limit", workload).counts for workload in WORKLOADS] == [True] * 4


@pytest.mark.parametrize(
    ("name", "cost"),
    [("keyframe", "places in a video"), ("prepared", "PSNR"), ("cached", "MiB"), ("quality=fast", "deblocking")],
)
def test_opt_in_rows_stand_apart_with_their_cost(everything, name, cost):
    row = everything.row(f"threads, {name}", "clips")
    assert row.counts, row.problem
    assert not row.races
    assert cost in row.note
    assert everything.printed.index("opt-in: not like for like") < everything.printed.index(f"threads, {name}")


def test_the_fast_scaler_has_a_row_where_scaling_matters(everything):
    rows = [row for row in everything.results.rows if row.loader == "threads, fast"]
    assert [(row.workload, row.counts, row.races) for row in rows] == [(name, True, False) for name in WORKLOADS[:2]]


def test_the_report_says_what_dali_really_did(everything):
    skip_if_absent("dali")
    assert "PyAV decodes" in everything.row("dali", "streams").note
    assert "PyAV decodes and feeds external_source" in everything.printed


def test_kohakuclip_delivers_the_right_frames_or_declines(tmp_path):
    if not (python := os.environ.get("STREAMFLOW_KOHAKUCLIP_PYTHON")):
        pytest.skip("KohakuClip needs Python 3.13: name one that has it in STREAMFLOW_KOHAKUCLIP_PYTHON")
    videos = ["--videos", make_videos(tmp_path / "videos", size=(144, 176)), "--height", 64, "--width", 64]
    workloads = ["--workload", "streams,sequences,clips", "--python", f"kohakuclip={python}"]
    run = bench(tmp_path, "kohakuclip", "--no-baselines", *videos, *workloads)
    assert [row.status for row in run.results.rows if row.races] == ["not supported", "ok", "ok"], run.printed


def test_an_upload_is_raced_by_the_files_that_read_one_and_is_never_the_same_twice(tmp_path, videos):
    skip_if_absent("torchcodec")
    (noting := tmp_path / "noting.py").write_text(NOTING)
    files = ["threads", "torchcodec", "spdl", noting, "--no-baselines"]
    run = bench(
        tmp_path, *files, "--videos", videos, "--workload", "upload-25s", "--length", 0.3, "--frames", 3, *SMALL
    )
    assert {row.loader: row.counts or row.problem for row in run.results.rows} == dict.fromkeys(
        ["limit", "threads", "torchcodec", "noting"], True
    )
    seen = (tmp_path / "noting.py.seen").read_text().splitlines()
    assert len(set(seen)) == len(seen) > 3
    assert all(line.endswith("(0, 4, 8)") for line in seen)


def test_unopened_files_are_each_read_once_with_no_index_at_hand(tmp_path, videos):
    body = """
        import streamflow
        assert not os.path.exists(os.environ["STREAMFLOW_CACHE_DIR"])
        assert len({os.stat(clip.path).st_ino for clip in workload.clips}) == len(workload.clips)
        return right(workload)
    """
    files = ["threads", write_loader(tmp_path, "checks", body), "--videos", videos, "--frames", 2, *SMALL]
    run = bench(tmp_path, *files, "--preset", "headline", "--copies", 4, "--workload", "clips-unopened")
    assert run.status == 0, run.printed


def test_a_file_can_name_a_python_that_has_no_streamflow(tmp_path, videos):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    for name in ("av", "numpy", "psutil"):
        for folder in Path(importlib.util.find_spec(name).origin).parents[1].glob(f"{name}*"):
            (packages / folder.name).symlink_to(folder)
    file = write_loader(tmp_path, "apart", "assert 'streamflow' not in sys.modules; return right(workload)")
    file.write_text(f'RUN_WITH = "env/bin/python"\n{file.read_text()}\ndef describe(workload): return sys.prefix')
    run = bench(tmp_path, file, "--no-baselines", "--videos", videos, *SMALL)
    assert (run.status, run.row("apart").note) == (0, str(tmp_path / "env")), run.printed
    assert run.results.versions["apart"].startswith("in Python 3.")
    (packages / "psutil").unlink()
    run = bench(tmp_path, file, "--no-baselines", "--videos", videos, *SMALL)
    assert (run.status, "with NumPy and psutil" in run.errors) == (2, True)


def test_another_release_runs_beside_ours_and_is_no_peer(tmp_path, videos):
    run = bench(tmp_path, "threads", "--no-baselines", "--videos", videos, *SMALL, "--against", sys.executable)
    other = run.row("threads, other release")
    assert (run.status, other.counts, other.races) == (0, True, False), run.printed


def test_a_packaged_file_works_when_it_is_copied_out_alone(tmp_path, videos):
    skip_if_absent("shared_memory")
    copies = [shutil.copy(packaged_folder() / f"{name}.py", tmp_path) for name in ("shared_memory", "threads")]
    run = bench(tmp_path, *copies, "--no-baselines", "--videos", videos, *SMALL)
    assert run.status == 0, run.printed


def test_without_opencv_the_rest_are_raced_and_it_says_what_to_install(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ModuleNotFoundError(\"No module named 'cv2'\", name='cv2')")
    command = [sys.executable, "-m", "streamflow", "bench", *SHORT, *SMALL, "--scale", "96x64", "--length", "1"]
    paths = os.pathsep.join([str(tmp_path), str(packaged_folder().parent)])
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"streamflow threads +\d", done.stdout)
    assert "opencv_loop: it needs `pip install opencv-python-headless`" in done.stdout


def test_dali_reads_vp9_with_its_own_decoder(tmp_path):
    skip_if_absent("dali")
    folder = make_videos(tmp_path / "vp9", "webm", codec="libvpx-vp9")
    run = bench(tmp_path, "dali", "--no-baselines", "--videos", folder, *SMALL, "--workload", "streams,sequences,clips")
    rows = [row for row in run.results.rows if row.loader == "dali"]
    assert [row.counts or row.problem for row in rows] == [True] * 3
    assert all(re.match(r"its own CPU decoder .*, in \d+ reader", row.note) for row in rows)


def test_dali_keeps_the_order_with_several_readers_and_falls_back_if_it_refuses_one_video(tmp_path):
    skip_if_absent("dali")
    folder = make_videos(tmp_path / "vp9", "webm", codec="libvpx-vp9")
    arguments = ["dali", "--no-baselines", "--videos", folder, *SMALL, "--workload", "sequences", "--workers", 3]
    row = bench(tmp_path, *arguments).row("dali")
    assert row.counts and "in 3 readers" in row.note
    make_video(folder / "h264.mp4")
    row = bench(tmp_path, *arguments).row("dali")
    assert row.counts and "its own CPU decoder refused these videos (h264, vp9)" in row.note


def test_spdl_gets_every_frame_of_a_clip_from_a_video_of_two_frames_a_second(tmp_path):
    skip_if_absent("spdl")
    video = make_video(tmp_path / "slow.mp4", 70, rate=2)
    run = bench(tmp_path, "spdl", "--no-baselines", "--videos", video, "--workload", "clips", *SMALL)
    assert run.status == 0, run.printed


def test_dali_and_ours_get_the_right_clips_from_a_file_whose_stamps_are_out_of_order(tmp_path, shared_videos):
    skip_if_absent("dali")
    videos = ["--videos", shared_videos / "real/box.mp4", "--workload", "slowfast", "--batch-size", 1]
    run = bench(tmp_path, "dali", "threads", "--no-baselines", *videos, *SMALL)
    assert run.status == 0, run.printed


def test_the_peers_read_past_the_empty_packets_of_a_theora_file(tmp_path, shared_videos):
    skip_if_absent("dali")
    videos = ["--videos", shared_videos / "real/movie-hello.ogg", "--batch-size", 1, "--frames", 30]
    run = bench(tmp_path, "dali", "iterable_dataset", "opencv_loop", "shared_memory", "--no-baselines", *videos, *SMALL)
    assert run.status == 0, run.printed


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_every_file_delivers_the_right_frames_on_a_gpu(tmp_path):
    folder = make_videos(tmp_path / "videos", size=(288, 352))  # NVDEC refuses tiny pictures
    run = bench(tmp_path, "pipelines/", "--videos", folder, *ALL, "--device", "cuda")
    assert run.status == 0, run.printed


@pytest.mark.parametrize("name", sorted(set(FILES) - set(OURS)))
def test_peers_use_none_of_our_code(name):
    assert not re.search(r"(import|from) streamflow", (packaged_folder() / f"{name}.py").read_text())


@pytest.mark.parametrize("name", ["dali", "dali.py", "pipelines/dali.py"])
def test_packaged_files_are_found_from_any_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    loaders = find_loaders([name], baselines=True)
    assert [(loader.name, Path(loader.place).is_file()) for loader in loaders] == [(one, True) for one in BASELINES]
    assert [loader.name for loader in find_loaders(["pipelines/"], baselines=True)] == FILES


def test_a_users_file_never_takes_a_baselines_name(tmp_path):
    (tmp_path / "threads.py").touch()
    mine, *baselines = find_loaders([str(tmp_path / "threads.py")], baselines=True)
    assert (mine.name, mine.ours) == ("threads (2)", False)
    assert tuple(loader.name for loader in baselines) == BASELINES


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"dail: there is no such file.*dali, decord2"):
        find_loaders(["dail"], baselines=True)
