import re
import runpy

import pytest

from tests.conftest import need_module
from tests.footage import make_video
from tests.training.launching import ROOT, kill_on, run

pytestmark = pytest.mark.slow


def percentages(output):
    return [int(number) for number in re.findall(r"(\d+)%", output)]


def test_the_rnn_remembers_a_motion_only_when_its_state_follows_the_slots(tmp_path):
    carried, forgotten = percentages(run("examples/train_rnn.py", "--folder", tmp_path, "--epochs", 4))
    assert carried >= 90 and forgotten <= 75


@pytest.mark.timeout(300)
def test_slowfast_learns_direction_and_speed_under_torchrun_across_a_kill(tmp_path):
    command = "examples/train_slowfast.py", "--folder", tmp_path, "--epochs", 14
    kill_on("Finished epoch 1", *command, ranks=2)
    output = run(*command, ranks=2)
    assert "Resuming in epoch" in output and "Finished epoch 0" not in output
    accuracy, chance = percentages(output)
    assert accuracy >= 75 and chance == 25
    assert percentages(run(*command)) == [accuracy, chance], "one process must score the views as two ranks did"


def test_dalis_own_reader_gives_each_sequence_in_both_epochs(tmp_path, monkeypatch, capsys):
    need_module("nvidia.dali")
    videos = [str(make_video(tmp_path / f"{n}.webm", 24, codec="libvpx-vp9")) for n in range(2)]
    monkeypatch.setattr("sys.argv", ["read_with_dali.py", *videos])
    runpy.run_path(str(ROOT / "examples" / "read_with_dali.py"))
    lines = re.findall(r"(\d) \[\d, 8, 112, 112, 3\] \[(.*)\]", capsys.readouterr().out)
    seen = sorted(epoch + label for epoch, labels in lines for label in labels.split(", "))
    assert len(lines) == 4 and seen == ["00"] * 3 + ["01"] * 3 + ["10"] * 3 + ["11"] * 3
