"""What runs in a Ray actor, and the form in which values travel to it and back."""

import io
import os
import pickle
import socket
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from streamflow.engine.workers.process import pickling
from streamflow.engine.workers.work import Work, perform

# A pickle, and the memory of its arrays, which Ray puts into its object store as it is.
Parcel = tuple[bytes, list[NDArray[np.uint8]]]


class _ParcelPickler(ray.cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        return pickling.reduce_tensor(item) or super().reducer_override(item)


def pack(value: Any) -> Parcel:
    buffers: list[pickle.PickleBuffer] = []
    _ParcelPickler(file := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(value)
    return file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def unpack(parcel: Parcel) -> Any:
    # Arrays in the object store are read-only, and a consumer that kept them would fill it.
    return pickle.loads(parcel[0], buffers=[memory.copy() for memory in parcel[1]])


class StreamflowWorker:
    """Serves any number of runs, one call at a time."""

    def __init__(self) -> None:
        self._runs: dict[str, tuple[Work, str]] = {}
        self._home = os.getcwd()

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def run(self, run_id: str, setup: Parcel | None, tasks: Parcel) -> Parcel:
        """`setup` holds the work and the pipeline's current directory. It comes with the first call of a run."""
        try:
            if setup is not None:
                self._runs[run_id] = unpack(setup)
            work, folder = self._runs[run_id]
            os.chdir(folder if os.path.isdir(folder) else self._home)
            outcomes = perform(work, unpack(tasks))
        except BaseException as error:
            return pack(pickling.PackedError(error, ray.cloudpickle.dumps))
        for outcome in outcomes:
            if outcome is not None and outcome.error is not None:
                outcome.error.add_note(f"On the Ray node {socket.gethostname()}, in the folder {os.getcwd()}")
        return pickling.dump_outcomes(outcomes, pack, ray.cloudpickle.dumps)

    def finish(self, run_id: str) -> None:
        if run := self._runs.pop(run_id, None):
            run[0].close()
