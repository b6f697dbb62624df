"""Search for a wrong chain for longer than the tests do: `python -m tests.chains --minutes 20 --seed 1`."""

import argparse
import logging
import os
import tempfile
import time
from collections import Counter
from itertools import count

from tests.chains.drawing import search

parser = argparse.ArgumentParser(prog="python -m tests.chains", description=__doc__)
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--seed", type=int, default=1)
arguments = parser.parse_args()

logging.getLogger("streamflow").setLevel(logging.ERROR)  # the broken files are skipped over and over
with tempfile.TemporaryDirectory() as folder:
    os.environ["STREAMFLOW_CACHE_DIR"] = folder
    outcomes, start = Counter(), time.monotonic()
    for turn in count():
        processes = turn % 2 == 1
        outcomes += search(
            6 if processes else 150,
            number=arguments.seed * 10**6 + turn,
            processes=processes,
            slow=processes,
            shrink=True,
        )
        if (seconds := time.monotonic() - start) > 60 * arguments.minutes:
            break
print(f"Nothing found in {seconds:.0f} s, of which {time.process_time():.0f} s of CPU. Chains: {dict(outcomes)}")
