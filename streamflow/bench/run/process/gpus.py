"""Which GPUs there are, and whether torch can use them. Only the launcher imports this."""

import json
import os
import select
import signal
import warnings

import torch

from streamflow.bench.machine import has_nvidia_card

PROBE_S = 90.0


def probe_gpus(number: int) -> tuple[list[str], str]:
    """Return the names of the CUDA devices, and why device `number` can't be used. With no card, both are empty."""
    reader, writer = os.pipe()
    # In a process of its own: CUDA can't be used after a fork, and a faulty driver may crash or never return.
    if (probe := os.fork()) == 0:
        try:
            os.write(writer, json.dumps(_try_device(number)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        if not select.select([pipe], [], [], PROBE_S)[0]:
            os.kill(probe, signal.SIGKILL)  # and no waiting for it, since it may be stuck in the driver
            return [], f"CUDA did not start within {PROBE_S:g} s"
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(probe, 0)[1])
    names, problem = json.loads(answer) if answer else ([], f"starting CUDA ended its process with status {status}")
    return names, problem


def _try_device(number: int) -> tuple[list[str], str]:
    names: list[str] = []
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            if not torch.cuda.device_count() and not has_nvidia_card():
                return [], ""
            if not torch.backends.cuda.is_built():
                return [], f"torch {torch.__version__} is a build without CUDA"
            torch.cuda.init()
            names = [torch.cuda.get_device_name(each) for each in range(torch.cuda.device_count())]
            if number < len(names):  # a card that torch has no kernels for shows only when one is run
                torch.ones(2, device=f"cuda:{number}").sum().item()
        except Exception as error:  # DeferredCudaCallError is no RuntimeError
            causes = [f"{type(error).__name__}: {error}", *(str(warning.message) for warning in warned[:1])]
            return names, " ".join(" ".join(cause.split())[:400] for cause in causes)
    return names, ""
