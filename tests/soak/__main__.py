"""Random pipelines under real faults: `python -m tests.soak --minutes 20 --seed 1`. Needs Linux."""

import argparse
import contextlib
import faulthandler
import itertools
import logging
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path

from tests.forks.children import in_child
from tests.scale import namespaces
from tests.soak import cases, census, pipelines
from tests.soak.trial import Trial, make_footage

RESIDENT_SLACK_MIB = 64  # malloc keeps some freed memory for each thread that it has seen at once
HEAP_SLACK_MIB = 6  # modules that load late, and the indexes of changed files


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, help="stop after this many")
    parser.add_argument("--case", type=int, help="repeat only the case with this number")
    parser.add_argument("--fault", action="append", choices=cases.FAULTS, help="only this fault (may be repeated)")
    parser.add_argument(
        "--ray", action="store_true", help="run on a Ray cluster of its own, with the faults that apply"
    )
    parser.add_argument("--hang-s", type=int, default=90, help="a case that takes longer has hung")
    parser.add_argument("--verbose", action="store_true", help="print each case")
    return parser.parse_args()


def run_case(case, footage, hang_s):
    """Return how the case ended, and what it found."""

    def give_up(*_):
        print(f"HANG in {case}", *findings, sep="\n", flush=True)
        faulthandler.dump_traceback()
        os._exit(1)

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(hang_s)
    before, findings, ending = census.take(case.head.executor == "ray"), [], "finding"
    threading.excepthook = lambda details: findings.append("".join(traceback.format_exception(details.exc_value)))
    (scratch := footage / "scratch").mkdir()
    try:
        ending = Trial(case, footage, scratch).run()
    except Exception as error:
        findings.append(str(error) if isinstance(error, AssertionError) else traceback.format_exc())
    findings += [f"{kind} went from {was} to {now}" for kind, (was, now) in census.leaks_since(before).items()]
    shutil.rmtree(scratch)
    signal.alarm(0)
    return ending, findings


def soak(options, footage):
    chosen = options.fault or (cases.RAY_FAULTS if options.ray else cases.FAULTS)
    faults = [fault for fault in chosen if namespaces.inside() or fault not in cases.MOUNT_FAULTS]
    if not namespaces.inside():
        print("Full disks are left out: they need a mount namespace, and `unshare` is not permitted here.")
    make_footage(footage)
    for number in range(8):
        pipelines.expected(cases.draw(0, number), footage / "videos")
    in_child(int)  # OpenBLAS ends its threads at the first fork
    memory = census.memory()
    deadline = time.monotonic() + 60 * options.minutes
    endings, failed = defaultdict(Counter), 0
    numbers = itertools.count() if options.case is None else itertools.repeat(options.case, options.cases or 1)
    for number in itertools.islice(numbers, options.cases):
        case = cases.draw(options.seed, number, chosen, on_ray=options.ray)
        if time.monotonic() > deadline:
            break
        if case.fault not in faults:
            continue
        if options.verbose:
            print(case, flush=True)
        ending, findings = run_case(case, footage, options.hang_s)
        endings[case.fault][ending] += 1
        if findings:
            failed += 1
            print(f"FINDING in {case}", *findings, sep="\n", end="\n\n", flush=True)
    resident, heap = ((now - was) / 2**20 for now, was in zip(census.memory(), memory, strict=True))
    for fault, counts in endings.items():
        print(f"{fault:24}", ", ".join(f"{count} {ending}" for ending, count in sorted(counts.items())))
    total = sum(counts.total() for counts in endings.values())
    print(f"Seed {options.seed}: {total} cases, {failed} with findings.")
    print(f"Resident memory grew by {resident:.1f} MiB, and the heap in use by {heap:.1f} MiB.")
    return failed == 0 and resident <= RESIDENT_SLACK_MIB and heap <= HEAP_SLACK_MIB


@contextlib.contextmanager
def ray_cluster(folder):
    if not namespaces.inside():
        sys.exit("Ray runs only in a network namespace, and `unshare` is not permitted here.")
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    os.environ |= {"PYTHONPATH": str(Path(__file__).parents[2]), "HOME": folder}  # Ray writes into the home folder
    import ray

    quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "error"}
    with ray.init(address="local", num_cpus=2, _temp_dir=f"{folder}/ray", **quiet):
        yield


def main():
    options = parse_options()
    if not namespaces.inside() and (prefix := namespaces.prefix()):
        os.execvp(prefix[0], [*prefix, sys.executable, "-m", "tests.soak", *sys.argv[1:]])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` would have it ignored
    logging.getLogger("streamflow").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        os.environ["STREAMFLOW_CACHE_DIR"] = f"{folder}/indexes"
        with ray_cluster(folder) if options.ray else contextlib.nullcontext():
            sys.exit(0 if soak(options, Path(folder)) else 1)


if __name__ == "__main__":
    main()
