"""One rank of a job, as a program: `python -m tests.monitor.training PORT`. A line on its input ends it."""

import sys
import threading
import time

import streamflow as sf
from streamflow.monitor.ranks import rank_and_size

is_slow = (rank_and_size() or [0])[0] == 1
augment = sf.map(lambda item: time.sleep(0.3 * is_slow), name="augment")
loader = (sf.source(range(10**9)) | augment).named("train")
print(sf.serve_metrics(loader, port=int(sys.argv[1])).page_url, flush=True)
lines = []
threading.Thread(target=lambda: lines.append(sys.stdin.readline()), daemon=True).start()
for _ in loader:
    time.sleep(0 if is_slow else 0.3)  # the others wait for it inside their step
    if lines:
        assert lines != ["fail\n"]
        break
