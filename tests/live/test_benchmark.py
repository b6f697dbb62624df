import re

import pytest

from streamflow.bench.live import command as live
from streamflow.bench.live.trial import LiveFigures
from tests.conftest import need_program


@pytest.mark.parametrize(("source", "consumer"), [("rtsp", "fast"), ("files", "slow")])
def test_both_readers_deliver_the_same_frames_per_second(source, consumer, capsys, no_leaks):
    if source == "rtsp":
        need_program("mediamtx")
    assert live.main(f"--cameras 2 --seconds 2 --repeats 1 --source {source} --consumer {consumer}".split()) == 0
    rows = re.findall(rf"^{consumer} +(\D+?) +224×224 +([\d.]+) +([\d.]+)", capsys.readouterr().out, re.MULTILINE)
    assert [reader for reader, _, _ in rows] == ["streamflow", "OpenCV threads"]
    for _, decoded, delivered in rows:
        assert 0 < float(delivered) < (1.5 if consumer == "fast" else 0.5) * float(decoded)
    ours, theirs = ([float(figure) for figure in row[1:]] for row in rows)
    assert ours == pytest.approx(theirs, rel=0.35)


def test_cpu_time_is_compared_over_the_time_in_which_both_readers_ran():
    def figures(start, end, cpu_s):
        marks = [(frame / 100, frame, frame * cpu_s * (3 if frame > 500 else 1)) for frame in range(start, end)]
        return LiveFigures(100, 100, 0, 0, 0, 0, 0, (), marks)

    ours, peer = live.shared_slices([figures(0, 500, 0.001), figures(100, 700, 0.002)])
    assert ours.sum(axis=0) == pytest.approx([0.399, 399])
    assert peer.sum(axis=0) == pytest.approx([0.798, 399])


def test_the_comparison_of_cpu_time_has_an_interval(capsys):
    assert live.main(["--cpu", "--cameras=2", "--seconds=3", "--repeats=1", "--source=files", "--size=0"]) == 0
    assert re.search(r"no resize +[\d.]+ +[\d.]+ +[\d.]+× \(95% CI", capsys.readouterr().out)


def test_the_overlap_of_slow_stages_is_timed(capsys, monkeypatch):
    monkeypatch.setattr("streamflow.bench.live.overlap._STEP_S", 0.01)
    assert live.main(["--overlap", "--cameras=1", "--seconds=0.1", "--source=files"]) == 0
    ages = re.findall(r"^(?:waits|holds).*? +[\d.]+ +(\d+) +\d+$", capsys.readouterr().out, re.MULTILINE)
    assert len(ages) == 5 and min(map(int, ages)) >= 10
