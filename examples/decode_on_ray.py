"""Decode on a Ray cluster, and read the batches here: `python examples/decode_on_ray.py VIDEOS`.

It joins the cluster that RAY_ADDRESS names or that runs on this machine, or else starts one.
"""

import sys

import ray

import streamflow as sf

videos = sys.argv[1]

ray.init()
loader = (
    sf.clips(videos, frames=16, sampling="random", shuffle=True)
    | sf.decode(executor="ray")
    | sf.resize(224, 224)
    | sf.batch(8)
)
with loader:
    for batch in loader:
        print(batch.frames.shape)
    print(loader.stats())
