"""Fuzz for ten minutes, all inputs side by side: `python -m tests.fuzz`.

A case fails on a crash, a hang, a large allocation, or any exception but the one that refuses such an input.
It depends on its number alone, so `python -m tests.fuzz indexes --first 812 --cases 1` runs it again.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.fuzz.campaign import fuzz
from tests.fuzz.inputs import INPUTS

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("inputs", nargs="*", help=f"any of {', '.join(INPUTS)}; all by default")
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--first", type=int, default=0, help="the number of the first case")
parser.add_argument("--cases", type=int, default=10**12, help="stop after so many of each input")
options = parser.parse_args()
names = options.inputs or list(INPUTS)
if unknown := set(names) - set(INPUTS):
    parser.error(f"there is no input called {unknown.pop()}")

with ThreadPoolExecutor(len(names)) as pool:
    results = list(
        pool.map(lambda name: fuzz(name, options.first, cases=options.cases, seconds=options.seconds), names)
    )
for name, found in zip(names, results, strict=True):
    for case, failure in found.failures.items():
        print(f"--- {name} --first {case} --cases 1\n{failure}")
    print(f"{name}: {found.cases:,} cases in {found.cpu_s:.0f} s of CPU, {len(found.failures)} failed")
sys.exit(any(found.failures for found in results))
