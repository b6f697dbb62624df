"""Hugging Face's `videofolder` layouts, and splits in folders side by side."""

from pathlib import Path

import pytest

import streamflow as sf
from streamflow.sources.dataset.catalog import find_videos
from tests.sources.test_catalog import in_an_empty_folder, rows, touch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("videos", ["set", "set/**/*.mp4"])
def test_folders_named_after_splits_are_splits_and_no_classes(videos):
    touch("set/train/cat/1.mp4", "set/train/dog/2.mp4", "set/test/dog/3.mp4")
    assert sf.clips(videos).classes == ("cat", "dog")
    assert rows(videos, where={"split": "test"}) == [("set/test/dog/3.mp4", 1)]


def test_a_class_called_train_is_a_class():
    touch("set/train/1.mp4", "set/car/2.mp4")
    assert sf.clips("set").classes == ("car", "train")


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet"])
def test_a_metadata_file_gives_labels_and_captions(form):
    pandas = pytest.importorskip("pandas")
    touch("set/1.mp4", "set/more/2.mp4")
    table = pandas.DataFrame({"file_name": ["1.mp4", "more/2.mp4"], "label": ["dog", "cat"], "text": ["runs", "sits"]})
    options = {"orient": "records", "lines": True} if form == "jsonl" else {"index": False}
    getattr(table, f"to_{form.removesuffix('l')}")(f"set/metadata.{form}", **options)
    assert rows("set") == [("set/1.mp4", 1), ("set/more/2.mp4", 0)]
    assert find_videos("set").meta(1)["text"] == "sits"


def test_each_split_may_have_metadata_and_its_folders_still_give_labels():
    touch("set/train/cat/1.mp4", "set/train/dog/2.mp4", "set/val/dog/3.mp4")
    Path("set/train/metadata.csv").write_text("file_name,text\ncat/1.mp4,sits\ndog/2.mp4,runs\n")
    catalog = find_videos("set")
    assert [entry.label for entry in catalog.entries] == [0, 1, 1]
    assert [dict(catalog.meta(row)) for row in (1, 2)] == [{"split": "train", "text": "runs"}, {"split": "val"}]
    assert rows("set", where={"split": "val"}) == [("set/val/dog/3.mp4", 1)]


def test_videos_that_metadata_leaves_out_are_named_and_another_table_is_ignored():
    touch("set/1.mp4", "set/2.mp4")
    Path("set/metadata.csv").write_text("camera,lens\nfront,wide\n")
    assert len(rows("set")) == 2
    Path("set/metadata.csv").write_text("file_name\n1.mp4\n")
    with pytest.warns(UserWarning, match="leaves out 1 of the folder's videos, such as set/2.mp4"):
        assert rows("set") == [("set/1.mp4", None)]


def test_a_validation_folder_that_lacks_a_class_needs_classes():
    touch("set/train/cat/1.mp4", "set/train/dog/2.mp4", "set/train/notes/a.txt", "set/val/dog/3.mp4")
    with pytest.raises(sf.UsageError, match=r"val has no videos of 'cat', which .*train has.*classes="):
        sf.clips("set/val")
    assert rows("set/val", classes=sf.clips("set/train").classes) == [("set/val/dog/3.mp4", 1)]
    touch("set/val/cat/4.mp4", "set/test/unlabelled/5.mp4")
    assert sf.clips("set/val").classes == ("cat", "dog")


def test_fingerprints_that_version_1_saved_with_other_labels_still_match():
    touch("set/train/cat/1.mp4", "set/test/dog/2.mp4", "told/1.mp4", "told/2.mp4")
    Path("told/metadata.csv").write_text("file_name,label\n1.mp4,cat\n2.mp4,dog\n")
    by_split = find_videos([("set/test/dog/2.mp4", "test"), ("set/train/cat/1.mp4", "train")])
    assert find_videos("set").had_fingerprint(by_split.fingerprint)
    assert find_videos("told").had_fingerprint(find_videos("told/*.mp4").fingerprint)
    actions = [{"path": "a.mp4", "action": [0.5, 1]}]
    assert find_videos(actions).had_fingerprint(find_videos([("a.mp4", [0.5, 1])]).fingerprint)


def test_a_folder_keeps_its_order_and_its_fingerprint_whatever_the_order_of_its_metadata():
    touch("set/cat/1.mp4", "set/dog/2.mp4", "set/dog/3.mp4")
    plain = find_videos("set")
    Path("set/metadata.csv").write_text("file_name,size\ndog/3.mp4,3\ncat/1.mp4,1\ndog/2.mp4,2\n")
    catalog = find_videos("set", weights="size")
    assert catalog.entries == plain.entries and catalog.had_fingerprint(plain.fingerprint)
    assert [catalog.meta(row)["size"] for row in range(3)] == ["1", "2", "3"]
    assert catalog.weights * 6 == pytest.approx([1, 2, 3])
    assert rows("set", where={"size": [3, 1]}) == [("set/cat/1.mp4", 0), ("set/dog/3.mp4", 1)]


def test_a_validation_folder_whose_own_class_would_shift_the_others_needs_classes():
    touch("set/train/cat/1.mp4", "set/train/dog/2.mp4", "set/val/cat/3.mp4", "set/val/dog/4.mp4", "set/val/owl/5.mp4")
    assert sf.clips("set/val").classes == ("cat", "dog", "owl")
    touch("set/val/ant/6.mp4")
    with pytest.raises(sf.UsageError, match=r"val has videos of 'ant', which .*train lacks.*classes="):
        sf.clips("set/val")
    assert sf.clips(["set/train", "set/val"]).classes == ("ant", "cat", "dog", "owl")
