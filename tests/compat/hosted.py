"""Reads videos through each host, and saves what it gets: `hosted.py own|streamflow RESULT PATH PATH URL`."""

import importlib.machinery
import sys
from pathlib import Path

reader, result, first, second, url = sys.argv[1:]

if reader == "streamflow":
    find = importlib.machinery.PathFinder.find_spec  # as if these were not installed
    importlib.machinery.PathFinder.find_spec = lambda name, *rest: (
        None if name in ("torchcodec", "decord") else find(name, *rest)
    )

    import streamflow.compat

    assert streamflow.compat.enable() == streamflow.compat.enable() == ["transformers", "qwen-vl-utils", "datasets"]

import datasets  # noqa: E402
import PIL.Image  # noqa: E402
import qwen_vl_utils  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

got = {}

processor = transformers.Qwen2VLVideoProcessor(do_sample_frames=True)
for name, videos in {"path": first, "url": url, "several": [first, second]}.items():
    made = dict(processor(videos=videos, fps=4, return_metadata=True, return_tensors="pt"))
    got[f"transformers {name}"] = made | {"video_metadata": [dict(each) for each in made["video_metadata"]]}

image = {"image": PIL.Image.new("RGB", (56, 56), "red")}
contents = (
    [image],
    [{"video": url, "fps": 5}],
    [{"video": f"file://{first}", "nframes": 6}, image, {"video": second, "video_start": 0.5}],
)
for number, content in enumerate(contents):
    for metadata in (False, True):
        images, *rest = qwen_vl_utils.process_vision_info([{"content": content}], True, metadata)
        got[f"qwen {number} {metadata}"] = len(images or ()), rest

cells = [
    {"path": first, "bytes": None},
    {"path": None, "bytes": Path(second).read_bytes()},
    {"path": url, "bytes": None},
]
table = datasets.Dataset.from_dict({"video": cells}).cast_column("video", datasets.Video(dimension_order="NHWC"))
forms = {
    "plain": table,
    "mapped": table.map(lambda row: {"video": row["video"], "frames": len(row["video"])}),
    "torch": table.with_format("torch"),
    "streamed": table.to_iterable_dataset(),
}
for name, rows in forms.items():
    got[f"datasets {name}"] = [(row["video"][5:7], row["video"].metadata.path, row.get("frames")) for row in rows]

if reader == "streamflow":
    assert "torchcodec" not in sys.modules
    try:
        qwen_vl_utils.fetch_video({"video": "gone.mp4"})
    except streamflow.VideoError as error:
        got["error"] = str(error)
torch.save(got, result)
