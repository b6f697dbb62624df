import json

import pytest

from tests.training.launching import kill_on, run
from tests.training.numbered import every_frame, make_dataset

pytestmark = pytest.mark.slow

LENGTHS = [90, 5, 33, None, 64, 17, 8]


def test_two_ranks_that_are_killed_in_mid_epoch_resume_and_see_each_clip_once(tmp_path):
    def logs():
        return [list(map(json.loads, (tmp_path / f"rank-{rank}.jsonl").read_text().splitlines())) for rank in range(2)]

    make_dataset(tmp_path / "videos", LENGTHS)
    kill_on("saved", "tests/training/rank.py", tmp_path, 3, ranks=2)
    assert [[epoch for _, epoch, _ in steps] for steps in logs()] == [[0] * 6] * 2
    assert "03.mp4" in run("tests/training/rank.py", tmp_path, -1, ranks=2)
    for wanted in (["clips", 0], ["clips", 1], ["streams", 0], ["streams", 1]):
        first, second = ([clips for *step, clips in steps if step == wanted] for steps in logs())
        assert len(first) == len(second) > 3
        assert sorted(number for batch in first + second for clip in batch for number in clip) == every_frame(LENGTHS)
