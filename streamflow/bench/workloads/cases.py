"""The workloads' numbers, and the cases that a sweep over them makes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_COMMON = {"workers": None, "prefetch": 2, "initial_fill": 16, "step": 0.0}
_TRAINING = {"height": 224, "width": 224, "color": "rgb", "clips_per_video": 1, **_COMMON}
_UPLOAD = {"height": 224, "width": 224, "color": "rgb", "video_size": "1280x720", "batch_size": 1, **_COMMON}

# A flag applies only to the workloads that have its number here.
DEFAULTS: dict[str, dict[str, Any]] = {
    "streams": dict(batch_size=4, frames=10, height=240, width=320, color="gray", layout="TBHWC", **_COMMON),
    "sequences": dict(batch_size=10, frames=16, height=256, width=256, color="rgb", layout="BTHWC", **_COMMON),
    "clips": dict(batch_size=4, frames=8, stride=8, layout="BTHWC", **_TRAINING),
    "slowfast": dict(batch_size=4, frames=32, fps=15.0, slow_stride=4, **_TRAINING),
    "items": {"batch_size": 32, "item": "memory", "collate": "sum", "workers": None, "step": 0.0},
}
# The same work on videos of a set size, to which the given ones are scaled.
DEFAULTS |= {
    "sequences-256": {**DEFAULTS["sequences"], "video_size": "256x256"},
    "sequences-454": {**DEFAULTS["sequences"], "video_size": "454x256", "height": 224, "width": 224},
    "streams-720p": {**DEFAULTS["streams"], "video_size": "1280x720"},
    "clips-454": {**DEFAULTS["clips"], "video_size": "454x256"},
}
DEFAULTS |= {
    "clips-unopened": {**DEFAULTS["clips-454"], "unopened": True},
    **{f"clips-{codec}": {**DEFAULTS["clips-454"], "video_codec": codec} for codec in ("hevc", "av1", "vp9")},
    "upload-5min": {**_UPLOAD, "frames": 16, "video_seconds": 300.0},
    "upload-25s": {**_UPLOAD, "frames": 64, "video_seconds": 25.0},
}

# A user is free to choose these, so each loader is judged at its best. The other numbers change the work.
TUNABLE = ("batch_size", "frames", "workers", "prefetch", "initial_fill")


@dataclass(frozen=True)
class Case:
    """One workload with one value for each of its numbers."""

    name: str  # in `DEFAULTS`
    numbers: dict[str, Any]
    swept: tuple[str, ...] = ()

    @property
    def workload(self) -> str:
        return self.name.partition("-")[0]

    @property
    def video_size(self) -> tuple[int, int] | None:
        width, _, height = self.numbers.get("video_size", "").partition("x")
        return (int(width), int(height)) if height else None

    @property
    def never_seen(self) -> bool:
        """Whether each clip comes from a video that the loader has not met."""
        return self.workload == "upload" or "unopened" in self.numbers

    @property
    def contest(self) -> str:
        """The name shared by the cases whose loaders are compared with each other."""
        defaults = DEFAULTS[self.name]
        changed = [name for name in defaults if name not in TUNABLE and self.numbers[name] != defaults[name]]
        return f"{self.name} ({describe(self.numbers, changed)})" if changed else self.name

    @property
    def setting(self) -> str:
        return describe(self.numbers, self.swept)


def describe(numbers: Mapping[str, Any], names: Sequence[str]) -> str:
    shown = (f"{numbers[name]:g}" if isinstance(numbers[name], float) else numbers[name] for name in names)
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in zip(names, shown, strict=True))


def sweep(workloads: Sequence[str], chosen: Mapping[str, Sequence[Any] | None]) -> list[Case]:
    """Return every combination of the `chosen` values, for each workload."""
    cases = []
    for workload in workloads:
        values = {name: chosen.get(name) or [default] for name, default in DEFAULTS[workload].items()}
        if workload.startswith("upload"):  # one comes at a time
            values["batch_size"] = [1]
        swept = tuple(name for name in TUNABLE if len(values.get(name, ())) > 1)
        for point in itertools.product(*values.values()):
            cases.append(Case(workload, dict(zip(values, point, strict=True)), swept))
    return cases
