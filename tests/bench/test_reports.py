import csv
import json
import re
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from streamflow.bench.ratios import Ratio, paired_ratio, ratio_of, ratio_of_turns, t_quantile
from streamflow.bench.report.compare import compare
from streamflow.bench.report.verdict import answers, details, is_settled
from tests.bench.racing import bench, results_of, row_of

STEADY = [990, 1000, 1010]


def scaled(factor):
    return [round(rate * factor) for rate in STEADY]


def saved(path, results):
    path.write_text(results.to_json())
    return path


@pytest.mark.parametrize(("freedom", "point"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042), (1000, 1.962)])
def test_students_t_matches_the_tables(freedom, point):
    assert t_quantile(freedom) == pytest.approx(point, abs=0.002)


@pytest.mark.parametrize("estimate", [ratio_of, paired_ratio])
def test_the_interval_holds_the_true_ratio_nineteen_times_in_twenty(estimate):
    chance = np.random.default_rng(0)
    ratios = [estimate(chance.normal(200, 10, 3), chance.normal(100, 3, 3)) for _ in range(400)]
    assert 0.93 <= np.mean([ratio.low <= 2 <= ratio.high for ratio in ratios]) <= 0.99


@pytest.mark.parametrize("noise", ["white", "drift", "bursts"])
def test_the_interval_over_turns_holds_the_true_ratio_and_is_tight(noise):
    chance, ratios = np.random.default_rng(0), []

    def turns(rate, machine):
        done = np.cumsum([0, *(rate * machine * chance.normal(1, 0.1, len(machine)))])
        done -= chance.uniform(0, rate, len(done)) * (noise == "bursts")  # made, but not yet delivered
        return np.array([[units, 1.0] for units in np.diff(done)])

    for _ in range(400):
        machine = 1 + 0.4 * (noise == "drift") * np.sin(np.arange(80) / 9 + chance.uniform(0, 7))
        these, those = turns(200, machine), turns(100, machine)
        ratios.append(ratio_of_turns(np.sum(these, 0)[0] / np.sum(those, 0)[0], these, those))
    assert np.mean([ratio.low <= 2 <= ratio.high for ratio in ratios]) >= 0.93
    assert np.median([ratio.high / ratio.value for ratio in ratios]) < (1.055 if noise == "bursts" else 1.04)


@pytest.mark.parametrize(
    ("ratio", "word"),
    [
        ((1.5, 1.2, 1.9), "faster"),
        ((1.07, 1.04, 1.11), "faster"),
        ((0.87, 0.83, 0.91), "slower"),
        ((1.03, 1.01, 1.05), "equal"),
        ((1.0, 0.92, 1.09), "equal"),
        ((1.02, 0.24, 4.37), "inconclusive"),
        ((1.3, 0.9, 1.9), "inconclusive"),
    ],
)
def test_faster_slower_equal_and_inconclusive_are_told_apart(ratio, word):
    assert Ratio(*ratio).judgement == word


@pytest.mark.parametrize(
    ("rates", "words"),
    [
        ([1500] * 3, "DALI is worth it here. It runs at 1.50× (95% CI 1.46 to 1.54) the speed of the best loader"),
        (scaled(1.08), "DALI is barely worth it here"),
        (scaled(0.8), "DALI is not worth it here"),
        (scaled(1.02), "DALI gains nothing here"),
        ([700, 1300, 1900], "DALI is too close to call here."),
        ([5000], "DALI is too close to call here."),
    ],
)
def test_the_answer_says_whether_dali_is_worth_it_against_the_best_other_loader(rates, words):
    rows = row_of("dali", rates, role="named"), row_of("slow", scaled(0.1)), row_of("threads", STEADY)
    answer = str(answers(results_of(*rows, device="cuda:0"))["streams"])
    assert answer.startswith(words)
    assert "without it, streamflow threads." in answer


def test_a_drift_that_slows_a_whole_run_hides_no_difference():
    rows = row_of("mine", [840, 1210, 1550], role="named"), row_of("other", [700, 1000, 1300])
    assert str(answers(results_of(*rows))["streams"]).startswith("mine is faster than other.")


@pytest.mark.parametrize(
    ("device", "note", "opening"),
    [
        ("cpu", "PyAV decodes, since", "Without a GPU, DALI gains nothing."),
        ("cpu", "its own CPU decoder", "Without a GPU, DALI gains nothing."),
        ("cuda:0", "PyAV decodes, since", "Without its own decoder, DALI gains nothing."),
        ("cuda:0", "NVDEC", "DALI gains nothing"),
    ],
)
def test_that_dali_did_not_decode_on_a_gpu_comes_first_in_every_report(tmp_path, device, note, opening):
    results = results_of(row_of("dali", STEADY, note=note), row_of("other", STEADY), device=device)
    assert str(answers(results)["streams"]).startswith(opening)
    run = bench(tmp_path, "--load", saved(tmp_path / "in.json", results), "--out", tmp_path)
    for report in (run.printed, (tmp_path / "bench.md").read_text(), unescape((tmp_path / "bench.html").read_text())):
        assert report.index(opening) < report.index("frames/s")


def test_measuring_goes_on_until_every_ratio_is_within_five_percent_or_huge():
    steady = row_of("threads", STEADY)
    assert is_settled([steady, row_of("peer", scaled(0.5))], 2)
    assert not is_settled([steady, row_of("peer", [470, 500, 530])], 2)
    assert is_settled([steady, row_of("peer", [47, 50, 53])], 2)


def test_each_loader_is_judged_at_its_best_setting_that_was_right():
    rows = [
        row_of("dali", scaled(1), setting="workers 1"),
        row_of("dali", scaled(4), setting="workers 4"),
        row_of("other", scaled(2), setting="workers 1"),
        row_of("other", scaled(9), setting="workers 4", status="wrong frames"),
    ]
    sentence = details(results_of(*rows))["streams"][1]
    assert re.match(r"DALI \(workers 4\) runs at 2.00× .* other \(workers 1\)", sentence)


@pytest.mark.parametrize(("rates", "words"), [([960, 1010, 1000], "can't be told from peer"), (scaled(0.9), "fastest")])
def test_no_loader_is_the_fastest_while_the_next_is_within_the_interval(rates, words):
    first, *_ = details(results_of(row_of("threads", STEADY), row_of("peer", rates)))["streams"]
    assert words in first
    assert ("fastest" in first) == (words == "fastest")


@pytest.mark.parametrize(("loader_rate", "ceiling"), [(100, "loader"), (900, "model")])
def test_the_slower_of_loader_and_model_is_named_as_the_ceiling(loader_rate, ceiling):
    rows = row_of("mine", STEADY, role="named"), row_of("model alone", STEADY, role="model")
    for row, rate in zip(rows, (loader_rate, 500), strict=True):
        for sample in row.samples:
            sample.alone_rate = rate
    assert f"its time alone. For inference the {ceiling} is the ceiling" in details(results_of(*rows))["streams"][-1]


def test_an_opt_in_row_is_never_the_fastest_loader():
    rows = row_of("threads, cached", scaled(100), role="opt-in", note="much disk"), row_of("peer", STEADY)
    first, second = details(results_of(*rows))["streams"]
    assert first.startswith("The fastest is peer")
    assert re.match(r"Opt-in: threads, cached runs at 100×.*much disk", second)


@pytest.mark.parametrize(
    ("new", "status", "words"),
    [
        (row_of("threads", scaled(0.7)), 1, "Regression: streams, threads went from 1,000 to 700"),
        (row_of("threads", scaled(1.3)), 0, "Improvement"),
        (row_of("threads", scaled(0.95)), 0, "1 of 1 rows did not change"),
        (row_of("threads", [400, 800, 1200]), 0, "1 of 1 rows did not change"),
        (row_of("threads", [], status="crashed"), 1, "Regression: streams, threads worked"),
        (row_of("another", STEADY), 1, "nothing was compared"),
    ],
)
def test_compare_fails_on_a_regression_beyond_the_noise(tmp_path, new, status, words):
    old = saved(tmp_path / "old.json", results_of(row_of("threads", STEADY)))
    run = bench(tmp_path, "--load", saved(tmp_path / "new.json", results_of(new)), "--compare", old)
    assert run.status == status
    assert words in run.printed


def test_compare_says_when_the_machine_differs():
    old, new = (results_of(row_of("threads", STEADY)) for _ in range(2))
    new.machine["cores"] = "64"
    assert "cores was 2" in compare(old, new).lines[0]


def test_a_run_in_which_the_limit_did_not_get_the_cores_gives_no_verdict():
    rows = row_of("threads", STEADY), row_of("peer", scaled(0.5)), row_of("limit", STEADY, role="limit")
    assert re.match("There is no verdict.* got only 1.5 of 2 cores", str(answers(results_of(*rows))["streams"]))
    assert not details(results_of(*rows))["streams"]
    for sample in rows[2].samples:
        sample.cpu_s = 1.95
    assert str(answers(results_of(*rows))["streams"]).startswith("streamflow threads is faster than peer.")


def test_results_of_several_commands_make_one_report_unless_they_clash(tmp_path):
    first, second = (results_of(row_of("threads", scaled(factor))) for factor in (1, 2))
    files = saved(tmp_path / "1.json", first), saved(tmp_path / "2.json", second)
    assert "an earlier file holds streams too" in bench(tmp_path, "--load", *files).errors
    second.rows[0].contest = "sequences"
    saved(files[1], second)
    assert re.search(r"threads +1,000 ± 10 +2,000 ± 20", bench(tmp_path, "--load", *files).printed)
    second.machine["cores"] = "64"
    saved(files[1], second)
    assert "2.json: its machine" in bench(tmp_path, "--load", *files).errors


@pytest.mark.parametrize("version", [1, 2])
def test_stored_results_still_open(tmp_path, version):
    """Users keep such files for --compare, so these are never written again."""
    stored = Path(__file__).with_name(f"results_v{version}.json")
    run = bench(tmp_path, "--load", stored, "--compare", stored, "--out", tmp_path)
    assert run.status == 0
    for row in json.loads(stored.read_text())["rows"]:
        rates = [sample["units"] / sample["seconds"] for sample in row["samples"]]
        assert run.row(row["loader"]).rates == pytest.approx(rates, rel=1e-4 if version == 2 else 0)
    assert "3 of 3 rows did not change" in run.printed
    assert "bare decoding" in (tmp_path / "bench.html").read_text()


@pytest.mark.parametrize("text", ["", "[]", '{"format": "other"}', '{"format": "streamflow-bench", "version": 99}'])
def test_a_file_that_holds_no_results_is_refused_before_anything_runs(tmp_path, text):
    (tmp_path / "old.json").write_text(text)
    run = bench(tmp_path, "--compare", tmp_path / "old.json")
    assert (run.status, run.printed) == (2, "")
    assert "old.json" in run.errors


def test_every_report_is_written_and_a_loaders_name_stays_text(tmp_path):
    name = "=<script>a|b&"
    rows = [row_of(loader, STEADY, setting=f"workers {n}") for loader in (name, "threads") for n in (1, 4)]
    rows += [row_of("limit", scaled(2), role="limit"), row_of("bad", [], status="crashed", problem="<img>\x1b[2J")]
    rows[-2].numbers["workers"] = 1
    for sample in rows[-2].samples:
        sample.cpu_s = 1.95
    results = results_of(*rows)
    run = bench(tmp_path, "--load", saved(tmp_path / "in.json", results), "--out", tmp_path / "out")
    page, markdown, log = ((tmp_path / f"out/bench.{kind}").read_text() for kind in ("html", "md", "log"))

    assert run.results == results
    assert json.loads((tmp_path / "results.json").read_text())["version"] == 2
    with (tmp_path / "out/bench.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert [(line["loader"], line["rate"]) for line in lines[:3]] == [(f"'{name}", f"{rate}.0") for rate in STEADY]
    assert r"| =\<script\>a\|b\& | workers 1 | 1,000 ± 10 | 1.00× |" in re.sub(" +", " ", markdown)
    assert "Verdict on streams" in log
    assert "\x1b" not in run.printed
    assert not re.search(r"<script|<img|src=|href=\"(?!data:)", page)
    plots = [ElementTree.fromstring(svg).get("aria-label") for svg in re.findall(r"<svg.*?</svg>", page)]
    assert [title.split(",")[0] for title in plots] == [
        "The ratio",
        "streams: frames/s",
        "Wait for a batch",
        "One iteration",
        "Frames/s by workers",
    ]
    assert {name, "bare decoding 2,000"} <= set(ElementTree.parse(tmp_path / "out/bench.svg").getroot().itertext())
