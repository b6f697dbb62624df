"""Small LeRobot datasets in which each frame shows its row's number, and each action holds it.

They are written without LeRobot. test_against_lerobot.py holds the reader to the real thing.
"""

import json
from itertools import accumulate

import av
import numpy as np

from tests.conftest import need_module
from tests.footage import draw_frame, make_video

FPS = 30
TOP, WRIST, PICTURE, DEPTH = (f"observation.images.{name}" for name in ("top", "wrist", "picture", "depth"))
SHOWS_MORE = {TOP: 0, WRIST: 1000, PICTURE: 2000}
TASKS = ["pick the cube", "wave"]
PATHS = {
    "v2.1": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
    "v3.0": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}
EPISODES_A_FILE = {"data": 3, TOP: 2, WRIST: 3, DEPTH: 2}  # each rolls over on its own


def write_table(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    need_module("pyarrow.parquet").write_table(need_module("pyarrow").table(columns), path, **options)


def png(number):
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 96, 64, "rgb24"
    return bytes((encoder.encode(av.VideoFrame.from_ndarray(draw_frame(number))) + encoder.encode(None))[0])


def write_camera(path, key, frames, first):
    if key != DEPTH:
        return make_video(path, frames, rate=FPS, gop=2, start=first + SHOWS_MORE[key])
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        options = {"preset": "ultrafast", "x265-params": "lossless=1:log-level=none:pools=none:frame-threads=1"}
        stream = container.add_stream("libx265", FPS, options, width=96, height=64, pix_fmt="gray12le")
        for row in range(first, first + frames):  # the left half is as near as the row's number, and the right is far
            codes = np.where(np.arange(96) < 48, row, 4095).astype(np.uint16) * np.ones((64, 1), np.uint16)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(codes, format="gray12le")))
        container.mux(stream.encode(None))


def write_dataset(
    root,
    lengths=(5, 3, 7, 4),
    *,
    version="v3.0",
    cameras=(TOP, WRIST),
    write_camera=write_camera,
    fps=FPS,
    group_rows=4,
):
    starts, joined, paths = [0, *accumulate(lengths)], version == "v3.0", PATHS[version]
    episodes = [
        {"episode_index": n, "length": length, "dataset_from_index": starts[n]} for n, length in enumerate(lengths)
    ]
    for key in ("data", *(key for key in cameras if key != PICTURE)):
        together = EPISODES_A_FILE.get(key, 1) if joined else 1
        for file, first in enumerate(range(0, len(lengths), together)):
            members, prefix = (
                range(first, min(first + together, len(lengths))),
                key if key == "data" else f"videos/{key}",
            )
            place = {
                "episode_chunk": first // 2,
                "episode_index": first,
                "chunk_index": file // 2,
                "file_index": file % 2,
            }
            rows = np.arange(starts[first], starts[members.stop])
            if key == "data":
                write_table(
                    root / paths["data_path"].format(**place),
                    _columns(rows, starts, PICTURE in cameras, fps),
                    row_group_size=group_rows,
                )
            else:
                write_camera(root / paths["video_path"].format(video_key=key, **place), key, len(rows), starts[first])
            for n in members:
                episodes[n] |= {f"{prefix}/{name}": place[name] for name in ("chunk_index", "file_index")}
                if key != "data":
                    episodes[n][f"{prefix}/from_timestamp"] = (starts[n] - starts[first]) / fps
                    episodes[n][f"{prefix}/to_timestamp"] = (starts[n + 1] - starts[first]) / fps
    features = {key: {"dtype": "image" if key == PICTURE else "video", "shape": [64, 96, 3]} for key in cameras}
    if DEPTH in cameras:  # so that a code is a millimetre
        features[DEPTH]["info"] = {
            "is_depth_map": True,
            "video.depth_min": 0,
            "video.depth_max": 4.095,
            "video.use_log": False,
        }
    features |= {"action": {"dtype": "float32", "shape": [2]}, "timestamp": {"dtype": "float32", "shape": [1]}}
    features |= {
        key: {"dtype": "int64", "shape": [1]} for key in ("frame_index", "episode_index", "index", "task_index")
    }
    (root / "meta").mkdir()
    info = {"codebase_version": version, "fps": fps, "chunks_size": 2, "features": features, **paths}
    (root / "meta/info.json").write_text(json.dumps(info))
    if joined:
        write_table(
            root / "meta/episodes/chunk-000/file-000.parquet",
            {key: [each[key] for each in episodes] for key in episodes[0]},
        )
        write_table(root / "meta/tasks.parquet", {"task_index": [0, 1], "task": TASKS})
    else:
        tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
        for name, rows in (("episodes", episodes), ("tasks", tasks)):
            (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root


def _columns(rows, starts, with_pictures, fps):
    episodes = np.searchsorted(starts, rows, "right") - 1
    places = rows - np.array(starts)[episodes]
    pictures = (
        {PICTURE: [{"bytes": png(row + SHOWS_MORE[PICTURE]), "path": None} for row in rows]} if with_pictures else {}
    )
    return pictures | {
        "action": list(np.stack([rows, -rows], 1).astype(np.float32)),
        "timestamp": (places / fps).astype(np.float32),
        "frame_index": places,
        "episode_index": episodes,
        "index": rows,
        "task_index": episodes % 2,
    }
