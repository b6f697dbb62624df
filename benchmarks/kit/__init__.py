"""What every benchmark is written with. A benchmark is a file in `benchmarks/` with a one-line docstring and:

def clips(videos):                 # a side: it runs in a process of its own, and returns any iterable
    return sf.clips(videos, 8) | sf.decode() | sf.batch(4)

def inputs(bench):                 # optional: all that is slow to make, so that it can be made ahead
    return bench.videos(size=(454, 256)), bench.videos(size=(1280, 720))

def run(bench):
    small, large = inputs(bench)
    bench.race("Sizes", {"small": partial(clips, small), "large": partial(clips, large)}, unit="clips", each=4)
"""

from benchmarks.kit.bench import Bench

__all__ = ["Bench"]
