"""streamflow as the video reader of other libraries.

`streamflow.compat.torchcodec` and `streamflow.compat.decord` stand in for those packages. `enable` puts streamflow
inside the libraries that read video for you.
"""

import importlib
import importlib.metadata
import re
import warnings
from typing import NamedTuple

from streamflow.errors import UsageError, check_choice


class _Host(NamedTuple):
    hook: str
    oldest: tuple[int, ...]
    first_unknown: tuple[int, ...]


_HOSTS = {
    "transformers": _Host("transformers", (5, 0), (6,)),
    "qwen-vl-utils": _Host("qwen", (0, 0, 14), (0, 1)),
    "datasets": _Host("datasets", (4, 0), (6,)),
}


def enable(*hosts: str) -> list[str]:
    """Make streamflow the video reader of transformers, qwen-vl-utils and datasets, and return those that it now is of.

    Neither TorchCodec nor a system FFmpeg is then needed. It lasts for this process and those that it forks. A
    DataLoader's spawned workers import your script anew, so call it at the top, outside `if __name__ == "__main__"`.

    Args:
        *hosts: Package names. One that is missing, or whose release the hook doesn't know, raises `UsageError`. With no
            names, missing ones are passed over, and an unknown release keeps its own reader, with a warning.
    """
    enabled = []
    for name in hosts or _HOSTS:
        check_choice("a host", name, tuple(_HOSTS))
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            if hosts:
                raise UsageError(f"{name} is not installed") from None
            continue
        hook, oldest, first_unknown = _HOSTS[name]
        if oldest <= tuple(map(int, re.findall(r"\d+", version)[:3])) < first_unknown:
            importlib.import_module(f"{__name__}.{hook}").install()
            enabled.append(name)
            continue
        known = f"{name}>={'.'.join(map(str, oldest))},<{'.'.join(map(str, first_unknown))}"
        problem = f"{name} {version} keeps its own video reader, since streamflow's hook is for {known}"
        if hosts:
            raise UsageError(problem)
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return enabled
