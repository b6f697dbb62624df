"""Whether this process has its connection to Ray from a fork. Any call on such a connection would hang."""

import sys

from streamflow.forks import ProcessBound


class _RayConnection(ProcessBound):
    def after_fork(self) -> None:
        is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
        self.inherited = bool(is_initialized and is_initialized())


ray_connection = _RayConnection()
