"""Batches for a robot's policy: three cameras and depth at given times, with the actions that follow.

python examples/samples/robot.py steps.jsonl

Each line of the file is like this, where `start` is the episode's place in a file that holds many:

{"cameras": {"top": {"path": "top.mp4", "start": 12.0}, "left": "left.mp4", "right": "right.mp4",
"depth": {"path": "depth.mkv", "color": "gray16"}}, "times": [0.8, 1.0], "actions": [[0.1, 0.0], [0.2, 0.1]]}
"""

import sys

import torch

import streamflow as sf

loader = (
    sf.clips(sys.argv[1], sampling="given", tolerance_s=1e-3, shuffle=True)
    | sf.decode()
    | sf.crop(96, 96, mode="random_resized", area=(0.8, 1.0))
    | sf.batch(2, layout="BTCHW")
    | sf.to_device()
    | sf.normalize()
)
for batch in loader:
    views = torch.stack([batch.extras[camera] for camera in ("top", "left", "right")], dim=1)
    metres = batch.extras["depth"].float() / 1000
    actions = torch.tensor([row["actions"] for row in batch.meta])
    print(f"views {list(views.shape)}, nearest {metres.min():.2f} m, actions {list(actions.shape)}")
