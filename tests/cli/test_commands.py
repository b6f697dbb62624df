import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streamflow as sf
from streamflow.cli import main, prepare
from streamflow.errors import UsageError
from streamflow.sources.dataset.catalog import Entry, find_videos
from streamflow.video.video import Video
from tests.footage import frame_numbers, make_video
from tests.samples.media import make_lossless


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_video("v/cat/a.mp4", 30, gop=10)
    make_video("v/dog/a.MKV", 10, size=(48, 64), rate=10, codec="mpeg4", start=100, ticks=[*range(9), 20])


def run(capsys, *words):
    status = main(words)
    out, err = capsys.readouterr()
    return status, json.loads(out) if "--json" in words else out + err


def test_probe_describes_a_dataset(capsys):
    status, result = run(capsys, "probe", "v", "--json")
    assert (status, result["version"], result["broken"]) == (0, 1, [])
    assert result["videos"][0] == {
        "path": "v/cat/a.mp4",
        "codec": "h264",
        "width": 96,
        "height": 64,
        "pixel_aspect": 1,
        "frames": 30,
        "duration_s": pytest.approx(1.2),
        "rate": 25,
        "variable_rate": False,
        "keyframe_spacing": 10,
        "longest_keyframe_spacing": 10,
        "warnings": [],
    }
    assert result["summary"]["rates"] == {"25": 1, "variable": 1}
    text = run(capsys, "probe", "v")[1]
    for fact in ("2 readable videos (40 frames", "h264 (1), mpeg4 (1)", "96x64 (1), 64x48 (1)", "cat (1), dog (1)"):
        assert fact in text


def test_probe_lists_broken_files_and_their_names_stay_text(capsys):
    Path("v/cat/\x1b[2J.mp4").touch()
    status, text = run(capsys, "probe", "v", "gone.mp4")
    assert status == 1
    assert "v/cat/\\x1b[2J.mp4: the file is empty." in text and "gone.mp4: " in text
    assert run(capsys, "probe", "v/cat/*J.mp4")[1].startswith("0 readable videos")


def test_probe_finds_a_segment_past_the_end_and_with_decode_damage_inside_a_file(capsys):
    Path("list.csv").write_text("path,start\nv/cat/a.mp4,1\nv/cat/a.mp4,5\n")
    assert "a segment starts at 5 s, but the video ends at 1.2 s" in run(capsys, "probe", "list.csv")[1]
    data = bytearray(make_video("b.mp4", 60, size=(128, 192), gop=60).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 200] = b"\x55" * 200
    Path("b.mp4").write_bytes(data)
    assert "damaged" in run(capsys, "probe", "b.mp4", "--decode")[1]


def test_prepare_keeps_order_labels_class_numbers_and_segments(capsys):
    Path("classes.txt").write_text("yak\ndog\ncat\n")
    rows = [
        "path,label,start,end",
        "v/dog/a.MKV,dog,,",
        "gone.mp4,yak,,",
        "v/cat/a.mp4,cat,0.2,1",
        "v/cat/a.mp4,dog,1,",
    ]
    Path("list.csv").write_text("\n".join(rows))
    status, result = run(capsys, "prepare", "list.csv", "out", "--classes", "classes.txt", "--size", "32x40", "--json")
    assert (status, result["videos"], [file["path"] for file in result["broken"]]) == (1, 2, ["gone.mp4"])
    assert result["speedup"] == result["clips_per_s_after"] / result["clips_per_s_before"]

    Path("out").rename("moved")
    for videos in ("moved", "moved/manifest.jsonl"):
        catalog = find_videos(videos)
        assert catalog.classes == ("yak", "dog", "cat")
        assert list(catalog.entries) == [
            Entry("moved/v/dog/a.mp4", 1),
            Entry("moved/v/cat/a.mp4", 2, 0.2, 1.0),
            Entry("moved/v/cat/a.mp4", 1, 1.0),
        ]
    with Video(catalog.entries[0].path) as copy:
        assert (copy.height, copy.width, frame_numbers(copy.read([9]))) == (32, 40, [109])


def test_an_interrupted_prepare_is_not_taken_for_a_dataset_and_goes_on(capsys, monkeypatch):
    def interrupt(*arguments, real=prepare.prepare_videos, **options):
        real(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(prepare, "prepare_videos", interrupt)
        assert run(capsys, "prepare", "v", "out")[0] == 130
    with pytest.raises(UsageError, match="has not finished"):
        find_videos("out")
    status, text = run(capsys, "prepare", "v", "out")
    assert status == 0 and "Prepared 2 videos (2 of them by an earlier run)" in text and "dB PSNR" in text
    assert list(find_videos("out").entries) == [Entry("out/cat/a.mp4", 0), Entry("out/dog/a.mp4", 1)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "probe"),
        (["probe", "nowhere"], "streamflow: nowhere: there is no such file or folder"),
        (["prepare", "v", "v/small"], "this folder is inside v"),
        (["prepare", "**/*.mp4", "out"], "this folder is inside ."),
        (["prepare", "v", "s3://bucket/out"], "must be a local folder"),
        (["prepare", "v/cat", "v/dog/a.MKV"], "can't be written"),
        (["prepare", "v", "out", "--short-side", "33"], "even number"),
        (["prepare", "v", "out", "--crf", "99"], "from 1 (best) to 51"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(capsys, words, message):
    before = set(Path().rglob("*"))
    status, text = run(capsys, *words)
    assert status == 2 and message in text
    assert set(Path().rglob("*")) == before


@pytest.mark.slow
def test_bench_gets_its_own_arguments():
    command = [sys.executable, "-m", "streamflow", "bench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert done.stdout.startswith("usage: streamflow bench [")


def test_prepare_leaves_depth_and_second_streams_where_they_are(capsys):
    depth = make_lossless(Path("depth.mkv"), *np.uint16([1000, 2000]).repeat(32 * 32).reshape(2, 1, 32, 32))
    cameras = {"rgb": "v/cat/a.mp4", "near": {"path": "depth.mkv", "color": "gray16"}}
    cameras["far"] = cameras["near"] | {"stream": 1}
    Path("rows.jsonl").write_text(json.dumps({"cameras": cameras, "times": [0]}))
    status, result = run(capsys, "prepare", "rows.jsonl", "out", "--json")
    assert (status, result["videos"]) == (0, 1) and "depth.mkv" in result["warnings"][0]
    (clip,) = sf.clips("out", sampling="given") | sf.decode()
    assert clip.path.startswith("out/") and [clip.extras[name].max() for name in ("near", "far")] == [1000, 2000]
    assert "more than 8 bits" in run(capsys, "prepare", str(depth), "alone")[1]
