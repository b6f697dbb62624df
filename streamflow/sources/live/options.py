"""How a camera is read: the options that `live` gives to all cameras, and `add` to one."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from streamflow.errors import UsageError, check_count, check_positive
from streamflow.video.live.connection import StreamSettings
from streamflow.video.live.network.options import checked_options


class CameraOptions(TypedDict, total=False):
    fps: float | None
    keyframes_only: bool
    loop: bool
    connect_timeout_s: float
    read_timeout_s: float
    max_backoff_s: float
    threads: int
    options: Mapping[str, str] | None
    history_s: float
    history_bytes: int


@dataclass(frozen=True)
class ReadingSettings:
    stream: StreamSettings
    loop: bool
    max_backoff_s: float
    history_s: float
    history_bytes: int
    given: Mapping[str, Any] = field(repr=False)

    @classmethod
    def checked(cls, **given: Any) -> Self:
        stream = StreamSettings(
            check_positive("connect_timeout_s", given["connect_timeout_s"]),
            check_positive("read_timeout_s", given["read_timeout_s"]),
            check_count("threads", given["threads"]),
            bool(given["keyframes_only"]),
            bool(given["realtime"]),
            checked_options(given["options"]),
        )
        history = check_seconds("history_s", given["history_s"]), check_count("history_bytes", given["history_bytes"])
        return cls(
            stream, bool(given["loop"]), check_positive("max_backoff_s", given["max_backoff_s"]), *history, given
        )

    def but(self, changes: Mapping[str, Any]) -> Self:
        if unknown := changes.keys() - CameraOptions.__annotations__.keys():
            raise UsageError(
                f"a camera has no option {min(unknown)!r}, only {', '.join(CameraOptions.__annotations__)}"
            )
        options = {**self.stream.options, **checked_options(changes.get("options"))}
        return self.checked(**{**self.given, **changes, "options": options})


def check_fps(fps: float | None) -> float | None:
    return None if fps is None else check_positive("fps", fps)


def check_seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise UsageError(f"{name} must be a number from 0 up, not {value!r}")
    return float(value)
