import importlib.util

import pytest

from tests.conftest import missing
from tests.footage import make_video
from tests.training.launching import run


@pytest.mark.timeout(300)
def test_the_trainer_and_accelerate_resume_with_the_very_next_batch_on_two_ranks(tmp_path):
    for module in ("transformers", "accelerate"):
        importlib.util.find_spec(module) or missing(module)
    for number in range(9):  # so that one rank's last batch is all padding
        make_video(tmp_path / "videos" / "ab"[number % 2] / f"{number}.mp4", 12, start=100 * number)
    run("tests/training/hugging_face.py", tmp_path / "videos", tmp_path, ranks=2)
    first, second = (set((tmp_path / f"rank-{rank}").read_text().split()) for rank in range(2))
    assert len(first) == 6 and len(second) >= 5 and not first & second
