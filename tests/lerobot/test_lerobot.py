import io
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streamflow as sf
from streamflow.cli import main
from streamflow.sources.lerobot import rows
from tests.conftest import need_module
from tests.footage import draw_frame, frame_numbers, make_video
from tests.lerobot.numbered import DEPTH, FPS, PICTURE, SHOWS_MORE, TASKS, TOP, WRIST, write_dataset, write_table
from tests.stores.hub import serving_hub

LENGTHS, STARTS = (5, 3, 7, 4), (0, 5, 8, 15, 19)
DELTAS = {TOP: [-2 / FPS, 0], PICTURE: [0, 1 / FPS, 0], DEPTH: [0, 1 / FPS], "action": [-1 / FPS, 0, 4 / FPS]}
TOP_VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"  # of episodes 0 and 1


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    cameras = DEPTH, TOP, WRIST, PICTURE
    return {
        each: write_dataset(tmp_path_factory.mktemp(each), version=each, cameras=cameras) for each in ("v2.1", "v3.0")
    }


@pytest.fixture
def root(datasets):
    return datasets["v3.0"]


@pytest.fixture
def copy(root, tmp_path):
    return shutil.copytree(root, tmp_path / "set")


def check_sample(sample, deltas):
    """Return the sample's row, once every feature has proved to be of the rows around that."""
    row = int(sample["index"])
    episode = np.searchsorted(STARTS, row, "right") - 1
    found = {key: np.subtract(frame_numbers(sample[key]), more) for key, more in SHOWS_MORE.items()}
    found |= {"action": sample["action"][..., 0].reshape(-1), DEPTH: sample[DEPTH][:, 0, 0, 0]}
    for key, numbers in found.items():
        asked = [row + round(each * FPS) for each in deltas.get(key, [0])]
        given = [min(max(each, STARTS[episode]), STARTS[episode + 1] - 1) for each in asked]
        assert (key, numbers.tolist()) == (key, given)
        if key in deltas:
            assert sample[f"{key}_is_pad"].tolist() == np.not_equal(asked, given).tolist()
    assert sum(key.endswith("_is_pad") for key in sample) == len(deltas)
    assert (sample["episode_index"], sample["task"]) == (episode, TASKS[episode % 2])
    return row


def rows_of(loader, deltas=DELTAS):
    return [check_sample(clip.extras, deltas) for clip in loader if clip.valid.any()]


def change_episodes(root, change):
    path = root / "meta/episodes/chunk-000/file-000.parquet"
    columns = need_module("pyarrow.parquet").read_table(path).to_pydict()
    change(columns)
    write_table(path, columns)


def probed(root, capsys):
    status = main(["probe", str(root), "--json"])
    wrong = json.loads(capsys.readouterr().out)["lerobot"]["disagreeing"]
    assert status == bool(wrong)
    return {each["episode"]: " ".join(each["problems"]) for each in wrong}


@pytest.mark.parametrize("deltas", [{}, DELTAS], ids=["plain", "deltas"])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_each_row_is_a_sample_with_its_own_frames(datasets, version, deltas):
    loader = sf.lerobot(datasets[version], delta_timestamps=deltas) | sf.decode()
    assert rows_of(loader, deltas) == [*range(19)] and len(loader) == 19


def test_a_batch_has_lerobots_shapes_and_types(root):
    loader = sf.lerobot(root, delta_timestamps={TOP: [0], WRIST: [0, 1 / FPS], PICTURE: [0], "action": [0]})
    batch = next(iter(loader | sf.decode() | sf.batch(4, layout="BTCHW") | sf.to_device("cpu") | sf.normalize()))
    assert batch.extras.pop("task") == [TASKS[0]] * 4
    forms = {key: (str(value.dtype).removeprefix("torch."), *value.shape) for key, value in batch.extras.items()}
    assert forms == {
        TOP: ("float32", 4, 3, 64, 96),
        WRIST: ("float32", 4, 2, 3, 64, 96),
        PICTURE: ("float32", 4, 1, 3, 64, 96),
        DEPTH: ("float32", 4, 1, 64, 96),
        "action": ("float32", 4, 1, 2),
        "timestamp": ("float32", 4),
        **dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], ("int64", 4)),
        **{f"{key}_is_pad": ("bool", 4, 1 + (key == WRIST)) for key in (TOP, WRIST, PICTURE, "action")},
    }
    assert (
        all(0.5 < batch.extras[key].max() <= 1 for key in (TOP, WRIST, PICTURE)) and batch.extras[DEPTH].max() == 4095
    )
    assert batch.extras[TOP].equal(batch.frames[:, 0]) and batch.extras[TOP].data_ptr() == batch.frames.data_ptr()


def test_ranks_share_the_chosen_episodes_and_resume_on_another_number(root, tmp_path):
    def loader(*shard):
        return sf.lerobot(root, delta_timestamps=DELTAS, episodes=[3, 0, 2], shuffle=True, shard=shard) | sf.decode()

    whole = rows_of(loader(0, 1))
    assert sorted(whole) == [*range(5), *range(8, 19)] != whole
    shares = [list(loader(rank, 3)) for rank in range(3)]
    assert [len(share) for share in shares] == [6] * 3 and [row for share in shares for row in rows_of(share)] == whole
    assert shares[2][-1].extras["action_is_pad"].all() and not shares[2][-1].valid.any()
    next(iter(stopped := loader(0, 3)))
    left = []
    for rank in range(2):
        (resumed := pickle.loads(pickle.dumps(loader(rank, 2)))).load_state_dict(stopped.state_dict())
        left += rows_of(resumed)
    assert left == [row for share in shares for row in rows_of(share[1:])]
    another = write_dataset(tmp_path, (5, 3, 6, 5), cameras=(DEPTH, TOP, WRIST, PICTURE))
    changes = {
        "root": another,
        "episodes": [0, 1, 2],
        "delta_timestamps": DELTAS | {"action": [0]},
        "shuffle": False,
        "seed": 1,
    }
    for name, value in changes.items():
        other = {"root": root, "delta_timestamps": DELTAS, "episodes": [3, 0, 2], "shuffle": True} | {name: value}
        with pytest.raises(sf.UsageError, match="another dataset or configuration"):
            (sf.lerobot(**other) | sf.decode()).load_state_dict(stopped.state_dict())


@pytest.mark.parametrize("between", [None, sf.map(lambda clip: clip)], ids=["fused", "after a map"])
def test_pixel_stages_treat_every_camera_alike_and_blend_no_depth(root, between):
    loader = sf.lerobot(root, shuffle=True) | sf.decode()
    loader = (loader | between if between is not None else loader) | sf.resize(40, 53) | sf.flip()
    flips = set()
    for clip in loader:
        row, depth = int(clip.extras["index"]), clip.extras[DEPTH]
        flips.add(flipped := bool(depth[0, 0, 0, 0] == 4095))
        assert depth.shape == (1, 40, 53, 1) and np.unique(depth).tolist() == [row, 4095]
        for key, more in SHOWS_MORE.items():
            assert frame_numbers(clip.extras[key][:, :, :: -1 if flipped else 1]) == [row + more]
    assert flips == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("between", [None, sf.map(lambda clip: clip)], ids=["fused", "after a map"])
def test_augment_and_views_reach_every_colour_camera_and_leave_depth_its_values(root, between):
    plain = sf.lerobot(root, episodes=[1]) | sf.decode()
    views = sf.views(same=sf.flip(0), small=sf.resize(32, 48) | sf.augment(lambda frames: 255 - frames, workers=1))
    (batch,) = (plain if between is None else plain | between) | views | sf.batch(3) | sf.normalize()
    for key, more in SHOWS_MORE.items():
        assert frame_numbers(batch.extras[key] * 255) == [5 + more, 6 + more, 7 + more]
        small = batch.extras["small" if key == TOP else f"small/{key}"][:, 0]
        assert small.shape == (3, 32, 48, 3) and frame_numbers(255 - small * 255) == [5 + more, 6 + more, 7 + more]
    assert (
        np.unique(batch.extras[f"small/{DEPTH}"]).tolist() == np.unique(batch.extras[DEPTH]).tolist() == [5, 6, 7, 4095]
    )


def test_a_still_outlives_unbatch_and_a_change_of_frames(root):
    loader = sf.lerobot(root, episodes=[1]) | sf.decode() | sf.batch(3, layout="BTCHW")
    (before,), (after,) = loader, loader | sf.unbatch() | sf.batch(3, layout="BTCHW")
    assert all(np.array_equal(before.extras[key], after.extras[key]) for key in before.extras)
    assert np.array_equal(before.replace(frames=before.frames // 2).extras[TOP], before.extras[TOP] // 2)
    moved = before.to("cpu")
    assert moved.extras[TOP].data_ptr() == moved.frames.data_ptr()


@pytest.mark.parametrize(("unit", "dtype", "format"), [("mm", np.uint16, "PNG"), ("m", np.float32, "TIFF")])
def test_depth_images_are_millimetres_whatever_they_store(unit, dtype, format, tmp_path):
    root, cells = write_dataset(tmp_path, (3,), cameras=(PICTURE,)), []
    for row in range(3):
        need_module("PIL.Image").fromarray(np.array([[row + 1, 9]] * 2, dtype).repeat(48, 1)).save(
            file := io.BytesIO(), format
        )
        cells.append({"bytes": file.getvalue(), "path": None})
    table = root / "data/chunk-000/file-000.parquet"
    write_table(table, need_module("pyarrow.parquet").read_table(table).to_pydict() | {PICTURE: cells})
    info = json.loads((root / "meta/info.json").read_text())
    info["features"][PICTURE]["info"] = {"is_depth_map": True, "depth_unit": unit}
    (root / "meta/info.json").write_text(json.dumps(info))
    (batch,) = (
        sf.lerobot(root) | sf.decode() | sf.resize(1, 2) | sf.flip(1) | sf.batch(3, layout="BTCHW") | sf.normalize()
    )
    assert (batch.extras[PICTURE] / {"mm": 1, "m": 1000}[unit]).tolist() == [[[[9, row + 1]]] for row in range(3)]


def test_a_warm_cache_decodes_no_camera(root, tmp_path):
    loader = (
        sf.lerobot(root, delta_timestamps=DELTAS, shuffle=True) | sf.decode() | sf.resize(48, 64) | sf.cache(tmp_path)
    )
    assert sorted(rows_of(loader)) == [*range(19)] and loader.stats()["decode"].tallies["frames_decoded"] >= 4 * 19
    again = sf.lerobot(root) | sf.decode() | sf.resize(48, 64) | sf.cache(tmp_path)
    assert rows_of(again, {}) == [*range(19)] and not again.stats()["decode"].tallies["frames_decoded"]
    assert again.stats()["decode"].cache_hit_share == 1


@pytest.mark.slow
def test_worker_processes_give_the_same_rows(root, no_leaks):
    with sf.lerobot(root, delta_timestamps=DELTAS) | sf.decode(executor="process", workers=1) as loader:
        assert rows_of(loader) == [*range(19)]


@pytest.mark.slow
def test_a_dataset_reads_from_the_hub_with_one_request_to_it_for_each_file(root, monkeypatch):
    with serving_hub(root, monkeypatch) as hub:
        loader = sf.lerobot(hub.url, delta_timestamps=DELTAS, shuffle=True) | sf.decode()
        hub.calls.clear()
        assert sorted(rows_of(loader)) == [*range(19)]
        assert hub.calls["api"] <= 1 and hub.calls["resolve"] == len(
            [*root.glob("data/*/*"), *root.glob("videos/*/*/*")]
        )
        with pytest.raises(sf.UsageError, match=r"sf\.lerobot"):
            sf.clips(hub.url)


def test_times_that_drift_by_whole_frames_move_no_frame(copy, capsys):
    def drift(columns):
        for name in ("from_timestamp", "to_timestamp"):
            columns[f"videos/{WRIST}/{name}"] = [
                time + n * 0.7 / FPS for n, time in enumerate(columns[f"videos/{WRIST}/{name}"])
            ]

    change_episodes(copy, drift)
    assert rows_of(sf.lerobot(copy, delta_timestamps=DELTAS) | sf.decode()) == [*range(19)]
    assert probed(copy, capsys) == {}


def test_an_episode_that_was_taken_off_the_list_moves_no_frame(copy):
    change_episodes(copy, lambda columns: [column.pop(1) for column in columns.values()])
    assert rows_of(sf.lerobot(copy, delta_timestamps=DELTAS) | sf.decode()) == [*range(5), *range(8, 19)]


def test_a_row_with_no_frame_never_gets_one_of_the_next_episode(copy, capsys):
    def shorten(columns):
        columns[f"videos/{TOP}/to_timestamp"][:2] = 4 / FPS, 7 / FPS
        columns[f"videos/{TOP}/from_timestamp"][1] = 4 / FPS

    make_video(copy / TOP_VIDEO, 7, rate=FPS, draw=lambda number, size: draw_frame(number + (number >= 4), size))
    change_episodes(copy, shorten)
    with pytest.raises(sf.VideoError, match=r"episode 0 has 4 frames in it, and none for its row 4.*streamflow probe"):
        list(sf.lerobot(copy) | sf.decode())
    assert rows_of(sf.lerobot(copy) | sf.decode(on_error="skip"), {}) == [*range(4), *range(5, 19)]
    assert probed(copy, capsys) == {0: f"{TOP} has 4 frames for its 5 rows."}
    assert main(["probe", str(copy)]) == 1 and f"0: {TOP} has 4 frames" in capsys.readouterr().out


def test_rows_that_are_not_where_the_list_says_are_an_error(copy, capsys):
    change_episodes(copy, lambda columns: columns["dataset_from_index"].__setitem__(1, 3))
    (copy / f"videos/{WRIST}/chunk-000/file-001.mp4").unlink()
    with pytest.raises(sf.VideoError, match="the rows of episode 1 are not where"):
        list(sf.lerobot(copy) | sf.decode())
    found = probed(copy, capsys)
    assert list(found) == [1, 3] and "other episodes" in found[1] and "no such file" in found[3]


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("group_rows", [5, 1000])
def test_a_table_is_read_in_blocks_whatever_its_groups(group_rows, has_room, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_BLOCK_ROWS", 4)
    monkeypatch.setattr(rows, "_STRETCH_ROWS", 9)
    monkeypatch.setenv("STREAMFLOW_CACHE_DIR", str(tmp_path / "cache"))
    if not has_room:
        (tmp_path / "cache").write_text("a file in the folder's place")
    root = write_dataset(tmp_path / "set", (40, 23), cameras=(), group_rows=group_rows)
    loader = sf.lerobot(root, delta_timestamps={"action": [step / FPS for step in range(11)]}, shuffle=True)
    (batch,) = loader | sf.decode() | sf.resize(8, 8) | sf.batch(63)
    found = batch.extras["index"]
    assert sorted(found) == [*range(63)]
    assert np.array_equal(
        batch.extras["action"][..., 0],
        np.minimum(found[:, None] + np.arange(11), np.where(found < 40, 39, 62)[:, None]),
    )


def test_changing_a_sample_changes_no_other(root):
    loader = sf.lerobot(root) | sf.decode()
    for clip in loader:
        clip.extras["action"] += 100
    assert rows_of(loader, {}) == [*range(19)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta_timestamps": {"actions": [0]}}, "names 'actions', but the features are .*action"),
        ({"delta_timestamps": {"action": [0.05]}}, r"has 0\.05, but rows are 1/30 s apart"),
        ({"delta_timestamps": {"action": 0.1}}, "must be a list of seconds"),
        ({"delta_timestamps": {"action": [float("nan")]}}, "must be a list of seconds"),
        ({"delta_timestamps": [0.1]}, "is a dict"),
        ({"episodes": [4]}, "there is no episode 4. They go from 0 to 3"),
        ({"episodes": []}, "episodes is empty"),
        ({"episodes": 2}, "must be a list"),
    ],
)
def test_a_mistake_is_named(root, options, message):
    with pytest.raises(sf.UsageError, match=message):
        sf.lerobot(root, **options)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("info.json", None, "Name the folder of a LeRobot dataset"),
        ("info.json", "[1", "info.json: this is not as LeRobot writes it"),
        ("info.json", '{"codebase_version": "v1.6"}', "this is a v1.6 dataset"),
        ("info.json", '{"codebase_version": "v3.0", "storage_format": "lance"}', "Lance"),
        ("episodes/chunk-000/file-000.parquet", None, "not finalized"),
        ("episodes/chunk-000/file-000.parquet", "PAR1", "meta/episodes: this is not as LeRobot writes it"),
        ("tasks.parquet", None, "tasks.parquet: there is no such file"),
    ],
)
def test_broken_metadata_is_named(copy, name, text, message):
    path = copy / "meta" / name
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(sf.UsageError, match=message):
        sf.lerobot(copy)


def test_the_sample_reads_and_replaces_nothing(tmp_path):
    need_module("pyarrow.parquet")
    root = sf.sample_lerobot(tmp_path / "robot")
    batches = list(sf.lerobot(root) | sf.decode() | sf.batch(20))
    assert [batch.extras["action"][0].tolist() for batch in batches] == [[-2, 0], [2, 0]] * 2
    assert main(["probe", root]) == 0
    assert sf.sample_lerobot(tmp_path) == str(tmp_path) and [each.name for each in tmp_path.iterdir()] == ["robot"]


def test_clips_points_here(root):
    with pytest.raises(sf.UsageError, match=r"LeRobot dataset.*sf\.lerobot"):
        sf.clips(root)


@pytest.mark.slow
@pytest.mark.parametrize("named", [True, False])
def test_the_example_learns(root, named, tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples/samples/lerobot_policy.py", *[root] * named]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    losses = [float(line.split()[-1]) for line in printed.stdout.splitlines()]
    assert len(losses) == 3 and losses[-1] < losses[0]
