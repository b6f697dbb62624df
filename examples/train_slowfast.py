"""Train a small SlowFast network on videos of mixed frame rates, and evaluate it on several views of each.

    python examples/train_slowfast.py
    torchrun --standalone --nproc-per-node 2 examples/train_slowfast.py

Stop it at any time and run it again: it goes on from the batch after its last checkpoint. The classes are directions
and speeds. A speed can be told only because `fps=` makes a clip span the same seconds in every file.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from panning import make_once, write_pan
from torch import nn
from torch.nn import functional as F

import streamflow as sf

SPEEDS = {"down_fast": 45, "down_slow": 15, "up_fast": -45, "up_slow": -15}  # pixels a second
RATES = [15, 24, 30, 60]
BATCH_SIZE = 8
STEPS_PER_CHECKPOINT = 5


def write_videos(folder):
    random = np.random.default_rng(0)
    for split, count in {"train": 8, "validation": 4}.items():
        for name, speed in SPEEDS.items():
            for number in range(count):
                rate = RATES[number % len(RATES)]
                seconds = np.arange(int(random.uniform(2.2, 3) * rate)) / rate
                write_pan(folder / split / name / f"{number}.mp4", rate, speed * seconds, random)


def training_loader(videos, device):
    return (
        sf.clips(videos, frames=32, fps=15, sampling="random", clips_per_video=2, shuffle=True)
        | sf.decode(on_error="skip")
        | sf.resize(short_side=28)
        | sf.crop(24, 24, mode="random")
        | sf.flip()
        | sf.batch(BATCH_SIZE, layout="BCTHW")
        | sf.to_device(device)
        | sf.normalize(0.5, 0.2)
        | sf.pathway("slow", 4)
    )


def validation_loader(videos, classes, device):
    return (
        sf.clips(videos, frames=32, fps=15, sampling="spaced", clips_per_video=2, classes=classes)
        | sf.decode(on_error="skip")
        | sf.resize(short_side=28)
        | sf.crop(24, 24, mode="three")
        | sf.batch(BATCH_SIZE, layout="BCTHW")
        | sf.to_device(device)
        | sf.normalize(0.5, 0.2)
        | sf.pathway("slow", 4)
    )


def convolution(inputs, outputs, frames, stride):
    layer = nn.Conv3d(inputs, outputs, (frames, 3, 3), stride, padding=(frames // 2, 1, 1))
    return nn.Sequential(layer, nn.GroupNorm(1, outputs), nn.ReLU())


class SlowFast(nn.Module):
    """A thin pathway over all frames, which feeds into a wide one over every fourth."""

    def __init__(self, classes):
        super().__init__()
        self.fast = convolution(3, 8, 3, (1, 2, 2))
        self.lateral = convolution(8, 16, 3, (4, 1, 1))
        self.slow = convolution(3, 16, 1, (1, 2, 2))
        self.joined = convolution(32, 32, 1, (1, 2, 2))
        self.head = nn.Sequential(nn.LayerNorm(8 + 32), nn.Linear(8 + 32, classes))

    def forward(self, fast, slow):
        fast = self.fast(fast)
        slow = self.joined(torch.cat([self.slow(slow), self.lateral(fast)], 1))
        return self.head(torch.cat([fast.mean((2, 3, 4)), slow.mean((2, 3, 4))], 1))


@torch.no_grad()
def evaluate(model, loader, device):
    """Return the share of videos whose views, averaged over all ranks, give the right class."""
    scores = torch.zeros(len(loader.videos), len(loader.classes), device=device)
    truth = torch.zeros_like(scores)
    for batch in loader:
        real = batch.valid.any(1)  # not padding, and not a file that was skipped
        views = model(batch.frames, batch.extras["slow"]).softmax(1)
        scores.index_add_(0, batch.video_ids[real], views[real])
        truth[batch.video_ids[real], batch.labels[real]] = 1
    if dist.is_initialized():
        dist.all_reduce(scores)
        dist.all_reduce(truth)
    return (scores.argmax(1) == truth.argmax(1))[truth.any(1)].float().mean().item()


def save(path, parts):
    torch.save({name: part.state_dict() for name, part in parts.items()}, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("runs/slowfast"), help="for the videos and the checkpoint")
    parser.add_argument("--videos", type=Path, help="your own train/ and validation/, each with a folder per class")
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()

    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    leads = not dist.is_initialized() or dist.get_rank() == 0
    videos, checkpoint = options.videos or options.folder / "videos", options.folder / "checkpoint.pt"
    options.folder.mkdir(parents=True, exist_ok=True)
    if leads and not options.videos:
        make_once(videos, write_videos)
    if dist.is_initialized():
        dist.barrier()

    loader = training_loader(videos / "train", device)
    validation = validation_loader(videos / "validation", loader.classes, device)
    torch.manual_seed(0)
    model = SlowFast(len(loader.classes)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
        if leads:
            print("Resuming in epoch {epoch}, after {position} clips".format(**loader.state_dict()))
    network = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    for epoch in range(loader.state_dict()["epoch"], options.epochs):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader, 1):
            logits = network(batch.frames, batch.extras["slow"])
            # Padding has the label -100, which the loss ignores. Its mean over nothing but padding would be NaN.
            loss = F.cross_entropy(logits, batch.labels, reduction="sum") / BATCH_SIZE
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if leads and step % STEPS_PER_CHECKPOINT == 0:
                save(checkpoint, parts)
        if leads:
            save(checkpoint, parts)
            print(f"Finished epoch {epoch}", flush=True)

    accuracy = evaluate(model, validation, device)
    if leads:
        print(f"Accuracy over 2 clips × 3 crops of each video: {accuracy:.0%}, by chance {1 / len(loader.classes):.0%}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
