"""One rank of a job that trains for two epochs on `clips` and on `streams` at once, and logs what it has seen."""

import json
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

import streamflow as sf
from tests.training.numbered import shown

folder, steps_until_killed = Path(sys.argv[1]), int(sys.argv[2])
stages = sf.decode(on_error="skip") | sf.resize(32, 32) | sf.batch(2) | sf.to_device("cpu")
loaders = {
    "clips": sf.clips(folder / "videos", 8, shuffle=True) | stages,
    "streams": sf.streams(folder / "videos", 2, 8, shuffle=True) | stages,
}
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
checkpoint = folder / "checkpoint.json"
if checkpoint.exists():
    for name, state in json.loads(checkpoint.read_text()).items():
        loaders[name].load_state_dict(state)


def train(name, loader):
    for epoch in range(loader.state_dict()["epoch"], 2):
        loader.set_epoch(epoch)
        for batch in loader:
            model(batch.frames.float()).mean().backward()  # waits for the other rank
            with open(folder / f"rank-{dist.get_rank()}.jsonl", "a") as log:
                print(json.dumps([name, epoch, [shown(clip) for clip in batch.clips()]]), file=log)
            yield True


jobs, steps = [train(name, loader) for name, loader in loaders.items()], 0
while any([next(job, False) for job in jobs]):  # noqa: C419  (both must take their step)
    if (steps := steps + 1) == steps_until_killed:
        dist.barrier()
        if dist.get_rank() == 0:
            checkpoint.write_text(json.dumps({name: loader.state_dict() for name, loader in loaders.items()}))
            print("saved", flush=True)
        threading.Event().wait()
dist.destroy_process_group()
