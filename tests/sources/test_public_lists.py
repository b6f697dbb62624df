"""Lists in the forms of public datasets, the options that say how to read them, and which rows are drawn."""

import json
import pickle
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import streamflow as sf
from streamflow.errors import UsageError
from streamflow.sources.dataset.catalog import Entry, find_videos
from streamflow.sources.dataset.formats import large_table
from tests.footage import make_video
from tests.sources.test_catalog import in_an_empty_folder, touch  # noqa: F401
from tests.sources.test_manifest import read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = "set/run/x.mp4", "set/sit/y.mp4"
FORMS = {
    "a frame count": ("x 120 7\ny 95 2\n", [Entry(X, 7), Entry(Y, 2)], {"frames": "120", "label": "7"}),
    "several labels": (
        "run/x.mp4 1 6\nsit/y.mp4 2 3 9\n",
        [Entry(X, [1, 6]), Entry(Y, [2, 3, 9])],
        {"label": ["1", "6"]},
    ),
    "many labels": ("run/x.mp4 1\nsit/y.mp4 2 3 9 11\n", [Entry(X, [1]), Entry(Y, [2, 3, 9, 11])], {"label": ["1"]}),
    "seconds and frames": (
        "video_id,start_timestamp,stop_timestamp,start_frame,stop_frame\nx,00:00:03.50,00:00:04.00,35,40\n",
        [Entry(X, None, 3.5, 4.0)],
        {"video_id": "x", "start_frame": "35", "stop_frame": "40"},
    ),
    "an id column": ("id,room\ny,attic\n", [Entry(Y)], {"id": "y", "room": "attic"}),
    "an id key": ('[{"id": "y", "label": "sit", "hand": 2}]', [Entry(Y, 0)], {"id": "y", "label": "sit", "hand": 2}),
    "a key for each video": (
        '{"version": "1", "database": {"x": {"subset": "val", "url": "https://example.test/x", "annotations":\n'
        '[{"segment": [1, 2], "label": "run"}, {"segment": [4, 6], "label": "hop"}]}}}',
        [Entry(X, 1, 1.0, 2.0), Entry(X, 0, 4.0, 6.0)],
        {"subset": "val", "label": "run", "url": "https://example.test/x"},
    ),
    "captions by video": (
        '{"y": {"timestamps": [[0, 3]], "sentences": ["sits down"]}}',
        [Entry(Y, None, 0.0, 3.0)],
        {"sentence": "sits down"},
    ),
    "boxes": (
        "x,0904,0.2,0.3,0.5,1.0,17,4\n",
        [Entry(X, 17)],
        {"times": [904], "x1": "0.2", "y1": "0.3", "x2": "0.5", "y2": "1.0", "label": "17", "person": "4"},
    ),
    "bounds from the end": ("run/x.mp4 3 -4 -0.5\n", [Entry(X, 3, -4.0, -0.5)], {}),
    "line breaks": (
        'caption,path\n"runs,\nas in y.mp4",run/x.mp4\n"sits\n\ndown",sit/y.mp4',
        [Entry(X), Entry(Y)],
        {"caption": "runs,\nas in y.mp4"},
    ),
    "cameras": (
        'times,cameras\n"[0.5, 1]","{""top"": ""run/x.mp4"", ""hand"": {""path"": ""sit/y.mp4"", ""start"": 2}}"\n',
        [Entry(X)],
        {"times": [0.5, 1], "cameras": {"top": X, "hand": {"path": Y, "start": 2}}},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_list_reads_rightly_by_itself_or_with_the_columns_that_its_message_suggests(form):
    touch(X, Y)
    text, entries, meta = FORMS[form]
    try:
        catalog = read(text)
    except UsageError as problem:
        catalog = read(text, columns=json.loads(re.search(r"columns=(\[.*?\]|\{.*?\})", str(problem))[1]))
    assert list(catalog.entries) == entries
    assert dict(catalog.meta(0) or {}) == pickle.loads(pickle.dumps(catalog.meta(0) or {})) == meta


def test_a_list_that_can_mean_several_things_is_refused_with_the_columns_for_each():
    with pytest.raises(UsageError, match="line 1: the numbers can mean several things") as refusal:
        read("a.mp4 4 2\n")
    meanings = [read("a.mp4 4 2\n", columns=json.loads(each)) for each in re.findall(r"=(\[.*?\])", str(refusal.value))]
    assert [catalog.entries[0][1:3] for catalog in meanings] == [(2, None), ([4, 2], None), (4, 2.0)]
    assert list(read("a.mp4 4 2 5\n").entries) == [Entry("set/a.mp4", 4, 2.0, 5.0)]


@pytest.mark.parametrize("text", ["sit/y.mp4 2\nrun/x.mp4 1\n", "sit/y.mp4\nrun/x.mp4\n"])
def test_a_numbered_file_of_classes_gives_numbers_from_0(text):
    Path("classes.txt").write_text("1 run\r\n2 sit\r\n")
    catalog = read(text, classes="classes.txt")
    assert (list(catalog.entries), catalog.classes) == ([Entry(Y, 1), Entry(X, 0)], ("run", "sit"))


def test_classes_whose_names_start_with_their_numbers_stay_names():
    Path("classes.txt").write_text("1 run\n2 sit\n")
    assert find_videos([("a.mp4", "2 sit")], classes="classes.txt").classes == ("1 run", "2 sit")


def test_a_negative_bound_counts_from_the_end():
    make_video("set/a.mp4", 50)
    read("a.mp4 0 -1.2 -1\n")
    (clip,) = sf.clips("set/list.csv", 5) | sf.decode()
    assert clip.indices.tolist() == [20, 21, 22, 23, 24]


def test_root_and_columns_say_where_the_videos_are():
    touch("far/deep/7.webm")
    options = {"root": "far", "columns": {"path": "take", "label": "verb"}}
    meant = [Entry("far/deep/7.webm", 3)]
    assert list(read("take,verb,file\n7,3,notes.doc\n", **options).entries) == meant
    assert list(find_videos([{"take": 7, "verb": 3}], **options).entries) == meant
    assert list(find_videos([("deep/7.webm", 3)], root="far").entries) == meant


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({f"key {n}": [n] for n in range(9000)}),
        ",".join(["label", *(f"column{n}" for n in range(9000))]) + "\n1\n",
        f"path,start\na.mp4,{'x' * 90000}\n",
        f"{'x' * 90000} 1\n",
    ],
    ids=["keys", "columns", "a cell", "a name"],
)
def test_no_message_is_long(text):
    with pytest.raises(UsageError) as caught:
        read(text)
    assert len(str(caught.value)) < 600


SPLITS = "path,label,split,fold,share\na.mp4,cat,train,1,1\nb.mp4,dog,train,2,3\nc.mp4,dog,val,1,0\nd.mp4,,test,1,0\n"


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ({"split": "val"}, [("c", 1)]),
        ({"split": ["train", "val"], "fold": 1}, [("a", 0), ("c", 1)]),
        ({"Split": "val"}, [("c", 1)]),
        ({"label": "dog"}, [("b", 1), ("c", 1)]),
        ({"split": "test"}, [("d", None)]),
        ({"share": lambda share: float(share) > 2}, [("b", 1)]),
        (lambda row: row["path"].endswith("b.mp4") and row["label"] == "dog", [("b", 1)]),
    ],
)
def test_where_chooses_rows_and_class_numbers_stay(where, rows):
    catalog = read(SPLITS, where=where)
    assert [(Path(entry.path).stem, entry.label) for entry in catalog.entries] == rows
    assert catalog.classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"spilt": "val"}}, "no column 'spilt', only 'path', 'label', 'split'"),
        ({"where": {"split": "dev"}}, "no row matches.*'train', 'val', 'test'"),
        ({"where": {"split": ["train", "vla"]}}, "no row matches 'vla'"),
        ({"where": {"split": "val", "fold": 2}}, "no row matches"),
        ({"where": {"split": "val"}, "weights": "share"}, "not all 0"),
        ({"where": {"split": "val"}, "weights": "split"}, "a column of numbers"),
        ({"where": {"split": "val"}, "weights": [1, 2]}, "has 2 numbers"),
        ({"columns": {"label": "verb"}}, "line 1: columns= names 'verb'"),
        ({"columns": {"lable": "split"}}, "columns= maps path, label"),
        ({"root": "nowhere"}, "no such folder"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        read(SPLITS, **options)


def test_weights_are_refused_where_each_video_must_come_once():
    with pytest.raises(UsageError, match="each video once"):
        sf.clips([{"path": "a.mp4", "share": 1}], weights="share", shard_by="video")


def drawn(videos, **options):
    return Counter(request.path for request in sf.clips(videos, sampling="random", shuffle=True, **options))


def test_weights_give_each_row_item_or_class_its_share():
    touch(*(f"many/cat/{n}.mp4" for n in range(9)), *(f"few/dog/{n}.mp4" for n in range(3)))
    rows = [{"path": f"{n}.mp4", "share": share} for n, share in enumerate([0, 1, 3, 0])]
    assert drawn(rows, weights="share") == drawn(rows, weights=[0, 2, 6, 0]) == {"1.mp4": 1, "2.mp4": 3}
    for weights, few in (([1, 3], 3), ("balanced", 2)):
        counts = drawn(["many", "few"], weights=weights)
        assert [counts[f"few/dog/{n}.mp4"] for n in range(3)] == [few] * 3 and counts.total() == 12


HEADER = "path,label,start,end,caption,split\n"
LARGE = {
    "plain": HEADER + "".join(f"v/{n}.mp4,c{n % 7},{n},{n + 0.5},text {n},{'ab'[n % 2]}\n" for n in range(90)),
    "quotes": ("\ufeff" + HEADER + '"v/a, é.mkv","x ""y""",0,1,"one,\n""two""",a\n\nv/b.mp4,z,1,2,,b\n' * 30),
    "spaces": "".join(f"v/{n}.avi {n % 11}\r\n" for n in range(90)),
    "tabs": "title\nurl\tcaption\n" + "".join(f"https://example.test/{n}.mp4\tit is {n}\n" for n in range(90))[:-1],
}


@pytest.fixture
def every_table_is_large(monkeypatch):
    def switch():
        monkeypatch.setattr(large_table, "LEAST_BYTES", 0)
        monkeypatch.setattr(large_table, "_BLOCK_BYTES", 200)

    return switch


def contents(catalog):
    return (
        list(catalog.entries),
        [dict(catalog.meta(row) or {}) for row in range(len(catalog.entries))],
        catalog.classes,
    )


@pytest.mark.parametrize("form", LARGE)
def test_a_table_that_is_left_on_disk_reads_the_same(form, every_table_is_large, monkeypatch):
    pytest.importorskip("pyarrow")
    options = {"where": {"split": "a"}, "weights": "balanced"} if "split" in LARGE[form] else {}
    plain = read(LARGE[form], **options)
    every_table_is_large()
    large = read(LARGE[form], **options)
    assert not isinstance(large.entries, list) and large.remote == plain.remote
    assert contents(large) == contents(pickle.loads(pickle.dumps(large))) == contents(plain)
    assert large.had_fingerprint(plain.fingerprint)
    assert large.weights is None or (large.weights == plain.weights).all()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    without = read(LARGE[form], **options)
    assert contents(without) == contents(plain) and without.fingerprint == large.fingerprint


@pytest.mark.parametrize(
    "row",
    [
        "v/z.mp4,c1,5,4,t,a",
        "v/z.mp4,,1,2,t,a",
        'v/z.mp4,c1,1,2,"t,a',
        "v/z.mp4,c1,1,2,t,a,7",
        "# v/z.mp4,c1,1,2,t,a",
        'v/z.mp4,c1,1,2,5" tall,a',
        "v/z.mp4, c1 ,1,00:02,t,a",
        HEADER.strip(),
        ",,,,,",
        'v/z.mp4, "c1",1,2,t,a',
        "\ufeffv/z.mp4,c1\u200b,1,2,t,a",
        "v/z.mp4,c1,1,2,t,a\rv/y.mp4,c1,1,2,t,a",
        "v/z.mp4,c1,1,2,\0,a",
        'v/z.mp4,c1,1,2,"t\nv/y.mp4,c1,1,2,t,a",a',
    ],
)
def test_an_odd_row_in_a_large_table_has_the_same_result_or_error(row, every_table_is_large):
    def outcome():
        try:
            return contents(read(LARGE["plain"] + row + "\nv/last.mp4,c2,0,1,t,b\n"))
        except UsageError as error:
            return str(error)

    plain = outcome()
    every_table_is_large()
    assert outcome() == plain


def test_a_large_table_that_is_rewritten_during_a_run_says_so(every_table_is_large):
    pytest.importorskip("pyarrow")
    every_table_is_large()
    catalog = read(LARGE["plain"])
    read(LARGE["spaces"])
    with pytest.raises(UsageError, match="changed while it was being read"):
        catalog.entries[3]


def test_a_blank_weight_is_named():
    with pytest.raises(sf.UsageError, match="blank cells"):
        sf.clips([{"path": "a.mp4", "share": 1}, {"path": "b.mp4", "share": None}], weights="share")


@pytest.mark.parametrize("action", [np.ones((4, 2)), [0.5, 1], "[0.5, 1]", "0.5 1"], ids=repr)
def test_an_array_of_actions_is_a_label_only_if_columns_says_so(action):
    catalog = find_videos([{"path": "a.mp4", "action": action}])
    assert catalog.entries[0].label is None and catalog.meta(0)["action"] is action
    assert find_videos([{"path": "a.mp4", "action": action}], columns={"label": "action"}).entries[0].label is not None


def test_the_column_that_becomes_the_label_stays_in_meta():
    catalog = read("path,action\na.mp4,sit down\n")
    assert (catalog.entries[0].label, dict(catalog.meta(0))) == (0, {"action": "sit down"})


@pytest.mark.parametrize("column", ["times", "indices"])
def test_a_column_of_frames_that_no_sampling_uses_is_refused(column):
    rows = [{"path": "a.mp4"}, {"path": "b.mp4", column: [1, 2]}]
    for source in (sf.clips, lambda *videos, **options: sf.streams(*videos, 1, 4, **options)):
        with pytest.raises(UsageError, match=f"the rows have '{column}'"):
            source(rows)
        assert len(source(rows, columns={column: None}).videos) == 2
