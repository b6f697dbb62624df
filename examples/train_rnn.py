"""Train a recurrent network whose state runs on from batch to batch, on `streams`.

    python examples/train_rnn.py

Each video pans up or down for a moment and then stands still. The network must name the direction at every frame,
which after a video's first batch it can only do from memory.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from panning import make_once, write_pan
from torch import nn
from torch.nn import functional as F

import streamflow as sf

SLOTS, FRAMES, HIDDEN = 8, 10, 16
MOVING_FRAMES = 8


def write_videos(folder):
    random = np.random.default_rng(0)
    for split, count in {"train": 24, "validation": 12}.items():
        for name, speed in {"down": 3, "up": -3}.items():
            for number in range(count):
                frames = np.arange(random.integers(15, 40))
                write_pan(folder / split / name / f"{number}.mp4", 25, speed * frames.clip(max=MOVING_FRAMES), random)


def make_loader(videos, shuffle):
    return (
        sf.streams(videos, slots=SLOTS, frames=FRAMES, shuffle=shuffle, classes=["down", "up"])
        | sf.decode("gray")
        | sf.resize(24, 32)
        | sf.batch(layout="BCTHW")
        | sf.to_device("auto")
        | sf.normalize(0.5, 0.2)
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.motion = nn.Conv3d(1, HIDDEN, (2, 5, 5), stride=(1, 2, 2))
        self.norm = nn.LayerNorm(HIDDEN)
        self.memory = nn.GRU(HIDDEN, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, 2)

    def forward(self, frames, state):
        pairs = F.pad(frames, (0, 0, 0, 0, 1, 0), mode="replicate")
        features = self.motion(pairs).square().mean((3, 4)).transpose(1, 2)
        outputs, state = self.memory(self.norm(features), state)
        return self.head(outputs), state


def predictions(model, loader, remember=True):
    """Yield each batch with its logits `[B, T, 2]`. Row i of the state belongs to the video in slot i."""
    state = None
    for batch in loader:
        if state is not None:
            state = state.detach().masked_fill(batch.first[:, None], 0) if remember else None
        logits, state = model(batch.frames, state)
        yield batch, logits


@torch.no_grad()
def accuracy(model, loader, remember):
    right = []
    for batch, logits in predictions(model, loader, remember):
        still = batch.valid & ~batch.first[:, None]
        right.append((logits.argmax(2) == batch.labels[:, None])[still])
    return torch.cat(right).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("runs/rnn"), help="for the videos")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    make_once(videos := options.folder / "videos", write_videos)
    loader, validation = make_loader(videos / "train", True), make_loader(videos / "validation", False)
    torch.manual_seed(0)
    model = Recurrent().to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(options.epochs):
        losses = []
        for batch, logits in predictions(model, loader):
            labels = batch.labels[:, None].expand_as(batch.valid)
            loss = F.cross_entropy(logits[batch.valid], labels[batch.valid])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            losses.append(loss.item())
        print(f"Epoch {epoch}: loss {np.mean(losses):.3f}")

    print(f"Accuracy on still frames, with the state carried over: {accuracy(model, validation, True):.0%}")
    print(f"Accuracy on still frames, with a new state for each batch: {accuracy(model, validation, False):.0%}")


if __name__ == "__main__":
    main()
