import base64
import gzip
import hashlib
import io
import itertools
import os
import tarfile
import time
from contextlib import ExitStack

import av
import pytest

import streamflow as sf
from streamflow.video.io import frame_folder, uploads
from tests.conftest import need_module
from tests.footage import frame_numbers, make_video
from tests.sources.test_stores import write_frames, write_tar
from tests.video.kinds import PADDED


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("inputs") / "a.mp4", 4).read_bytes()


def decoded(videos, **options):
    return list(sf.clips(videos, 4, **options) | sf.decode())


def test_file_and_data_uris_read(tmp_path, content):
    (path := tmp_path / "my 100% é.mp4").write_bytes(content)
    data = "data:video/mp4;base64," + base64.b64encode(content).decode()
    for uri in (path.as_uri(), f"file://{path}", data):
        assert len(sf.Video(uri)) == 4
    for videos in (path.as_uri(), tmp_path.as_uri(), [path.as_uri()], data, [data], [{"path": data, "label": 1}]):
        (clip,) = decoded(videos)
        assert frame_numbers(clip.frames) == [0, 1, 2, 3] and len(clip.path) < 500
    with pytest.raises(sf.VideoError, match=r"^<a data: URI of \d+ characters>: .{,200}$"):
        sf.Video(data[:-1000])


def test_a_recorders_files_are_videos_of_their_folder(tmp_path, content):
    for name in ("a.dav", "b.MOD", "c.insv"):
        (tmp_path / name).write_bytes(content)
    assert len(decoded(tmp_path)) == 3


@pytest.mark.filterwarnings("ignore::streamflow.errors.VideoWarning")  # it is cut short
def test_a_file_may_grow_while_it_is_read_but_not_be_rewritten(tmp_path):
    whole = make_video(tmp_path / "whole.mkv", 100, options=PADDED).read_bytes()
    (path := tmp_path / "a.mkv").write_bytes(whole[: len(whole) // 2])
    with sf.Video(path) as video:
        with path.open("ab") as file:
            file.write(whole[len(whole) // 2 :])
        assert frame_numbers(video.read([20])) == [20]
        path.write_bytes(make_video(tmp_path / "other.mkv", 100, start=500, options=PADDED).read_bytes()[::-1])
        with pytest.raises(sf.VideoError, match="changed"):
            video.read([3])


@pytest.mark.parametrize("wrap", [bytes, io.BytesIO, lambda data: gzip.open(io.BytesIO(gzip.compress(data)))])  # noqa: SIM115
def test_a_large_upload_is_hashed_only_when_it_seems_to_be_back(wrap, tmp_path, scans, monkeypatch):
    """The two have one size, and differ only in their first bytes."""
    hashed, sha256, filler = [], hashlib.sha256, os.urandom(2**20)
    monkeypatch.setattr(uploads.hashlib, "sha256", lambda *data: hashed.append(1) or sha256(*data))
    videos = [make_video(tmp_path / "a.mp4", frames).read_bytes() for frames in (5, 9)]
    free = [(2**20 - len(video)).to_bytes(4) + b"free" for video in videos]
    one, other = (video + box + filler[len(video) + 8 :] for video, box in zip(videos, free, strict=True))
    with sf.Video(wrap(one)) as video:
        assert frame_numbers(video.read([0, 4])) == [0, 4] and not hashed
    for data, frames in [(other, 9), (one, 5), (other, 9), (one, 5)]:
        with sf.Video(wrap(bytes(bytearray(data)))) as video:
            assert len(video) == frames
    assert len(scans) == 3


def test_new_images_with_the_old_size_and_date_are_not_served_from_the_frame_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_folder, "_LEAST_REMEMBERED", 1)

    def extract(numbers):
        write_frames(tmp_path / "new", numbers)
        for path in (tmp_path / "new").iterdir():
            old, data = tmp_path / "a" / path.name, path.read_bytes().ljust(2**14, b"\0")
            if not old.exists() or old.read_bytes() != data:
                old.write_bytes(data)
                os.utime(old, (1e9, 1e9))
        time.sleep(0.06)

    (tmp_path / "a").mkdir()
    extract(range(8))
    loader = sf.clips(tmp_path / "a", 8) | sf.decode() | sf.cache(tmp_path / "frames")
    assert [frame_numbers(clip.frames) for clip in loader] == [[*range(8)]]
    for numbers in ([*range(20, 28)], [20, 99, *range(22, 28)]):
        extract(numbers)
        assert [frame_numbers(clip.frames) for clip in loader] == [numbers]


def test_a_clip_of_a_long_folder_looks_only_at_its_own_images(tmp_path, monkeypatch):
    write_frames(tmp_path / "a", range(2))
    for number in range(3, 400):
        os.link(tmp_path / "a/1.jpg", tmp_path / f"a/{number}.jpg")
    time.sleep(0.06)
    loader = sf.clips(tmp_path / "a", 2, sampling="random") | sf.decode()
    list(loader)
    looks, stat = [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda *call, **more: looks.append(call) or stat(*call, **more))
        assert len(list(loader)) == 1
    assert 0 < len(looks) < 40
    os.link(tmp_path / "a/2.jpg", tmp_path / "a/400.jpg")
    assert len(sf.Video(tmp_path / "a")) == 400


def test_webdatasets_conventions_read(tmp_path, content):
    write_tar(tmp_path / "a-0.tar", {"0.MP4": content, "0.CLS": b"3", "0.ogg": b"hum"})
    write_tar(
        tmp_path / "b-0.tar", {"0.left.mp4": content, "0.left.txt": b"own", "0.right.mp4": content, "0.cls": b"5"}
    )
    clips = decoded(f"{tmp_path}/{{a,b}}-{{0..0}}.tar")
    assert [(clip.label, clip.meta.get("ogg"), clip.meta.get("txt")) for clip in clips] == [
        (3, b"hum", None),
        (5, None, "own"),
        (5, None, None),
    ]


def test_a_video_with_dots_in_its_name_gets_no_side_file_of_another(tmp_path, content):
    members = {"cam.1.mp4": content, "cam.1.txt": b"one", "cam.2.mp4": content, "cam.3.txt": b"of no video"}
    assert [dict(clip.meta or {}) for clip in decoded(write_tar(tmp_path / "a.tar", members))] == [{"txt": "one"}, {}]


def test_a_small_tar_that_stands_for_a_huge_one_is_refused(tmp_path, content):
    with tarfile.open(write_tar(tmp_path / "links.tar", {"0.mp4": content, "0.txt": bytes(2**20)}), "a") as tar:
        for number in range(1, 100):
            link = tarfile.TarInfo(f"{number}.txt")
            link.type, link.linkname = tarfile.LNKTYPE, "0.txt"
            tar.addfile(link)
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 1
    (tmp_path / "chain.tar").write_bytes((header.tobuf() + b"a".ljust(512, b"\0")) * 2000 + bytes(1024))
    header.type, header.size = tarfile.REGTYPE, -512
    (tmp_path / "loop.tar").write_bytes(tarfile.TarInfo("a").tobuf() + header.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    for name, cause in [("links", "hard links"), ("chain", "headers|not a tar"), ("loop", "not a tar|damaged")]:
        with pytest.raises(sf.UsageError, match=cause):
            sf.clips(tmp_path / f"{name}.tar")


def test_a_hugging_face_row_with_a_path_alone_is_that_file(tmp_path, content):
    make_video(tmp_path / "b.mp4", 4, start=50)
    rows = [{"bytes": content, "path": "a.mp4"}, {"bytes": None, "path": "b.mp4"}]
    table = need_module("pyarrow").table({"video": rows})
    need_module("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    for clips in (decoded(tmp_path / "a.parquet"), decoded(table, root=tmp_path)):
        assert [frame_numbers(clip.frames)[0] for clip in clips] == [0, 50]


def test_a_folder_of_parquet_is_one_table_with_its_partitions_as_columns(tmp_path):
    names = [make_video(tmp_path / f"{number}.mp4", 4, start=10 * number).name for number in range(3)]
    table = need_module("pyarrow").table({"path": names, "split": ["train", "test", "train"], "label": [4, 5, 6]})
    need_module("pyarrow.parquet").write_to_dataset(table, tmp_path / "rows.parquet", partition_cols=["split", "label"])
    (tmp_path / "rows.parquet/_SUCCESS").touch()
    clips = decoded(tmp_path / "rows.parquet", where={"split": "train"})
    assert [(frame_numbers(clip.frames)[0], clip.label) for clip in clips] == [(0, 4), (20, 6)]


def test_two_streams_of_one_file_both_stay_in_the_frame_cache(tmp_path):
    with av.open(tmp_path / "two.mkv", "w") as both, ExitStack() as files:
        parts = [files.enter_context(av.open(make_video(tmp_path / f"{n}.mp4", 4, start=n))) for n in (0, 50)]
        streams = [both.add_stream_from_template(part.streams.video[0]) for part in parts]
        for part, stream in zip(parts, streams, strict=True):
            for packet in (packet for packet in part.demux() if packet.size):
                packet.stream = stream
                both.mux(packet)
    for epoch, stream in itertools.product(range(2), range(2)):
        loader = sf.clips(tmp_path / "two.mkv", 4) | sf.decode(stream=stream) | sf.cache(tmp_path / "frames")
        assert [frame_numbers(clip.frames)[0] for clip in loader] == [50 * stream]
        assert loader.stats()["decode"].cache_hit_share == epoch
