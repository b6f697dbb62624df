"""Train a small policy on a LeRobot dataset: from every colour camera to the next eight actions.

python examples/samples/lerobot_policy.py hf://datasets/lerobot/pusht
"""

import sys

import torch
from torch import nn

import streamflow as sf

root = sys.argv[1] if sys.argv[1:] else sf.sample_lerobot()  # a folder, or hf://datasets/OWNER/NAME
loader = (
    sf.lerobot(root, delta_timestamps={"action": [step / 10 for step in range(8)]}, shuffle=True)
    | sf.decode()
    | sf.resize(72, 72)
    | sf.crop(64, 64, mode="random")
    | sf.batch(8, layout="BTCHW")
    | sf.to_device()
    | sf.normalize()
)
policy = None
for epoch in range(3):
    total = 0.0
    for batch in loader:
        sample = batch.extras
        pictures, actions = torch.cat([sample[camera] for camera in batch.pathways], dim=1), sample["action"]
        if policy is None:
            eyes = nn.Conv2d(pictures.shape[1], 16, 8, stride=8)
            policy = nn.Sequential(eyes, nn.ReLU(), nn.Flatten(), nn.Linear(1024, actions[0].numel())).to(actions)
            optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
        errors = (policy(pictures).view_as(actions) - actions).abs().mean(dim=2)
        loss = (errors * ~sample["action_is_pad"]).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}: loss {total / len(loader):.3f}")
