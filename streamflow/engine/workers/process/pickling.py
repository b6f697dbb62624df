"""Pickling between a pipeline and its worker processes, with large arrays passed by reference."""

import contextlib
import functools
import io
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.runtime.buffers import Lease, lease_of
from streamflow.engine.workers.work import Outcome, Outcomes
from streamflow.errors import StreamflowError, UsageError

T = TypeVar("T")

_SHARED_FROM_BYTES = 32 * 1024


class RemoteTraceback(Exception):
    """The traceback of an error in a worker process, shown as that error's cause."""


class Pickler(pickle.Pickler):
    """`adopt` says whether the other side can see a lease. Other large arrays move into new ones, from `lease`."""

    def __init__(self, adopt: Callable[[Lease], bool], lease: Callable[[int], Lease]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._adopt = adopt
        self._lease = lease

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, item: Any) -> Any:
        if type(item) is np.ndarray and not item.dtype.hasobject:
            return self._by_reference(item)
        return reduce_tensor(item) or NotImplemented

    def _by_reference(self, array: NDArray[Any]) -> Any:
        lease = lease_of(array)
        if lease is None or not self._adopt(lease):
            if array.nbytes < _SHARED_FROM_BYTES:
                return NotImplemented
            lease = self._lease(array.nbytes)
            source, array = array, np.ndarray(array.shape, array.dtype, np.asarray(lease))
            np.copyto(array, source)
        memory, offset = lease.block
        start = array.ctypes.data - memory.ctypes.data
        return _shared_array, (offset, memory.size, array.shape, array.dtype, start, array.strides)


class Unpickler(pickle.Unpickler):
    """`find` gives the lease at an offset, of a size. `load_main` makes the user's script `__main__`."""

    def __init__(self, data: bytes, find: Callable[[int, int], Lease], load_main: Callable[[], None]) -> None:
        super().__init__(io.BytesIO(data))
        self._find = find
        self._load_main = load_main

    def find_class(self, module: str, name: str) -> Any:
        if name == "_shared_array" and module == __name__:
            # Not a bound method: the memo would tie a cycle, and hold the leases until the next collection.
            return functools.partial(_shared_array, self._find)
        if module in ("__main__", "__mp_main__"):
            self._load_main()
            module = "__main__"
        return super().find_class(module, name)


def reduce_tensor(item: Any) -> tuple[Any, ...] | None:
    """Pickle a plain tensor as an array. Torch's own way copies it twice, and can't load uint16 or float8."""
    kind = type(item)
    if kind.__name__ != "Tensor" or kind.__module__ != "torch" or item.requires_grad:
        return None
    with contextlib.suppress(TypeError, RuntimeError):  # it is sparse, say, or on a GPU
        # NumPy lacks the small floats, so floats travel as integers of their size.
        bits = getattr(sys.modules["torch"], f"int{8 * item.element_size()}") if item.is_floating_point() else None
        return _tensor_of, ((item.view(bits) if bits else item).numpy(), item.dtype)
    return None


def _tensor_of(array: NDArray[Any], dtype: Any) -> Any:
    return sys.modules["torch"].from_numpy(array).view(dtype)  # loading `dtype` has imported torch


def dump_outcomes(outcomes: Outcomes, dump: Callable[[Any], T], dumps: Callable[[Any], bytes] = pickle.dumps) -> T:
    """Return what `dump` makes of `outcomes`. A result that it refuses becomes an error of that task alone."""

    def checked(outcome: Outcome) -> Outcome:
        try:
            dump(outcome.value)
        except Exception as error:
            return Outcome(error=UsageError(f"the result can't be pickled to leave the worker process: {error}"))
        return outcome

    for outcome in outcomes:
        if outcome is not None and outcome.error is not None:
            outcome.error = PackedError(outcome.error, dumps)  # type: ignore[assignment]
    try:
        return dump(outcomes)
    except Exception:
        return dump([outcome and checked(outcome) for outcome in outcomes])


class PackedError:
    """Unpickles as the error itself, with its traceback as the cause."""

    def __init__(self, error: BaseException, dumps: Callable[[Any], bytes] = pickle.dumps) -> None:
        self._text = "".join(traceback.format_exception(error))
        self._error: Any = error
        for candidate in (error, _WithoutInit(error)):
            try:
                if str(pickle.loads(dumps(candidate))) == str(error):
                    self._error = candidate
                    return
            except Exception:
                continue
        self._error = StreamflowError(f"{type(error).__name__}: {error}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_traceback, (self._error, self._text)


class _WithoutInit:
    """Pickles an exception whose constructor doesn't take its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_error, (type(self._error), self._error.args, vars(self._error))


def _rebuild_error(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _with_traceback(error: BaseException, text: str) -> BaseException:
    error.__cause__ = RemoteTraceback(f"in the worker process:\n{text.rstrip()}")
    return error


def _shared_array(
    find: Callable[[int, int], Lease], offset: int, size: int, shape: Any, dtype: Any, start: int, strides: Any
) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.asarray(find(offset, size)), start, strides)
