import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from streamflow.errors import UsageError
from streamflow.sources.dataset.catalog import Entry, find_videos
from streamflow.sources.dataset.formats.manifest import manifest_text
from tests.sources.test_catalog import in_an_empty_folder, touch  # noqa: F401

PLAIN = "path,label,start,end\nv/a one.mp4,playing guitar,0.5,2\nv/café.mkv,archery,61,62.25\n"
MEANT = [Entry("set/v/a one.mp4", 1, 0.5, 2.0), Entry("set/v/café.mkv", 0, 61.0, 62.25)]
BODY = PLAIN.partition("\n")[2]
RECORDS = [
    '{"path": "v/a one.mp4", "label": "playing guitar", "start": 0.5, "end": 2}',
    '{"Video": "v/café.mkv", "class": "archery", "start_time": "61", "end_time": 62.25, "fps": 30}',
]
SAVED_AS = {
    "plain": PLAIN,
    "bom and crlf": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac lines": PLAIN.replace("\n", "\r"),
    "utf-16 tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": "sep=;\n" + PLAIN.replace(",", ";").replace("0.5", "0,5").replace("2.25", "2,25"),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in PLAIN.splitlines()),
    "padding": PLAIN.replace(",", " , "),
    "blank rows": "\n" + PLAIN.replace("\n", "\n,,,\n\n"),
    "title": "Video list,,,\nExported 2024\n\n" + PLAIN,
    "title that is a column's name": "Labels\n" + PLAIN,
    "comments": "# made by a script\n# " + PLAIN + "# v/old.mp4,archery,1,2\n",
    "header case": "File Name,CLASS,Start (s),endTime\n" + BODY,
    "unknown path column": "recording,label,start,end\n" + BODY,
    "no header": BODY,
    "title and no header": "Training set 2024\n" + BODY,
    "two files joined": PLAIN.replace("v/café", "\ufeffpath,label,start,end\nv/café"),
    "other columns": ',end,note,label,path,start\n0,2,"two\nlines",playing guitar,v/a one.mp4,0.5\n'
    "1,62.25,,archery,v/café.mkv,61",
    "clock times": PLAIN.replace("61,62.25", "00:01:01,1:02.25"),
    "backslashes": PLAIN.replace("/", "\\"),
    "accents from macOS": PLAIN.replace("é", "e\u0301"),
    "spaces": BODY.replace(",", " "),
    "spaces under a header": PLAIN.replace(",", "  "),
    "spaces and quotes": '"v/a one.mp4" "playing guitar" 0.5 2\n\'v/café.mkv\' archery 61 62.25\n',
    "json lines": "\ufeff" + "\r\n\r\n".join(RECORDS),
    "json array": "[\n" + ",\n".join(RECORDS) + "\n]",
}


def read(text, name="set/list.csv", **options):
    touch(name)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return find_videos(name, **options)


def labelled(*labels, **options):
    catalog = read("path;label\n" + "".join(f"a.mp4;{label}\n" for label in labels), **options)
    return [entry.label for entry in catalog.entries], catalog.classes


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_manifest_means_the_same_however_it_was_saved(form):
    touch(*(entry.path for entry in MEANT))
    catalog = read(SAVED_AS[form])
    assert list(catalog.entries) == MEANT
    assert catalog.classes == ("archery", "playing guitar")


def test_a_dali_file_list_keeps_its_integers_and_takes_seconds():
    catalog = read("a.mp4 7\n/data/b, c; 2.avi 0 5 10.5\nd.mp4 12 3\n", "set/list.txt")
    assert list(catalog.entries) == [
        Entry("set/a.mp4", 7),
        Entry("/data/b, c; 2.avi", 0, 5.0, 10.5),
        Entry("set/d.mp4", 12, 3.0),
    ]
    assert catalog.classes is None


@pytest.mark.parametrize("row", ["{} {}", '"{} {}"', "{} {},", "{}\t{}", "{},{}"])
def test_path_and_label_survive_a_spreadsheet(row):
    catalog = read(f"{row.format('a b.mp4', 3)}\n{row.format('c.mp4', 1)}\n")
    assert list(catalog.entries) == [Entry("set/a b.mp4", 3), Entry("set/c.mp4", 1)]


def test_a_first_row_with_an_unusual_file_is_not_taken_for_a_title():
    assert [entry.path for entry in read("a.bin 0\nb.mp4 1\nc.mp4 1\n").entries][:2] == ["set/a.bin", "set/b.mp4"]


def test_segments_may_be_in_frames_or_open_ended():
    catalog = read("path\tstart_frame\tend_frame\na.mp4\t3\t30.0\nb.mp4\t5\t\nc.mp4\n")
    assert [entry[4:] for entry in catalog.entries] == [(3, 30), (5, None), (None, None)]


@pytest.mark.parametrize("manifest", ["k/train.csv", "k/annotations/train.csv"])
def test_kinetics_ids_are_found_and_trimmed_files_are_not_cut_again(manifest, tmp_path):
    touch("k/train/archery/--a_000417_000427.mp4", "k/train/b.mkv")
    text = "label,youtube_id,time_start,time_end,split\narchery,--a,417,427,train\nyoga,b,5,15,train\nyoga,c,0,10,train"
    entries = read(text, manifest).entries
    assert [entry._replace(path=str(Path(entry.path).absolute().relative_to(tmp_path))) for entry in entries] == [
        Entry("k/train/archery/--a_000417_000427.mp4", 0),
        Entry("k/train/b.mkv", 1, 5.0, 15.0),
        Entry("k/c_000000_000010.mp4", 1),
    ]


def test_names_without_an_extension_are_found_and_never_guessed_between():
    touch("set/videos/007.webm")
    assert list(read("007 5\n").entries) == [Entry("set/videos/007.webm", 5)]
    touch("set/other/007.mp4")
    with pytest.raises(UsageError, match=r"line 1: '007' could be other/007\.mp4 or videos/007\.webm"):
        read("007 5\n")


@pytest.mark.parametrize(
    ("written", "labels", "classes"),
    [
        (["10", "2", "-1"], [10, 2, -1], None),
        (["0.5", "3"], [0.5, 3.0], None),
        (["007", "7", "010"], [0, 1, 2], ("007", "7", "010")),
        (["0" + "9" * 5000, "10"], [1, 0], ("10", "0" + "9" * 5000)),  # more digits than int() takes
        (["1e3", "2e3"], [0, 1], ("1e3", "2e3")),
        (["1.1", "1.10"], [0, 1], ("1.1", "1.10")),
        (["NA", "EU", "None", "true"], [1, 0, 2, 3], ("EU", "NA", "None", "true")),
        (["cat", "180", "dog", "-1"], [1, 0, 2, -1], ("180", "cat", "dog")),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_label_is_never_retyped_by_accident(written, labels, classes):
    found = labelled(*written)
    assert found == (labels, classes)
    assert list(map(type, found[0])) == list(map(type, labels))


def test_a_stray_word_among_numbers_is_pointed_out():
    with pytest.warns(UserWarning, match="line 4: the label 'about 3' is not a plain number"):
        assert labelled("1", "2", "about 3") == ([0, 1, 2], ("1", "2", "about 3"))


def test_classes_say_whether_digits_are_names():
    assert labelled("180", classes=["cat", "180"])[0] == [1]
    assert labelled("1", "0", classes=["cat", "dog"])[0] == [1, 0]
    assert labelled("1", "2", "NA", classes=["NA", "2", "1"])[0] == [2, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no videos"),
        ("path,label\n", "lists no videos"),
        (b"PK\x03\x04\x00\x00", "not text"),
        ("path,label\na.mp4,1\n,2\n", "line 3: there is no path"),
        ("path,label\n\na.mp4,1\nb.mp4,\n", "line 4: there is no label"),
        ("path,label\na.mp4,1\nb.mp4,2\nc.mp4,#N/A\n", "line 4: the label '#N/A' is not a plain number"),
        ("path;label\na.mp4;0,5\n", "line 2: the label '0,5' is not a plain number"),
        ("path,label\na, b.mp4,1\n", "line 2: there are 3 values, but the header has 2"),
        ('path,label\na.mp4,"cat\nb.mp4,dog\n', "line 2: a quote is not closed"),
        ("path,label\na.mp4,1\nb.mp4,1\nTotal,2\n", "line 4: 'Total' is not a file"),
        ("path,label,label\na.mp4,1,2\n", "line 1: there are two columns"),
        ("path,start_ms,end_ms\na.mp4,1,2\n", "line 1: 'start_ms' looks like a segment's bound"),
        ("thing,length\na.mp4,12\n", "line 1: the columns can't be told apart"),
        ("cat,a.mp4\n", "line 1: the columns can't be told apart"),
        ("label,length\ncat,12\n", "line 1: none of the columns"),
        ("path;start\na.mp4;1,250\n", "line 2: start '1,250' could be 1.250 or 1250"),
        ("path,start_frame\na.mp4,1.000\n", "line 2: start_frame must be a whole number"),
        ("path,start,end\na.mp4,NaN,2\n", "line 2: start must be"),
        ("path,start,end\na.mp4,-5,-1\n", "line 2: start must be 0 or more"),
        ("a.mp4 1 5 4\n", "line 1: the segment is empty"),
        ("a.mp4 1 2 3 4\n", "line 1: there are 5 values"),
        pytest.param('{"path": "a.mp4", "x": ' + "[" * 900 + "]" * 900 + "}\n", "line 1: .* nested", id="deep"),
        ('[{"id": 1, "video": "a.mp4"}, {"id": 2}]', "item 2: this row names no video"),
        ('[{"id": 1}, {"id": 2, "video": "a.mp4"}]', "item 1: this row names no video"),
        ("label,youtube_id\ncat,abc\n", "line 2: no video named 'abc'"),
        ('{"path": "a.mp4"}\n{"path": "b.mp4"\n', "line 2: this is not one JSON value"),
        ('{"path": "a.mp4", "label": 1}\n{"path": "b.mp4"}\n', "line 2: there is no label"),
        ('{"path": "a.mp4", "label": 1}\n{"path": "b.mp4", "label": "1"}\n', "line 1: the label 1 is not a name"),
        ('{"streamflow_manifest": 3}\n', "line 1: the manifest has version 3"),
    ],
)
def test_a_problem_is_named_with_its_file_and_line(text, message):
    with pytest.raises(UsageError, match=rf"^set/list\.csv.*{message}"):
        read(text)


def test_an_unknown_class_is_named_with_its_line():
    with pytest.raises(UsageError, match="line 3: the label 'cow' is not one of"):
        labelled("cat", "cow", classes=["cat", "dog"])


def test_our_own_manifest_keeps_class_numbers_that_no_row_uses():
    entries = [Entry("a.mp4", 2, 0.1, 0.7), Entry("b.mp4", None, None, None, 3, 9), Entry("c.mp4", -1)]
    catalog = read(manifest_text(entries, ("yak", "dog", "cat")), "manifest.jsonl")
    assert (list(catalog.entries), catalog.classes) == (entries, ("yak", "dog", "cat"))
    assert find_videos("manifest.jsonl", classes=["cat"]).entries[0].label == 0


def test_paths_in_a_manifest_on_a_web_server_are_relative_to_it(tmp_path):
    read("a.mp4\nhttps://example.test/b.mp4?x=1\n/c.mp4\n")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        root = f"http://127.0.0.1:{server.server_port}"
        entries = find_videos(f"{root}/set/list.csv").entries
        thread.join()
    assert [entry.path for entry in entries] == [f"{root}/set/a.mp4", "https://example.test/b.mp4?x=1", f"{root}/c.mp4"]


@pytest.mark.parametrize(("encoding", "label"), [("cp1252", "café"), ("cp1251", "бег"), ("shift_jis", "走る")])
def test_another_encoding_is_named_and_never_guessed(encoding, label):
    text = f"path,label\r\na.mp4,run\r\nb.mp4,{label}\r\n"
    with pytest.raises(UsageError, match=r"line 3: the byte 0x.. is not utf-8 text.*encoding="):
        read(text.encode(encoding))
    Path("classes.txt").write_text(f"{label}\nrun", encoding)
    assert read(text.encode(encoding), encoding=encoding, classes="classes.txt").classes == (label, "run")
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        assert read(text.encode(marked), encoding=encoding).classes == tuple(sorted(["run", label]))


def test_one_stray_byte_is_named_and_garbles_nothing():
    with pytest.raises(UsageError, match="line 3: the byte 0xe9"):
        read("\ufeffpath,label\na.mp4,бег\n".encode() + b"b.mp4,caf\xe9\n")
    with pytest.raises(UsageError, match="encoding= is the name"):
        read(PLAIN, encoding="base64")


def test_backslashes_work_wherever_slashes_do(tmp_path):
    touch("set/v/cat/a.mp4", "set/v/dog/b.mp4", "odd\\name.mp4")
    Path("set/v/classes.txt").write_text("cat\ndog")
    read("v\\cat\\a\nv\\dog\\b\n")
    rooted = {"root": "set\\v", "classes": "set\\v\\classes.txt"}
    for catalog in (
        find_videos("set\\v"),
        find_videos("set\\v\\*\\*.mp4"),
        find_videos([("set\\v\\cat\\a.mp4", "cat"), ("set\\v\\dog", "dog")]),
        find_videos("set\\list.csv", classes=["cat", "dog"]),
        read("cat\\a.mp4\ndog\\b.mp4\n", **rooted),
    ):
        assert list(catalog.entries) == [Entry("set/v/cat/a.mp4", 0), Entry("set/v/dog/b.mp4", 1)]
    whole = str(tmp_path / "set/v/cat/a.mp4")
    assert read(whole.replace("/", "\\")).entries[0].path == whole
    assert find_videos(["odd\\name.mp4"]).entries[0].path == "odd\\name.mp4"
