import os
from fractions import Fraction

import av
import numpy as np
import pytest

from streamflow.errors import StreamflowError, UsageError
from streamflow.video.decode.reader import Reader
from streamflow.video.index.store import load_index
from streamflow.video.prepare.dataset import PrepareSettings, measure_speedup, output_names, prepare_videos
from streamflow.video.prepare.encode import read_rgb
from streamflow.video.video import Video
from tests.footage import frame_numbers, make_video
from tests.video.kinds import turned


def wide_pixels(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(2)


KINDS = {
    "plain.mp4": ({}, (48, 72)),
    "ntsc.mp4": ({"rate": Fraction(30000, 1001)}, (48, 72)),
    "variable.mkv": ({"rate": 1000, "ticks": np.cumsum([0, *[33, 17, 900, 1, 40] * 4])[:20]}, (48, 72)),
    "odd.webm": ({"codec": "libvpx-vp9", "size": (45, 67)}, (44, 68)),
    "wide.mp4": ({"configure": wide_pixels}, (48, 144)),
    "ten_bit.mp4": ({"pix_fmt": "yuv420p10le"}, (48, 72)),
    "full_range.avi": ({"codec": "mjpeg"}, (48, 72)),
}


def prepared(source, folder, **settings):
    return prepare_videos([str(source)], folder, PrepareSettings(**settings)).outputs[str(source)]


@pytest.mark.parametrize("name", KINDS)
def test_a_copy_has_the_same_frames_at_the_same_times_in_square_pixels(tmp_path, name):
    options, size = KINDS[name]
    source = make_video(tmp_path / name, 20, **options)
    output = prepared(source, tmp_path / "out", short_side=48)
    original, copy = load_index(source), load_index(output)
    assert (copy.height, copy.width, copy.pixel_aspect, copy.codec) == (*size, 1, "h264")
    np.testing.assert_allclose([*copy.times, copy.duration], [*original.times, original.duration], atol=1e-9, rtol=0)
    assert copy.keyframes.tolist() == [0, 16]
    with av.open(output) as container, Video(source) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        colours = video.read(range(20)).mean(axis=(1, 2))
    assert frame_numbers(frames) == list(range(20))
    assert np.abs(frames.mean(axis=(1, 2)) - colours).max() < 3


def test_a_rotated_video_is_stored_upright_and_its_psnr_is_the_true_one(tmp_path):
    source = str(turned(make_video(tmp_path / "a.mp4", 10), 90))
    report = prepare_videos([source], tmp_path / "out")
    with Video(source) as original, Video(report.outputs[source]) as copy:
        assert (copy.height, copy.width) == (96, 64)
        error = np.square(original.read(range(10)).astype(float) - copy.read(range(10))).mean()
    assert report.psnr_db == pytest.approx(10 * np.log10(255**2 / error), abs=0.01)
    assert report.psnr_db > 30
    assert (report.source_bytes, report.output_bytes) == tuple(map(os.path.getsize, (source, report.outputs[source])))
    assert min(measure_speedup(report, seconds=0)) > 0


def test_a_single_frame_can_be_stretched_to_a_size(tmp_path):
    copy = load_index(prepared(make_video(tmp_path / "a.mp4", 1), tmp_path / "out", size=(32, 40)))
    assert (len(copy), copy.height, copy.width) == (1, 32, 40)


def test_no_two_sources_share_a_name_and_none_leaves_the_folder():
    sources = ["/d/a.avi", "/d/a.mp4", "/d/A.MP4", "/d/a-2.mp4", "/d/b.mkv", "/d/b.mp4/c.mp4", "/d/../.e.mp4"]
    sources += [f"/d/{'é' * 126}{end}.ts" for end in "12"]
    names = output_names(sources, {"/elsewhere/a.mp4": "a.mp4"}, os.path.lexists)
    assert len({name.casefold() for name in names.values()}) == len(sources) + 1
    assert (names["/d/b.mkv"], names["/d/b.mp4/c.mp4"]) == ("b-2.mp4", "b.mp4/c.mp4")
    assert all(part[0] != "." and len(part.encode()) < 240 for name in names.values() for part in name.split("/"))


def test_a_second_run_encodes_only_what_is_missing_changed_or_damaged(tmp_path):
    sources = [str(make_video(tmp_path / "in" / f"{n}.mp4", 6, start=10 * n)) for n in range(5)]
    out = tmp_path / "out"

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare_videos(sources[:4], out, on_progress=interrupt)
    with open(out / ".prepared.jsonl", "a") as journal:
        journal.write('{"source": "cut sho')
    make_video(sources[0], 7, start=100)
    os.truncate(out / "1.mp4", 900)
    (out / "2.mp4").unlink()
    report = prepare_videos([*sources, sources[3]], out)
    assert report.reused == 1
    for source, first in zip(sources, [100, 10, 20, 30, 40], strict=True):
        with Video(report.outputs[source]) as copy:
            assert frame_numbers(copy.read([0])) == [first]
    assert prepare_videos(sources, out).reused == 5
    assert prepare_videos(sources, out, PrepareSettings(crf=30)).reused == 0
    assert not list(out.glob(".*.part"))


def test_originals_and_other_files_are_never_overwritten(tmp_path):
    source, other = (str(make_video(tmp_path / folder / "a.mp4", 3)) for folder in ("in", "other"))
    (tmp_path / "link").symlink_to("in")
    prepare_videos([other], tmp_path / "used")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.mp4")}
    refusals = {"in": "the original", "link": "the original", "other": "did not write", "used": "another dataset"}
    for folder, cause in refusals.items():
        with pytest.raises(UsageError, match=cause):
            prepare_videos([source], tmp_path / folder)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.mp4")} == before


def test_two_runs_cannot_write_to_one_folder_at_once(tmp_path):
    sources = [str(make_video(tmp_path / "a.mp4", 3))]
    with pytest.raises(UsageError, match="another prepare"):
        prepare_videos(sources, tmp_path / "out", on_progress=lambda *_: prepare_videos(sources, tmp_path / "out"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_stops_the_run_and_is_not_blamed_on_the_video(tmp_path):
    source = make_video(tmp_path / "a.mp4", 3)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".a.mp4.part").symlink_to("/dev/full")
    with pytest.raises(StreamflowError, match=r"out/a\.mp4: can't be written: No space left"):
        prepared(source, tmp_path / "out")
    assert not (tmp_path / "out" / "a.mp4").exists()


def test_the_copy_of_a_member_has_no_name_that_stands_for_a_member():
    names = output_names(["d/0.tar#a.mp4", "d/1.tar#a.mp4"], {}, os.path.lexists)
    assert sorted(names.values()) == ["0/a.mp4", "1/a.mp4"]


def test_any_frame_of_a_copy_is_exact_and_needs_at_most_three_to_be_decoded(tmp_path):
    output = prepared(make_video(tmp_path / "a.mp4", 49), tmp_path / "out")
    with Video(output) as copy:
        in_order = copy[:]
    assert frame_numbers(in_order) == list(range(49))
    for number in range(49):
        with Reader(output) as reader:
            assert np.array_equal(read_rgb(reader, [number], (64, 96), final=True)[0], in_order[number])
            assert reader.decoded <= 3


def test_a_copy_of_hdr_looks_as_the_original_is_decoded(tmp_path):
    def hdr(stream):
        tags = stream.codec_context
        tags.color_trc, tags.color_primaries, tags.colorspace = 16, 9, 9

    source = make_video(tmp_path / "a.mp4", 4, pix_fmt="yuv420p10le", configure=hdr)
    mapped, flat, copy = Video(source)[0], Video(source, hdr="keep")[0], Video(prepared(source, tmp_path / "out"))[0]
    assert np.abs(copy.astype(int) - mapped).mean() < 5 < np.abs(copy.astype(int) - flat).mean()
