"""The private wrapper in which an item travels from the source to the consumer."""

import asyncio
import enum
import reprlib
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from streamflow.errors import redact

# Where to resume: a position in the source, or after a stage that splits items, [its input's cursor, that stage,
# outputs to skip].
Cursor = int | list[Any]

SCALARS = frozenset({int, float, bool, type(None)})  # these are never measured

_SAMPLED_PARTS = 64


class Kind(enum.Enum):
    VALUE = enum.auto()
    HOLE = enum.auto()  # a position with no item, and in a batch with no row. Its value may say whose place it is
    PADDING = enum.auto()  # a hole that has been filled, for a batch or for the consumer
    ERROR = enum.auto()  # the value is the exception
    ROUND = enum.auto()  # ends what an on-demand source sent for one demand
    LANE_END = enum.auto()  # follows the last item of its lane, from a source whose lanes end while it goes on


VALUE, HOLE, PADDING, ERROR = Kind.VALUE, Kind.HOLE, Kind.PADDING, Kind.ERROR
ROUND, LANE_END = Kind.ROUND, Kind.LANE_END


class Lane:
    """One unbroken run of related items: a slot's visit to a video, or one connection to a camera."""

    def __init__(self, name: Hashable, subject: str = "") -> None:
        self.name = name
        self.subject = subject  # the camera's name or the video's path


class Affinity(NamedTuple):
    """A source's hint on which items should share a worker. Results never depend on it."""

    key: Hashable  # items with one key run one at a time, in order, and on one worker where that matters
    merge: bool = False  # waiting items with this key may go into one call
    more: bool = False  # worth holding back until an item without this flag arrives
    pinned: bool = False  # the key is a small number that picks the worker


class Sample(NamedTuple):
    """All that the pipeline knows about an item, apart from its value. What is made of the item inherits it."""

    number: Cursor | None = None  # in the epoch of all ranks together, where that is not the envelope's `start`
    seed: str | None = None  # of its random draws, where the source has a better one than its number
    lane: Lane | None = None
    turn: int | None = None  # its place in its lane, where that is not its position
    affinity: Affinity | None = None
    receipts: tuple[Any, ...] = ()  # the source's notes on the items that this was made of, to count each once
    reply: Any = None  # whoever waits for this item in `serve`
    alone: bool = False  # goes into a batch of its own
    row: Any = None  # its dataset's row, geometry and the like, which stages attach again after the user's code


_UNKNOWN = Sample()


class Envelope:
    """An item on its way. A user's function sees the value alone."""

    # Class-level defaults keep the constructor cheap.
    kind = VALUE
    frames = nbytes = 0
    members: list["Envelope"] | None = None  # the items of a batch, without their values
    place: Any = None  # the row of a batch that was reserved for it

    def __init__(self, value: Any, position: int, arrival: float, sample: Sample = _UNKNOWN) -> None:
        self.value = value
        self.start: Cursor = position  # resuming here makes this item again
        self.end: Cursor = position + 1  # resuming here makes the next one
        self.arrival = arrival  # on the `time.monotonic` clock
        self.sample = sample

    @property
    def key(self) -> Cursor:
        """What tells this item from all others of the epoch, on every rank."""
        return self.start if self.sample.number is None else self.sample.number

    @property
    def rows(self) -> list["Envelope"]:
        """The members that have a row in this batch."""
        return [member for member in self.members or () if member.kind is not HOLE]

    @property
    def wanted(self) -> bool:
        """Whether anybody still waits for it. Only a request to `serve` can be given up."""
        if self.members:
            return any(member.wanted for member in self.rows)
        return self.sample.reply is None or self.sample.reply.wanted

    @property
    def position(self) -> int:
        """The source's position for this item, or for the one that it was made of."""
        cursor = self.start
        while isinstance(cursor, list):
            cursor = cursor[0]
        return cursor

    def carry(self, value: Any) -> "Envelope":
        """Replace the value, and note its size."""
        self.value = value
        if type(value) not in SCALARS:
            self.frames, self.nbytes = measure(value)
        elif self.nbytes:
            self.frames = self.nbytes = 0
        return self

    def empty(self, value: Any = None) -> "Envelope":
        """Make a hole of it."""
        self.kind, self.value, self.nbytes, self.frames = HOLE, value, 0, 0
        return self

    def fail(self, error: BaseException, stage: str, doing: str | None = None) -> "Envelope":
        """Replace the value by the error that `stage` raised on it."""
        if isinstance(error, StopIteration | StopAsyncIteration | GeneratorExit | asyncio.CancelledError):
            # Raised as itself, it would end the consumer's loop as if the data had run out, or cancel its task.
            cause, error = error, RuntimeError(f"the stage raised {type(error).__name__}")
            error.__cause__ = cause
        error.add_note(f"In stage {stage!r}, at item {self.position}: {doing or _describe(self.value)}")
        self.kind, self.value, self.nbytes, self.frames = ERROR, error, 0, 0
        return self


def hole(position: int, value: Any = None) -> Envelope:
    return Envelope(None, position, time.monotonic()).empty(value)


def measure(value: Any, depth: int = 4) -> tuple[int, int]:
    """Return the number of real frames in `value`, and about how many bytes it holds.

    A class can say so itself, with a method `__measure__(measure)`.
    """
    if type(value) in SCALARS:
        return 0, 0
    if (own := getattr(type(value), "__measure__", None)) is not None:
        return own(value, measure)  # type: ignore[no-any-return]
    if isinstance(value, bytes | bytearray | str):
        return 0, len(value)
    parts: Sequence[Any]
    try:
        if isinstance(value, dict):
            parts = list(value.values())
        elif isinstance(value, list | tuple):
            parts = value
        elif isinstance(nbytes := getattr(value, "nbytes", None), int):
            return 0, nbytes
        else:
            parts = list(getattr(value, "__dict__", {}).values())
    except Exception:  # a sparse tensor raises for its size, and a user's `__getattr__` may raise anything
        return 0, 0
    if not parts or not depth:
        return 0, 0
    frames = nbytes = 0
    for part in parts[:_SAMPLED_PARTS]:
        part_frames, part_bytes = measure(part, depth - 1)
        frames += part_frames
        nbytes += part_bytes
    scale = max(1, len(parts) / _SAMPLED_PARTS)
    return round(frames * scale), round(nbytes * scale)


class _ShortRepr(reprlib.Repr):
    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(redact(text), level)  # before the cut, which could hide that this is a URL

    def repr_bytes(self, data: bytes, level: int) -> str:
        return f"<{len(data)} bytes>"

    def repr_ndarray(self, array: Any, level: int) -> str:
        return f"<{array.dtype} {tuple(array.shape)}>"

    repr_Tensor = repr_ndarray

    def repr_instance(self, value: Any, level: int) -> str:
        try:
            return redact(repr(value))[: self.maxother]
        except Exception:
            return f"<{type(value).__name__}>"


def _describe(value: Any) -> str:
    short = _ShortRepr()
    short.maxstring = short.maxother = 300
    return short.repr(value)
