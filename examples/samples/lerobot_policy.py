"""Train a small policy on a LeRobot dataset: from every colour camera to the next eight actions.

python examples/samples/lerobot_policy.py FOLDER --fps 30
"""

import argparse

import torch
from torch import nn

import streamflow as sf

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("root", help="the dataset's folder, or hf://datasets/OWNER/NAME")
parser.add_argument("--fps", type=float, default=30, help="the dataset's rate, from meta/info.json")
parser.add_argument("--epochs", type=int, default=2)
arguments = parser.parse_args()

loader = (
    sf.lerobot(arguments.root, delta_timestamps={"action": [step / arguments.fps for step in range(8)]}, shuffle=True)
    | sf.decode()
    | sf.resize(72, 72)
    | sf.crop(64, 64, mode="random")
    | sf.batch(8, layout="BTCHW")
    | sf.to_device()
    | sf.normalize()
)
policy = optimizer = None
for epoch in range(arguments.epochs):
    losses = []
    for batch in loader:
        sample = batch.extras
        pictures, actions = torch.cat([sample[camera] for camera in batch.pathways], dim=1), sample["action"]
        if policy is None:
            layers = (
                nn.Conv2d(pictures.shape[1], 16, 8, 8),
                nn.ReLU(),
                nn.Flatten(),
                nn.Linear(1024, actions[0].numel()),
            )
            policy = nn.Sequential(*layers).to(pictures.device)
            optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
        errors = (policy(pictures).view_as(actions) - actions).abs().mean(dim=2)
        loss = (errors * ~sample["action_is_pad"]).mean()  # actions past the end of an episode don't count
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
