"""Every kind of store gives the same clips, shards, resumes, and goes through `probe` and `prepare`."""

import io
import json
import os
import pickle
import tarfile
from pathlib import Path

import av
import pytest
import torch

import streamflow as sf
from streamflow.cli import main
from streamflow.sources.dataset import extents, indexer, measure
from streamflow.video.decode.reader import Reader
from tests.conftest import need_module
from tests.footage import draw_frame, frame_numbers, make_video
from tests.sources.deadly import Deadly
from tests.training.numbered import SPACING, all_shown, every_frame, make_dataset, rows, shown
from tests.video.http_server import serving

LENGTHS = [12, 5, 21, 9]
CLASSES = ["cat", "dog"]


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return str(path)


def write_frames(folder, numbers, name="{}.jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    for at, number in enumerate(numbers, 1):
        encoder = av.CodecContext.create("png" if name.endswith("png") else "mjpeg", "w")
        encoder.width, encoder.height, encoder.pix_fmt = 96, 64, "rgb24" if name.endswith("png") else "yuvj420p"
        packets = encoder.encode(av.VideoFrame.from_ndarray(draw_frame(number))) + encoder.encode(None)
        (folder / name.format(at)).write_bytes(bytes(packets[0]))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    videos = make_dataset(tmp_path_factory.mktemp("videos"), LENGTHS)
    return [{"video": path, "label": CLASSES[n % 2], "caption": f"take {n}"} for path, n in videos]


def with_bytes(records):
    return [record | {"video": Path(record["video"]).read_bytes()} for record in records]


def members(records, first=0):
    for number, record in enumerate(with_bytes(records), first):
        yield f"part/{number}.mp4", record["video"]
        yield f"part/{number}.cls", record["label"].encode() + b"\n"
        yield f"part/{number}.json", json.dumps({"caption": record["caption"], "start": 900}).encode()


def shards(records, folder):
    for shard in range(2):
        write_tar(folder / f"{shard:02}.tar", dict(members(records[2 * shard :][:2], 2 * shard)))
    return f"{folder}/{{00..01}}.tar"


def parquet(records, folder):
    table = need_module("pyarrow").Table.from_pylist(records)
    need_module("pyarrow.parquet").write_table(table, folder / "rows.parquet", row_group_size=3)
    return f"{folder}/*.parquet"


def hugging_face(records, _):
    datasets = need_module("datasets")
    cells = [record | {"video": {"bytes": record["video"], "path": None}} for record in with_bytes(records)]
    dataset = datasets.Dataset.from_list(cells[::-1]).cast_column("video", datasets.Video(decode=False))
    return dataset.cast_column("label", datasets.ClassLabel(names=CLASSES)).select([3, 2, 1, 0])


def frame_folders(records, folder):
    for video, length in enumerate(LENGTHS):
        write_frames(folder / "frames" / str(video), range(video * SPACING, video * SPACING + length))
    lines = [f"{video},{record['label']},{record['caption']}" for video, record in enumerate(records)]
    (folder / "list.csv").write_text("\n".join(["path,label,caption", *lines]))
    return str(folder / "list.csv")


STORES = {
    "shards": shards,
    "parquet": parquet,
    "parquet of bytes": lambda records, folder: parquet(with_bytes(records), folder),
    "frame folders": frame_folders,
    "dicts of bytes": lambda records, _: with_bytes(records),
    "DataFrame": lambda records, _: need_module("pandas").DataFrame(records),
    "Hugging Face": hugging_face,
}


def check_rows(clips):
    for clip in clips:
        video = shown(clip)[0] // SPACING
        assert (clip.label, clip.meta["caption"]) == (video % 2, f"take {video}")


@pytest.mark.parametrize("store", STORES)
def test_a_store_trains_shards_and_resumes(store, records, tmp_path):
    videos = STORES[store](records, tmp_path)

    def loader(rank):
        return sf.clips(videos, 4, shuffle=True, group_size=2, shard=(rank, 2)) | sf.decode() | sf.batch(2)

    first, second = (list(loader(rank)) for rank in range(2))
    assert len(first) == len(second) and sorted(all_shown(first + second)) == every_frame(LENGTHS)
    check_rows(clip for clip in rows(first + second) if clip.valid.any())

    next(iter(stopped := loader(1)))
    (resumed := pickle.loads(pickle.dumps(loader(1)))).load_state_dict(stopped.state_dict())
    assert all_shown(resumed) == all_shown(second[1:])

    model = torch.nn.Linear(3, 2)
    for batch in loader(0) | sf.to_device("cpu"):
        torch.nn.functional.cross_entropy(model(batch.frames.float().mean((1, 2, 3))), batch.labels).backward()
    assert model.weight.grad.isfinite().all() and model.weight.grad.any()


@pytest.mark.parametrize("store", list(STORES)[:4])
def test_probe_and_prepare_take_a_store(store, records, tmp_path, tmp_path_factory, capsys, monkeypatch):
    monkeypatch.setattr("streamflow.cli.prepare.measure_speedup", lambda report: (1.0, 1.0))
    videos, out = STORES[store](records, tmp_path), str(tmp_path_factory.mktemp("out"))
    assert main(["probe", videos, "--where", "label=dog", "--json"]) == 0
    assert [video["frames"] for video in json.loads(capsys.readouterr().out)["videos"]] == LENGTHS[1::2]
    assert main(["prepare", videos, out]) == 0
    clips = list(sf.clips(out, 4) | sf.decode())
    assert [number for clip in clips for number in shown(clip)] == every_frame(LENGTHS)
    check_rows(clips)


@pytest.mark.slow
def test_worker_processes_read_every_store(records, tmp_path, no_leaks):
    videos = [STORES[store](records, tmp_path) for store in ("shards", "frame folders", "Hugging Face")]
    with sf.clips(videos, 32) | sf.decode(executor="process", workers=1) as loader:
        clips = list(loader)
    assert [number for clip in clips for number in shown(clip)] == every_frame(LENGTHS) * 3
    check_rows(clips)


def test_a_remote_shard_is_read_by_ranges_and_listed_once(records, tmp_path):
    path = write_tar(tmp_path / "a.tar", {"big.npy": bytes(2**22), **dict(members(records)), "part/0.wav": b"hum"})
    with serving(Path(path).read_bytes()) as server:
        url = server.url.replace("a b.mp4", "a.tar?X-Amz-Signature=secret")
        clips = list(sf.clips(url, 32) | sf.decode())
        assert [number for clip in clips for number in shown(clip)] == every_frame(LENGTHS)
        assert clips[0].meta["wav"] == b"hum" and server.sent < 2**20
        assert clips[1].path.endswith("a.tar#part/1.mp4?***")
        server.requests = 0
        assert len(sf.clips(url).videos) == 4 and server.requests == 1


def test_a_member_stays_on_the_native_path(records, tmp_path):
    with Reader(write_tar(tmp_path / "a.tar", dict(members(records))) + "#part/2.mp4") as member:
        assert member.decoding_path == Reader(records[2]["video"]).decoding_path


@pytest.mark.parametrize(("spoil", "message"), [(3000, "cut short"), (-10240, "cut short"), ("w:gz", "compressed")])
def test_a_shard_that_cant_be_read_whole_is_refused(records, tmp_path, spoil, message):
    path = Path(write_tar(tmp_path / "a.tar", dict(members(records)), spoil if spoil == "w:gz" else "w"))
    if spoil != "w:gz":
        path.write_bytes(path.read_bytes()[:spoil])
    with pytest.raises(sf.UsageError, match=rf"a\.tar: .*{message}"):
        sf.clips(path)


def test_folders_of_images_are_videos_with_classes(tmp_path):
    write_frames(tmp_path / "cat" / "a", range(11), "img_{:05}.png")
    write_frames(tmp_path / "cat" / "a", range(90, 110), "flow_x_{:05}.png")
    write_frames(tmp_path / "dog" / "b", range(20, 23))
    meant = [(0, [*range(11)]), (1, [20, 21, 22])]
    for videos in (tmp_path, f"{tmp_path}/*/*", [(tmp_path / "cat/a", "cat"), (tmp_path / "dog/b", "dog")]):
        assert [(clip.label, shown(clip)) for clip in sf.clips(videos) | sf.decode()] == meant
    with pytest.warns(UserWarning, match="each image is read as a video of one frame"):
        sf.clips(f"{tmp_path}/dog/b/*.jpg")
    with pytest.raises(sf.VideoError, match="no video stream 1"):
        sf.Video(tmp_path / "cat/a", stream=1).read([0])
    os.remove(tmp_path / "cat/a/img_00004.png")
    with (
        pytest.warns(sf.VideoWarning, match="1 of its numbered images are missing"),
        sf.Video(tmp_path / "cat/a") as video,
    ):
        assert frame_numbers(video.read([2, 3])) == [2, 4]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sampling": "spaced", "clips_per_video": 2}])
def test_by_video_each_rank_has_whole_videos_and_is_told_where_they_end(records, options):
    def loader(shard):
        return sf.clips(records, 4, shard=shard, shard_by="video", **options) | sf.decode() | sf.batch(2)

    ranks = [list(loader((rank, 3))) for rank in range(3)]
    assert [len(batches) for batches in ranks] == [len(loader((0, 3)))] * 3
    ended = []
    for batches in ranks:
        seen = []
        for clip in rows(batches):
            assert clip.video_id not in ended
            seen += [clip.video_id] * bool(clip.valid.any())
            ended += [clip.video_id] * clip.last
        assert set(seen) <= set(ended)
    assert sorted(ended) == [0, 1, 2, 3]
    assert sorted(all_shown(batch for batches in ranks for batch in batches)) == sorted(all_shown(loader(False)))
    next(iter(stopped := loader((0, 3))))
    (resumed := loader((0, 3))).load_state_dict(stopped.state_dict())
    assert len(ranks[0]) == 1 or all_shown(resumed) == all_shown(ranks[0][1:])


@pytest.mark.parametrize("shard", [False, (1, 2)])
def test_a_restart_with_nothing_left_to_do_gives_no_batch(records, shard):
    for options in ({"videos": []}, {"videos": records, "where": lambda row: False}):
        loader = sf.clips(**options, shard_by="video", shard=shard) | sf.decode() | sf.batch(2)
        assert len(loader) == 0 and list(loader) == []
    with pytest.raises(sf.UsageError, match="no row matches 'tets'"):
        sf.clips([{"path": "a.mp4", "split": "test"}], where={"split": "tets"}, shard_by="video", shard=shard)


@pytest.mark.parametrize("sampling", ["random", "sequential"])
def test_weighted_epochs_shard_and_resume(records, sampling):
    def loader(shard=False, weights=(0, 0, 3, 1)):
        return sf.clips(records, 2, sampling=sampling, shuffle=True, weights=weights, shard=shard) | sf.decode()

    whole = [shown(clip) for clip in loader()]
    assert len(whole) == len(loader()) == (4 if sampling == "random" else 3 * 11 + 5)
    assert whole == [shown(clip) for rank in range(2) for clip in loader((rank, 2))]
    assert len({tuple(numbers) for numbers in whole}) > 2
    next(iter(stopped := loader()))
    (resumed := loader()).load_state_dict(stopped.state_dict())
    assert [shown(clip) for clip in resumed] == whole[1:]
    with pytest.raises(sf.UsageError, match="weights of clips"):
        loader(weights="balanced").load_state_dict(stopped.state_dict())


@pytest.mark.parametrize("options", [{}, {"fps": 7}])
def test_after_probe_an_epoch_is_planned_without_any_index(tmp_path, monkeypatch, options):
    videos = make_dataset(tmp_path, [30, 7, 18])
    (manifest := tmp_path / "list.csv").write_text("path,start\n00.mp4,0.5\n01.mp4,\n02.mp4,0.1\n")
    steps = len(list(sf.clips(manifest, 2, **options)))
    monkeypatch.setattr(extents, "LEAST_KEPT", 1)
    assert main(["probe", str(manifest)]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(measure, "load_index", lambda path, _: pytest.fail(f"{path} was indexed"))
        assert len(sf.clips(manifest, 2, **options)) == steps
    make_video(videos[1][0], 40)
    assert len(sf.clips(manifest, 2, **options)) == len(list(sf.clips(manifest, 2, **options))) > steps


@pytest.mark.slow
def test_a_file_that_kills_its_indexer_counts_as_broken(tmp_path, monkeypatch, capsys, no_leaks):
    videos = make_dataset(tmp_path, [8, 40, 12])
    monkeypatch.setattr(indexer, "_WORK", pickle.dumps(Deadly()))
    monkeypatch.setattr(measure, "_WORTH_PROCESSES", 1)
    monkeypatch.setattr(measure, "_PATIENCE_S", 0)
    assert len(sf.clips(videos, 4)) == 2 + 1 + 3
    assert "Indexing: 100%" in capsys.readouterr().err


def test_each_draw_of_a_video_has_a_last_clip(tmp_path):
    rows = [make_video(tmp_path / "a.mp4", 4)] * 3
    loader = sf.clips(rows, 2, sampling="random", clips_per_video=2, weights=[0, 1, 0]) | sf.decode()
    assert [(clip.video_id, clip.last) for clip in loader] == [(1, False), (1, True)] * 3
