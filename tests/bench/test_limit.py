import pytest

import streamflow as sf
from streamflow.bench.workloads import limit
from streamflow.bench.workloads.builder import WorkloadBuilder
from streamflow.bench.workloads.cases import sweep
from streamflow.bench.workloads.videos import probe
from streamflow.video.decode import native
from streamflow.video.index.decoding import decode_packet

CASES = [("streams", 1), ("sequences", 1), ("clips", 1), ("clips", 4), ("slowfast", 1)]


def workload_of(videos, name, clips_per_video):
    (case,) = sweep([name], {"clips_per_video": [clips_per_video]})
    return WorkloadBuilder(case, [probe(str(path)) for path in sorted(videos.iterdir())], "cpu").workload(6)


def decoded_by_the_limit(workload, monkeypatch):
    """Return the path and number of each frame that the limit's decoder gives out."""
    found = []

    def noting(decoder, packet):
        frames = decode_packet(decoder, packet)
        found.extend((span.path, int(index.packets.frames[frame.pts])) for frame in frames)

    monkeypatch.setattr(limit, "decode_packet", noting)
    bare = limit.BareDecoder()
    for span in limit.packet_spans(workload):
        index = limit.load_index(span.path)
        assert sum(bare.decode(span, 5)) == span.wanted.total()
    return found


@pytest.mark.parametrize(("name", "clips_per_video"), CASES)
def test_the_limit_decodes_every_frame_that_it_is_credited_with(videos, monkeypatch, name, clips_per_video):
    workload = workload_of(videos, name, clips_per_video)
    assert len(list(limit.build(workload))) == 6
    wanted = [(clip.path, index) for clip in workload.clips for index in clip.indices]
    assert set(wanted) <= set(decoded_by_the_limit(workload, monkeypatch))
    assert sum(span.wanted.total() for span in limit.packet_spans(workload)) == len(wanted)


@pytest.mark.slow
@pytest.mark.timeout(30)
def test_the_limit_fails_when_its_processes_end_with_frames_missing(videos, monkeypatch):
    workload = workload_of(videos, "clips", 1)
    spans = limit.packet_spans(workload)
    monkeypatch.setattr(limit, "packet_spans", lambda workload: spans[:-1])
    with pytest.raises(RuntimeError, match="ended before the last batch"):
        list(limit.build(workload))


@pytest.fixture
def with_pyav(monkeypatch):
    """The native core feeds the same packets, but leaves frames in the decoder that its tally never sees."""
    # Not by STREAMFLOW_NATIVE, which holds for a whole process: caches would keep its answer for later tests.
    monkeypatch.setattr(native, "_refusal", lambda index: "the test says so")


@pytest.mark.parametrize("clips_per_video", [1, 4])
def test_the_limit_decodes_no_more_than_we_do(videos, monkeypatch, with_pyav, clips_per_video):
    workload = workload_of(videos, "clips", clips_per_video)
    decoded = 0
    for first in range(0, len(workload.visits), workload.group_size):
        spans = [visit._asdict() for visit in workload.visits[first : first + workload.group_size]]
        loader = sf.clips(spans, 8, stride=8, sampling="spaced", group_size=workload.group_size) | sf.decode()
        assert len(list(loader)) == len(spans)
        decoded += loader.stats()["decode"].tallies["frames_decoded"]
    # Our tally misses the frames that a seek flushes out of the decoder.
    assert len(decoded_by_the_limit(workload, monkeypatch)) <= decoded * 1.03
