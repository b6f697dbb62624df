import dataclasses
import re

import pytest

from streamflow.bench.live import command as live
from streamflow.bench.live.trial import LiveFigures
from tests.conftest import need_program


@pytest.mark.parametrize(("source", "consumer"), [("rtsp", "fast"), ("files", "slow")])
def test_both_readers_deliver_the_same_frames_per_second(source, consumer, capsys, no_leaks):
    if source == "rtsp":
        need_program("mediamtx")
    assert live.main(f"--cameras 2 --seconds 0.5 --repeats 1 --source {source} --consumer {consumer}".split()) == 0
    rows = re.findall(rf"^{consumer} +(\D+?) +224×224 +([\d.]+) +([\d.]+)", capsys.readouterr().out, re.MULTILINE)
    assert [reader for reader, _, _ in rows] == ["streamflow", "OpenCV threads"]
    for _, decoded, delivered in rows:
        assert 0 < float(delivered) < (1.5 if consumer == "fast" else 0.5) * float(decoded)


def test_a_missed_target_is_called_missed():
    good = LiveFigures(120, 120, 0.002, 0.1, 0.002, 0.3, 0, (224, 224, 3))
    bad = LiveFigures(120, 120, 0.006, 0.2, 0.011, 0.5, 0, (224, 224, 3))
    for ours, word in ((good, "met"), (bad, "MISSED")):
        readers = {"streamflow": ours, "OpenCV threads": dataclasses.replace(good, cores=0.4)}
        runs = {(consumer, name): [figures] for consumer in ("fast", "slow") for name, figures in readers.items()}
        assert [line.partition(":")[0] for line in live.verdicts(runs, 5 / 120)] == [word] * 4
