"""The benchmark's own exporter."""

import pytest

import streamflow as sf
from streamflow.bench.run import metrics
from tests.bench.racing import SMALL, bench


@pytest.mark.slow
def test_the_exporters_cost_is_measured_with_one_row_scraped_and_the_other_not(video, tmp_path, monkeypatch):
    scraped, fetch = {}, metrics._fetch

    def noting(folder, path, row):
        page = fetch(folder, path, row)
        scraped[row.loader] = scraped.get(row.loader, b"") + page
        return page

    monkeypatch.setattr(metrics, "_fetch", noting)
    monkeypatch.setattr(metrics, "_SCRAPE_TIMEOUT_S", 60)
    options = ["--no-baselines", "--workload", "sequences", "--videos", video, "--opt-in", "exporter", *SMALL]
    run = bench(tmp_path, "threads", *options, "--seconds", 1)  # a shorter run may end before its first reading
    assert run.status == 0, run.errors
    assert "With the exporter and its scrapes, threads runs at" in run.printed
    assert b'streamflow_stage_latency_seconds_count{pipeline="threads",stage="decode"}' in scraped["threads"]
    assert scraped["threads, no exporter"] == b""


def test_a_port_in_use_stops_the_benchmark_before_it_starts(tmp_path):
    with sf.serve_metrics(port=0) as server:
        run = bench(tmp_path, "--metrics-port", server.port)
    assert (run.status, run.printed) == (2, "")
    assert f"port {server.port}: the port is in use" in run.errors
