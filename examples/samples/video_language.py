"""Batches for a video-language model: two frames a second within a budget of pixels, with times and conversations.

python examples/samples/video_language.py chats.jsonl

Each line of the file is like {"video": "a.mp4", "conversations": [{"from": "human", "value": "What happens?"}]}.
"""

import sys

import streamflow as sf

loader = (
    sf.clips(sys.argv[1], sampling="uniform", fps=2, frames=(4, 64))
    | sf.decode()
    | sf.resize(max_pixels=360 * 420, multiple_of=28)
    | sf.batch(2, layout="BTCHW")
)
for batch in loader:
    for row, times, valid in zip(batch.meta, batch.times, batch.valid, strict=True):
        stamps = "".join(f"<{time:.1f} seconds>" for time in times[valid])
        print(list(batch.frames.shape), stamps, row["conversations"][0]["value"])
