"""Indexing that one file kills, as a fault in FFmpeg would. Worker processes import it."""

import os
import signal

from streamflow.sources.dataset import indexer


class Deadly(indexer._Indexing):
    def run(self, task):
        if task.value[0].endswith("01.mp4"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().run(task)
