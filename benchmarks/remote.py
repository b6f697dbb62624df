"""Random clips from a server that adds 50 ms to each request, against local files and TorchCodec."""

import itertools
import os
import random
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.sides import BATCH, random_clips, torchcodec_frames
from benchmarks.kit.slow_server import serve_slowly

_FRAMES, _STRIDE, _DELAY_S, _PEER_THREADS = 16, 4, 0.05, 16


def inputs(bench: Bench) -> list[str]:
    return bench.videos(bench.pick((454, 256), (320, 180)), files=bench.pick(128, 8))


def run(bench: Bench) -> None:
    paths = inputs(bench)
    lengths = [len(sf.Video(path)) for path in paths]
    with serve_slowly(paths, _DELAY_S) as urls:
        sides = {
            "streamflow, URLs": partial(_ours, urls),
            "streamflow, local files": partial(_ours, paths),
            "TorchCodec, URLs": bench.peer(partial(_torchcodec, urls, lengths)),
        }
        indexing = {"skip": len(paths) // BATCH, "seconds": 12}
        bench.race("After the first epoch", sides, unit="clips", each=BATCH, waits=True, **indexing)


def _ours(videos: list[str]) -> sf.Pipeline:
    os.environ["no_proxy"] = "127.0.0.1"
    return random_clips(videos, _FRAMES, _STRIDE)


def _torchcodec(urls: list[str], lengths: list[int]) -> Iterator[Any]:
    os.environ["no_proxy"] = "127.0.0.1"
    span, pending = (_FRAMES - 1) * _STRIDE + 1, deque[Future[Any]]()
    with ThreadPoolExecutor(_PEER_THREADS) as pool:
        for url, length in itertools.cycle(zip(urls, lengths, strict=True)):
            start = random.randint(0, length - span)
            pending.append(pool.submit(torchcodec_frames, url, range(start, start + span, _STRIDE)))
            if len(pending) >= 2 * _PEER_THREADS:
                yield [pending.popleft().result() for _ in range(BATCH)]
