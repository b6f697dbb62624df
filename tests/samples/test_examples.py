import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.footage import make_video
from tests.samples.media import make_lossless, make_talkie

EXAMPLES = Path(__file__).parents[2] / "examples" / "samples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, rows=None):
        if rows:
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        monkeypatch.setattr("sys.argv", [name, str(tmp_path / "rows.jsonl" if rows else tmp_path)])
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out.splitlines()

    return run


def test_video_language_batches_have_conversations_and_timestamps(run, tmp_path):
    rows = [
        {"video": make_video(tmp_path / f"{n}.mp4", n).name, "conversations": [{"from": "human", "value": f"Why {n}?"}]}
        for n in (50, 75)
    ]
    short, long = run("video_language.py", rows)
    assert short == "[2, 6, 3, 56, 84] <0.2 seconds><0.7 seconds><1.2 seconds><1.7 seconds> Why 50?"
    assert long.count("seconds") == 6 and long.endswith("Why 75?")


def test_robot_batches_have_three_cameras_depth_and_actions(run, tmp_path):
    cameras = {name: make_video(tmp_path / f"{name}.mp4", 40).name for name in ("top", "left", "right")}
    make_lossless(tmp_path / "depth.mkv", np.full((20, 64, 96), 1250, np.uint16))
    cameras |= {"top": {"path": "top.mp4", "start": 0.8}, "depth": {"path": "depth.mkv", "color": "gray16"}}
    rows = [{"cameras": cameras, "times": [at, at + 0.2], "actions": [[at, 0.0]] * 3} for at in (0.0, 0.4)]
    assert run("robot.py", rows) == ["views [2, 3, 2, 3, 96, 96], nearest 1.25 m, actions [2, 3, 2]"]


def test_pictures_come_with_their_sound(run, tmp_path):
    make_talkie(tmp_path / "a.mp4")
    make_video(tmp_path / "b.mp4", 60)
    assert run("sound.py") == ["frames [2, 16, 112, 112, 3], sound [2, 1, 32000], heard [True, False]"]


def test_masks_and_boxes_follow_augmentation(run, tmp_path):
    mask = np.zeros((64, 96), bool)
    mask[16:40, 30:58] = True
    np.save(tmp_path / "a.npy", mask)
    make_video(tmp_path / "a.mp4", 6, draw=lambda *_: np.dstack([mask * np.uint8(200)] * 3))
    row = {"path": "a.mp4", "indices": [0, 5], "boxes": [[30, 16, 58, 40]], "mask": str(tmp_path / "a.npy")}
    lines = run("annotations.py", [row] * 4)
    assert len(lines) == 4 and all("[[30.0, 16.0, 58.0, 40.0]]" in line for line in lines)
    assert all(int(line.split()[-1]) > 165 for line in lines)
