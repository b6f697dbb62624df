"""Every setting of every stage is in a saved state, unless it is declared harmless here."""

import inspect

import numpy as np
import pytest

import streamflow as sf

NO_STATE = {"live", "dali", "window", "whole_videos"}
HARMLESS = {
    "the items never depend on it": "name workers executor decode.max_skips cache.* to_device.*",
    "another number of ranks, or another batch size, goes on with the samples that were left": "shard batch.size",
    "it decides only whether a bad file ends the run, and its clips keep their positions": "decode.on_error",
    "it is the user's own code, or says how that runs": "map.* filter.* flat_map.* stateful.* model.* "
    "batch.collate batch.pad augment.*",
    "the same samples come in another form or grouping": "batch.layout batch.timeout_s normalize.* pathway.*",
    "it only decides which deltas are refused": "lerobot.tolerance_s",
    "tests/lerobot holds them to the state": "lerobot.root lerobot.delta_timestamps lerobot.episodes lerobot.shuffle "
    "lerobot.seed",
    "it passes the items on as they are": "write.*",
}
ROWS = [{"path": "a.mp4", "label": "cat", "verb": "sit"}, {"path": "b.mp4", "label": "dog", "verb": "run"}]
GIVEN = {"videos": [{"path": "a.mp4", "times": [1]}], "sampling": "given"}
DATASET = {
    "videos": ROWS[::-1],
    "stride": 2,
    "fps": 5,
    "shuffle": True,
    "seed": 1,
    "classes": ["dog", "cat"],
    "columns": {"label": "verb"},
    "root": ({"videos": [{"path": "a.mp4"}, {"path": "/b.mp4"}]}, ".."),
    "encoding": ({"videos": "list.csv", "encoding": "cp1252"}, "cp1251"),
    "where": {"verb": "sit"},
}
# For each stage, the arguments that it needs, and another value for each. A tuple also has what must go with that.
OTHER_VALUES = {
    "clips": (
        {"videos": ROWS},
        DATASET
        | {"frames": 4, "sampling": "random", "step": 3, "tail": "drop", "when_short": "loop", "shard_by": "video"}
        | {"lengths": ({"lengths": [4, 16]}, [5, 16]), "tolerance_s": (GIVEN, 0.1), "weights": [1, 2]}
        | {"clips_per_video": ({"sampling": "random"}, 2), "group_size": ({"shuffle": True}, 2)},
    ),
    "streams": (
        {"videos": ROWS, "slots": 1, "frames": 4},
        DATASET | {"slots": 2, "frames": 5, "start_frame": 1, "random_start": True, "max_frames": 9},
    ),
    "source": ({"items": [1, 2]}, {"items": [1, 2, 3], "shuffle": True, "seed": 1}),
    "decode": (
        {},
        {"color": "bgr", "backend": "opencv", "quality": "fast", "hdr": "keep", "stream": 1, "audio": 8000}
        | {"audio_channels": ({"audio": 8000}, 2)},
    ),
    "resize": (
        {},
        {"short_side": ({"short_side": 8}, 9), "max_pixels": ({"max_pixels": 64}, 81)}
        | {"multiple_of": ({"short_side": 8}, 2), "buckets": ({"buckets": [(8, 8)]}, [(9, 9)])}
        | {
            name: ({"height": 8, "width": 8}, value)
            for name, value in {
                "height": 9,
                "width": 9,
                "interpolation": "nearest",
                "fit": "pad",
                "keep_original": True,
            }.items()
        },
    ),
    "crop": (
        {"height": 8, "width": 8, "mode": "random_resized"},
        {"height": 9, "width": 9, "mode": "random", "area": (0.5, 1), "aspect": (1, 2), "interpolation": "nearest"},
    ),
    "views": ({"pieces": {"one": sf.flip()}}, {"pieces": ({}, {"one": sf.flip(1)})}),
    "flip": ({}, {"probability": 1}),
    "batch": ({"size": 2}, {"drop_last": True}),
}
CASES = [(stage, name) for stage, (_, others) in OTHER_VALUES.items() for name in others]


def line(stage, arguments):
    made = getattr(sf, stage)(**arguments.get("pieces", arguments))
    if stage in ("clips", "streams", "source", "lerobot"):
        return made
    return sf.clips(ROWS, 1) | (made if stage == "decode" else sf.decode() | made)


def test_every_setting_is_held_to_the_state_or_declared_harmless():
    harmless, lacking = " ".join(HARMLESS.values()).split(), []
    for stage in set(sf.__all__) - NO_STATE:
        function = getattr(sf, stage)
        if inspect.isfunction(function) and inspect.signature(function).return_annotation in (sf.Pipeline, "Pipeline"):
            for name in inspect.signature(function).parameters:
                if (stage, name) not in CASES and {name, f"{stage}.{name}", f"{stage}.*"}.isdisjoint(harmless):
                    lacking.append(f"{stage}.{name}")
    assert not lacking, f"put these into their stage's identity() and OTHER_VALUES, or into HARMLESS: {lacking}"


@pytest.mark.parametrize(("stage", "name"), CASES)
def test_a_state_is_refused_for_another_value_of_a_setting(stage, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.csv").write_bytes(b"path,label\na.mp4,\xe9\n")
    needed, others = OTHER_VALUES[stage]
    is_pair = isinstance(others[name], tuple) and isinstance(others[name][0], dict)
    more, value = others[name] if is_pair else ({}, others[name])
    one, other = line(stage, needed | more), line(stage, needed | more | {name: value})
    one.load_state_dict(one.state_dict())
    for saved, loading in ((one, other), (other, one)):
        with pytest.raises(sf.UsageError, match="another dataset or configuration"):
            loading.load_state_dict(saved.state_dict())


def cameras(folder, side="b.mp4", start=0):
    return [{"cameras": {"front": {"path": f"{folder}/a.mp4", "start": start}, "side": f"{folder}/{side}"}}]


@pytest.mark.parametrize(
    ("rows", "others"),
    [
        ([{"path": "a.mp4", "times": [0, 1]}], [{"path": "a.mp4", "times": [1, 0]}]),
        ([{"path": "a.mp4", "indices": np.arange(2)}], [{"path": "a.mp4", "indices": np.arange(3)}]),
        (cameras("set"), cameras("set", side="c.mp4")),
        (cameras("set"), cameras("set", start=2)),
        ([{"video": b"one"}], [{"video": b"another"}]),
    ],
    ids=["times", "indices", "a camera", "a start", "bytes"],
)
def test_a_state_is_refused_for_rows_that_name_other_frames(rows, others):
    with pytest.raises(sf.UsageError, match="times, cameras or bytes of clips was"):
        sf.clips(others, sampling="given").load_state_dict(sf.clips(rows, sampling="given").state_dict())


def test_cameras_may_move_together():
    assert sf.clips(cameras("here")).state_dict() == sf.clips(cameras("/far/away")).state_dict()
