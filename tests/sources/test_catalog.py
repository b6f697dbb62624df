import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from streamflow.errors import UsageError
from streamflow.sources.dataset.catalog import Entry, find_videos


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def rows(videos, **options):
    return [(entry.path, entry.label) for entry in find_videos(videos, **options).entries]


def paths(videos):
    return [path for path, _ in rows(videos)]


@pytest.mark.parametrize("videos", ["v", "v/", Path("v"), "v/**/*.mp4", "v/**", "v/*", ["v"]])
def test_a_folder_per_class_gives_sorted_files_and_class_numbers(videos):
    touch("v/dog/b.mp4", "v/dog/a.MP4", "v/cat/deep/c.mp4")
    touch("v/README.md", "v/dog/._a.mp4", "v/.trash/x.mp4", "v/__MACOSX/dog/b.mp4", "v/annotations/train.csv")
    assert rows(videos) == [("v/cat/deep/c.mp4", 0), ("v/dog/a.MP4", 1), ("v/dog/b.mp4", 1)]
    assert find_videos(videos).classes == ("cat", "dog")


def test_videos_in_no_class_folder_have_no_label():
    touch("v/a.mp4", "v/dog/b.mkv")
    assert rows("v") == [("v/a.mp4", None), ("v/dog/b.mkv", 0)]
    assert rows("v/dog/*.mkv") == [("v/dog/b.mkv", None)]
    assert find_videos("v/dog").classes is None


def test_folders_named_by_numbers_are_classes_in_order_of_value():
    touch("v/1/a.mp4", "v/2/a.mp4", "v/10/a.mp4")
    assert find_videos("v").classes == ("1", "2", "10")
    assert rows("v") == [("v/1/a.mp4", 0), ("v/10/a.mp4", 2), ("v/2/a.mp4", 1)]
    assert rows([("x.mp4", 10)], classes=("1", "2", "10")) == [("x.mp4", 2)]


def test_links_are_followed_and_a_loop_ends():
    touch("store/a.mp4", "v/cat/b.mp4")
    Path("v/dog").symlink_to("../store")
    Path("v/cat/up").symlink_to("..")
    assert paths("v") == ["v/cat/b.mp4", "v/dog/a.mp4"]


@pytest.mark.parametrize(
    "name", ["a b.mp4", "café.mp4", "clip [1].mp4", "12:30.mp4", "-i.mp4", "http:a.mp4", "why?.mp4", "~a.mp4", "#1.mp4"]
)
def test_an_awkward_name_is_just_a_name(name):
    touch(name, "clip 1.mp4", "whys.mp4")
    Path("list.txt").write_text(f"{name} 3\n", encoding="utf-8")
    assert paths(name) == paths([name]) == paths("list.txt") == [name]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("set [2020]/*.mp4", ["set [2020]/a1.mp4", "set [2020]/a2.mp4", "set [2020]/b [hd].mp4"]),
        ("set [2020]/a[!2].mp4", ["set [2020]/a1.mp4"]),
        ("*/a[2-9].*", ["set [2020]/a2.mp4"]),
        ("*/* [hd].mp4", ["set [2020]/b [hd].mp4"]),
        ("**/?.bin", ["set [2020]/sub/c.bin"]),
    ],
)
def test_globs_match_as_people_mean_them(pattern, found):
    touch(*(f"set [2020]/{name}" for name in ("a1.mp4", "a2.mp4", "a2.txt", "b [hd].mp4", "sub/c.bin", "sub/d.mp4")))
    assert paths(pattern) == found


def test_a_list_keeps_its_order_its_repeats_and_its_missing_files():
    touch("v/b.mp4", "v/a.mp4")
    url = "https://example.test/a.mp4?token=1*"
    videos = ["z.mp4", "v", Path("z.mp4"), url, "gone [1].mp4", "s3://bucket/a.mp4"]
    assert paths(videos) == ["z.mp4", "v/a.mp4", "v/b.mp4", "z.mp4", url, "gone [1].mp4", "s3://bucket/a.mp4"]


def test_tuples_and_dicts_give_labels_and_segments():
    touch("dogs/d.mp4")
    videos = [
        ("a.mp4", "cat"),
        ("dogs", "dog"),
        {"path": Path("b.mp4"), "label": "cat", "start": 1, "end": 2.5},
        {"path": "c.mp4", "start_frame": np.int64(3), "end_frame": 9},
    ]
    assert list(find_videos(videos).entries) == [
        Entry("a.mp4", 0),
        Entry("dogs/d.mp4", 1),
        Entry("b.mp4", 0, 1.0, 2.5),
        Entry("c.mp4", None, None, None, 3, 9),
    ]


@pytest.mark.parametrize("label", [7, -1, 0.5, [1, 4], True])
def test_a_label_that_is_not_a_name_stays_as_it_is(label):
    ((_, found),) = rows([("a.mp4", label)])
    assert found == label and type(found) is type(label)


@pytest.mark.parametrize("classes", [["dog", "bird", "cat"], {"cat": 2, "dog": 0, "bird": 1}, "classes.txt"])
def test_classes_keep_the_numbers_of_a_set_that_lacks_some(classes):
    touch("val/cat/a.mp4", "val/dog/b.mp4")
    Path("classes.txt").write_text("dog\r\nbird\r\ncat\r\n\r\n", encoding="utf-8-sig")
    assert rows("val", classes=classes) == [("val/cat/a.mp4", 2), ("val/dog/b.mp4", 0)]


def test_a_name_spelled_by_macos_or_padded_is_the_same_class():
    videos = [("a.mp4", "caf\u00e9 au lait"), ("b.mp4", " cafe\u0301\u00a0au lait")]
    assert rows(videos) == rows(videos, classes=["cafe\u0301 au lait"]) == [("a.mp4", 0), ("b.mp4", 0)]


def test_names_that_differ_only_in_case_are_questioned_unless_listed():
    videos = [("a.mp4", "dog"), ("b.mp4", "Dog")]
    with pytest.warns(UserWarning, match="'Dog' and 'dog' are counted as two classes"):
        find_videos(videos)
    with warnings.catch_warnings(action="error"):
        assert rows(videos, classes=["dog", "Dog"]) == [("a.mp4", 0), ("b.mp4", 1)]


@pytest.mark.parametrize(
    ("videos", "classes", "message"),
    [
        ("gone.mp4", None, "gone.mp4: there is no such file"),
        (["a.mp4", "vidoes"], None, "vidoes: there is no such file"),
        ("v/*.avi", None, "no video matches"),
        (["a.mp4", "v/*.avi"], None, "no video matches"),
        ("notes", None, "there are no videos"),
        ("notes/list.xlsx", None, "Save this one as CSV"),
        ([], None, "empty"),
        ("", None, "must be a file"),
        (None, None, "not NoneType"),
        (b"v", None, "not bytes"),
        (["a.mp4", 3], None, "item 1: expected a path"),
        ([{"label": 1}], None, 'item 0: there is no "path"'),
        ([{"path": "a.mp4", "start": 2, "end": 2}], None, "item 0: the segment is empty"),
        ([{"path": "a.mp4", "start": 0, "end_frame": 2}], None, "both in seconds and in frames"),
        ([{"path": "a.mp4", "start_frame": 1.5}], None, "whole number"),
        ([("a.mp4", "cat"), ("b.mp4", 0)], None, "item 1: the label 0 is not a name"),
        ("v", ["dog"], "v/cat/a.mp4: the label 'cat' is not one of"),
        ([("a.mp4", 2)], ["cat", "dog"], "the label 2 is not one of the 2 classes"),
        ("v", ["cat", "cat"], "'cat' twice"),
        ("v", {"cat": 1}, "no gap"),
        ("nothing://me:secret@host/*.mp4", None, r"//\*\*\*@host/: needs fsspec"),
    ],
)
def test_a_mistake_is_named(videos, classes, message):
    touch("v/cat/a.mp4", "notes/list.xlsx")
    with pytest.raises(UsageError, match=message):
        find_videos(videos, classes=classes)


def test_fsspec_folders_globs_and_manifests_are_listed(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    root = f"memory://{tmp_path.name}"
    for name, data in {"cat/a.mp4": b"", "dog/b.mkv": b"", "dog/.c.mkv": b"", "list.csv": b"dog/b.mkv,4"}.items():
        memory.pipe(f"{root}/{name}", data)
    assert rows(root) == [(f"{root}/cat/a.mp4", 0), (f"{root}/dog/b.mkv", 1)]
    assert paths(f"{root}/*/*.mkv") == [f"{root}/dog/b.mkv"]
    assert rows(f"{root}/list.csv") == [(f"{root}/dog/b.mkv", 4)]


def test_the_fingerprint_survives_a_move_and_opens_no_file(tmp_path):
    touch("here/cat/a.mp4", "here/dog/b.mp4")
    before = find_videos("here").fingerprint
    shutil.move("here", "there")
    catalogs = [find_videos(videos) for videos in (tmp_path / "there", "./there", "there/../there/*/*.mp4")]
    shutil.rmtree("there")
    assert {catalog.fingerprint for catalog in catalogs} == {before}


def test_the_fingerprint_tells_datasets_apart():
    datasets = [
        [("a.mp4", 0), ("b.mp4", 1)],
        [("b.mp4", 1), ("a.mp4", 0)],
        [("a.mp4", 0), ("c.mp4", 1)],
        [("a.mp4", 1), ("b.mp4", 0)],
        [("a.mp4", "cat"), ("b.mp4", "dog")],
        [("a.mp4", 0), ("b.mp4", 1, 0, 5)],
        [("a.mp4", 0), {"path": "b.mp4", "label": 1, "start_frame": 0, "end_frame": 5}],
        [("a.mp4", np.zeros(2000)), ("b.mp4", 1)],
        [("a.mp4", np.eye(2000)[1000]), ("b.mp4", 1)],
        ["http://example.test/get?id=1"],
        ["http://example.test/get?id=2"],
    ]
    assert len({find_videos(videos).fingerprint for videos in datasets}) == len(datasets)


def test_a_url_signed_anew_keeps_its_fingerprint():
    first, second = (find_videos(f"https://example.test/a.mp4?Expires={time}") for time in (1, 2))
    assert first.fingerprint == second.fingerprint


def test_file_and_data_uris_are_videos_wherever_paths_are(tmp_path):
    touch("my set/cat/a.mp4")
    folder, data = tmp_path / "my set", "data:video/mp4;base64,AAAA"
    Path("list.csv").write_text(f'path\n{(folder / "cat/a.mp4").as_uri()}\n"{data}"\n')
    assert paths("list.csv") == paths([folder.as_uri(), data]) == [f"{folder}/cat/a.mp4", data]
    assert rows([("cat/a.mp4", 1)], root=folder.as_uri()) == [(f"{folder}/cat/a.mp4", 1)]
