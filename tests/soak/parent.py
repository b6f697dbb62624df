"""A program that reads a case for ever, and says when its end may come: `python -m tests.soak.parent`."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.soak import pipelines
from tests.soak.reading import Consumer

if __name__ == "__main__":
    case, videos, cache, strike_at = pickle.load(sys.stdin.buffer)
    pipeline = pipelines.build(case, videos, cache=cache, futures=ThreadPoolExecutor(2))
    if case.fault == "parent exits":
        unfinished = iter(pipeline)
        for _ in range(strike_at):
            next(unfinished)
        sys.exit(0)
    Consumer(case, strike_at, lambda: print("now", flush=True)).read(pipeline)
    while True:
        Consumer(case, None, None).read(pipeline)
