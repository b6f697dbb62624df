"""Runs numbered cases of one input in a process of its own, which a crash or a hang then ends."""

import faulthandler
import logging
import os
import resource
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path
from random import Random

from tests.fuzz.inputs import INPUTS

MOST_CPU_S, MOST_WALL_S = 20, 100  # for one case
MOST_GROWTH = 2**30  # bytes of memory in use
MOST_ADDRESSES = 8 * 2**30


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(name, first, end, deadline):
    warnings.simplefilter("ignore")
    logging.disable()
    faulthandler.enable()
    for number in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(number, chain=True)
    if sys.platform == "linux" and "asan" not in os.environ.get("LD_PRELOAD", ""):  # which reserves terabytes
        resource.setrlimit(resource.RLIMIT_AS, (MOST_ADDRESSES, MOST_ADDRESSES))
    at_first = peak_memory()
    for case in range(first, end):
        if time.time() > deadline:
            break
        Path("case").write_text(str(case))
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_S)
        signal.alarm(MOST_WALL_S)
        try:
            INPUTS[name](Random(f"{name} {case}"))
        except Exception:
            sys.exit(traceback.format_exc(-4))
        if (growth := peak_memory() - at_first) > MOST_GROWTH:
            sys.exit(f"It took {growth / 2**30:.1f} GiB of memory.")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
