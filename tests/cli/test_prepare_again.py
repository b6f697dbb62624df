"""`streamflow prepare` loses nothing: not a user's file, a finished manifest, a row's `meta` or the sound."""

import base64
import datetime
import decimal
import json
import os
import shutil
import zoneinfo
from pathlib import Path

import numpy as np
import pytest

import streamflow as sf
from streamflow.cli import main
from streamflow.sources.dataset.stored_values import from_stored, to_stored
from streamflow.video.io.inputs import identity
from tests.conftest import need_module
from tests.footage import frame_numbers, make_video
from tests.samples.media import make_talkie


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("streamflow.cli.prepare.measure_speedup", lambda report: (1, 1))  # it takes seconds
    for number, name in enumerate("abc"):
        make_video(f"v/{name}.mp4", 6, start=100 * number)
    Path("m.csv").write_text("path,label,split\nv/a.mp4,x,train\nv/b.mp4,y,train\nv/b.mp4,x,val\nv/c.mp4,y,val\n")


@pytest.fixture
def prepare(capsys):
    def run(*words):
        status = main(["prepare", *words, "--workers", "1"])
        return status, "".join(capsys.readouterr())

    return run


def first_frames(folder):
    return [frame_numbers(clip.frames)[0] for clip in sf.clips(folder, 6) | sf.decode()]


@pytest.mark.parametrize("name", ["a.mp4", "d.mp4"], ids=["in place of a copy", "where a copy would go"])
def test_a_users_own_file_is_left_alone(prepare, name):
    prepare("v", "out")
    mine = make_video(f"out/{name}", 9, start=900).read_bytes()
    make_video("v/d.mp4", 6, start=300)
    assert prepare("v", "out", "--crf", "25")[0] == 0
    assert Path("out", name).read_bytes() == mine
    assert first_frames("out") == [0, 100, 200, 300]
    assert "(4 of them by an earlier run)" in prepare("v", "out", "--crf", "25")[1]


def test_a_folder_that_was_copied_is_not_encoded_again(prepare):
    prepare("v", "out")
    shutil.copytree("out", "copied")
    for file in Path("copied").glob("*.mp4"):
        os.utime(file, (0, 0))
    assert "(3 of them by an earlier run)" in prepare("v", "copied")[1]


def test_another_split_is_refused_until_the_manifest_is_deleted(prepare):
    prepare("m.csv", "out", "--where", "split=train")
    before = {file: file.read_bytes() for file in Path("out").glob("[!.]*")}
    status, text = prepare("m.csv", "out", "--where", "split=val")
    assert status == 2 and "would drop or change 2 rows" in text
    assert {file: file.read_bytes() for file in Path("out").glob("[!.]*")} == before
    assert prepare("m.csv", "out")[0] == 0  # more rows lose nothing
    assert first_frames("out") == [0, 100, 100, 200]
    os.unlink("out/manifest.jsonl")
    assert "(2 of them by an earlier run)" in prepare("m.csv", "out", "--where", "split=val")[1]


def test_with_the_originals_away_the_manifest_keeps_every_row(prepare):
    prepare("m.csv", "out")
    os.rename("v", "unmounted")
    status, text = prepare("m.csv", "out")
    assert status == 1 and text.count("Its earlier copy stays listed") == 3
    assert first_frames("out") == [0, 100, 100, 200]


def test_a_manifest_of_the_users_own_is_not_replaced(prepare):
    prepare("v", "out")
    Path("out/manifest.jsonl").write_text("my notes")
    assert prepare("v", "out")[0] == 2
    assert Path("out/manifest.jsonl").read_text() == "my notes"


def test_sound_is_kept_unless_it_is_turned_off(prepare):
    make_talkie(Path("talkie.mkv"), codec="flac")
    for folder, flags in {"with": (), "without": ("--no-audio",)}.items():
        prepare("talkie.mkv", folder, *flags)
        clip = next(iter(sf.clips(folder, 16) | sf.decode(audio=8000)))
        assert clip.extras["audio_valid"].any() == (folder == "with")


def test_copies_with_a_keyframe_every_four_frames_still_count_as_done(prepare):
    prepare("v", "out", "--keyframe-every", "4", "--crf", "22", "--no-audio")
    records = [json.loads(line) for line in Path("out/.prepared.jsonl").read_text().splitlines() if "recipe" in line]
    assert records[0]["recipe"].endswith(" PrepareSettings(short_side=256, size=None, keyframe_every=4, crf=22)")
    for record in records:
        del record["digest"]
    Path("out/.prepared.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert "(3 of them by an earlier run)" in prepare("v", "out")[1]


# The last release wrote the two files for these rows. The test fills in what belongs to one disk: paths and stamps.
ROWS = """{"path": "v/a.mp4", "label": "x", "start": 0.08, "end": 0.2, "who": "ann"}
{"cameras": {"top": "v/b.mp4", "side": {"path": "v/c.mp4", "start": 0.04}}, "label": "y", "end": 0.16, "k": [1, 2]}
"""
RELEASED_MANIFEST = Path(__file__).with_name("prepared_manifest_v1.jsonl")
RELEASED_JOURNAL = Path(__file__).with_name("prepared_journal_v1.jsonl")


def test_a_folder_of_the_last_release_is_read_and_prepared_again_with_no_encoding(prepare):
    def read(videos):
        clips = sf.clips(videos, 2, sampling="uniform") | sf.decode()
        return [
            (clip.label, clip.meta.get("who"), [frame_numbers(each) for each in (clip.frames, *clip.extras.values())])
            for clip in clips
        ]

    Path("rows.jsonl").write_text(ROWS)
    shutil.copytree("v", "out")  # the copies stand for ones that have the same frames
    shutil.copy(RELEASED_MANIFEST, "out/manifest.jsonl")
    header, *records = map(json.loads, RELEASED_JOURNAL.read_text().strip().splitlines())
    for record in records:
        source, copy = os.path.abspath(f"v/{record['name']}"), Path("out", record["name"]).stat()
        record["recipe"] = f"{identity(source)} {record['recipe'].partition(' ')[2]}"
        record |= {"source": source, "stamp": [copy.st_size, int(copy.st_mtime)]}
    Path("out/.prepared.jsonl").write_text("\n".join(map(json.dumps, [header, *records])))
    assert read("out") == read("rows.jsonl")
    assert prepare("v/a.mp4", "out")[0] == 2  # its rows are still guarded
    assert "(3 of them by an earlier run)" in prepare("rows.jsonl", "out")[1]
    assert read("out") == read("rows.jsonl")


def test_videos_in_data_uris_get_short_names(prepare):
    uris = [f"data:video/mp4;base64,{base64.b64encode(Path(f'v/{name}.mp4').read_bytes()).decode()}" for name in "ab"]
    Path("uris.jsonl").write_text("\n".join(json.dumps({"path": uri}) for uri in uris))
    assert prepare("uris.jsonl", "out")[0] == 0
    assert first_frames("out") == [0, 100]
    assert len(list(Path("out").glob("video-????????????.mp4"))) == 2


def test_odd_names_and_every_type_of_cell_come_back_as_they_were(prepare):
    pyarrow, parquet = need_module("pyarrow"), need_module("pyarrow.parquet")
    paths = [str(make_video(f"odd/{folder}/a.mp4", 6, start=n)) for n, folder in enumerate(("~", " b", "data:c"))]
    cells = {
        "image": {"bytes": b"\xff", "names": [b"a"]},
        "when": datetime.datetime(2020, 1, 2, 3, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")),
        "day": datetime.date(2020, 1, 2),
        "took": datetime.timedelta(seconds=1.5),
        "price": decimal.Decimal("1.10"),
        "note": {"streamflow_bytes": "text"},
    }
    parquet.write_table(pyarrow.table({"path": paths} | {key: [cell] * 3 for key, cell in cells.items()}), "d.parquet")
    assert prepare("d.parquet", "out")[0] == 0
    assert first_frames("out") == [0, 1, 2]
    assert [clip.meta for clip in sf.clips("out", 6) | sf.decode()] == [cells] * 3


def test_arrays_tuples_and_keys_keep_their_types_and_other_objects_are_refused():
    value = {"array": np.arange(4, dtype=np.float16), "pair": (1, np.int8(2)), "by_id": {3: [b""]}}
    assert repr(from_stored(json.loads(json.dumps(to_stored(value))))) == repr(value)
    with pytest.raises(ValueError, match="can't be kept"):
        to_stored({"odd": object()})
