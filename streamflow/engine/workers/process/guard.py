"""Catches a script that starts its pipeline again when a worker process imports it."""

import contextlib
from collections.abc import Iterator

from streamflow.errors import UsageError

_importing = False


class _Unguarded(BaseException):
    """Gets past the script's own `except Exception`."""


@contextlib.contextmanager
def importing_script() -> Iterator[None]:
    global _importing
    _importing = True
    try:
        yield
    except _Unguarded:
        raise UsageError(
            "a worker process imported your script to find its function, and the script started a pipeline again. "
            'Put the code that runs the pipeline under `if __name__ == "__main__":`.'
        ) from None
    finally:
        _importing = False


def check() -> None:
    if _importing:
        raise _Unguarded
