"""Reads a `Video` column in other processes, with `enable` called in the first alone: `in_workers.py PATH`."""

import sys

import datasets
import torch


def decoder_of(row):
    return type(row["video"]).__name__


if __name__ == "__main__":
    import streamflow.compat

    streamflow.compat.enable("datasets")
    table = datasets.Dataset.from_dict({"video": [sys.argv[1]] * 2}).cast_column("video", datasets.Video())
    print("map:", list(table.map(lambda row: {"frames": len(row["video"])}, num_proc=2)["frames"]))
    loader = torch.utils.data.DataLoader(
        table, None, num_workers=1, collate_fn=decoder_of, multiprocessing_context="spawn"
    )
    print("spawned:", list(loader))
