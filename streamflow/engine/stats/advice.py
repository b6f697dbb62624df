"""What a diagnosis can conclude, as data. `wording.py` puts it into words."""

import enum
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

CONSUMER = "consumer"  # stands where a stage's name would


class Cause(enum.StrEnum):
    """Why a pipeline goes no faster. It is also the label `cause` of the metrics."""

    CONSUMER = "consumer"
    ARRIVALS = "arrivals"
    FAILING = "failing"
    STUCK = "stuck"
    LOOP_BLOCKED = "loop_blocked"
    CAMERA_DOWN = "camera_down"
    CAMERA_FROZEN = "camera_frozen"
    CAMERA_SLOW = "camera_slow"
    CONSUMER_BEHIND = "consumer_behind"
    IN_TURNS = "in_turns"
    BURSTS = "bursts"
    SOURCE = "source"
    INDEXING = "indexing"
    STORAGE = "storage"
    DECODING = "decoding"
    MODEL = "model"
    EVENT_LOOP = "event_loop"
    GIL = "gil"
    CORES = "cores"
    WORKERS = "workers"
    SERIAL = "serial"


HEALTHY = frozenset({Cause.CONSUMER, Cause.ARRIVALS})
AT_CAMERAS = (Cause.CAMERA_DOWN, Cause.CAMERA_FROZEN, Cause.CAMERA_SLOW)


class Action(enum.StrEnum):
    """The kind of a `Change`."""

    SET = "set"  # give the stage the settings
    MAKE_PLAIN = "make_plain"  # the same, once its async function is a plain one
    MAKE_IMPORTABLE = "make_importable"  # the same, once its function is at the top of a module
    MOVE_TO_MAP = "move_to_map"  # the consumer's work goes into a new map() with the settings
    LOAD_IN_MAP = "load_in_map"  # the source gives names, and a new map() with the settings loads them
    SHRINK = "shrink"
    PREPARE = "prepare"
    CACHE = "cache"
    COPY = "copy"
    INDEX = "index"


class Change(NamedTuple):
    """One thing to do to a pipeline.

    Attributes:
        action: What to do. `"set"` is to give `stage` the `settings`.
        stage: The stage's name. The settings of `"requests"` are those of `serve()`.
        settings: Keyword arguments, such as `{"workers": 4}`.
    """

    action: Action
    stage: str
    settings: Mapping[str, Any] = MappingProxyType({})


class Advice(NamedTuple):
    """What limits a pipeline, and what to do about it.

    Attributes:
        cause: Why it goes no faster.
        stage: The bottleneck's name, or `"consumer"`.
        changes: Each of these should help by itself. There are none if no setting would.
        cameras: The cameras that it is about, if it is about some and not all.
    """

    cause: Cause
    stage: str
    changes: tuple[Change, ...] = ()
    cameras: tuple[str, ...] = ()


def give(stage: str, **settings: Any) -> Change:
    return Change(Action.SET, stage, settings)
