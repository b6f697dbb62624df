"""Private Linux namespaces: a network that has only loopback, and mounts that nobody else sees."""

import functools
import os
import shutil
import socket
import subprocess

_MARK = "STREAMFLOW_TEST_NAMESPACE"


@functools.cache
def prefix(*, own_processes=False):
    """Return the words that run a command in new namespaces, or None where the system forbids that.

    With `own_processes`, all that the command started ends with it.
    """
    if not (shutil.which("unshare") and shutil.which("ip")):
        return None
    words = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    words += ["--pid", "--kill-child", "--mount-proc"] if own_processes else []
    start = '"$@"; exit' if own_processes else 'exec "$@"'  # the first process has to reap orphans
    words += ["sh", "-c", f"ip link set lo up || exit; export {_MARK}=1; {start}", "sh"]
    return words if subprocess.run([*words, "true"], capture_output=True).returncode == 0 else None


def inside():
    """Return whether `prefix` started this process, and it can reach nothing but loopback."""
    if _MARK not in os.environ:
        return False
    import psutil

    up = [name for name, status in psutil.net_if_stats().items() if status.isup]
    return up == ["lo"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
