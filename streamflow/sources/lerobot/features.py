"""What a LeRobot sample holds: the features of `meta/info.json`, and the rows around its own that each is read at."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError

_DEPTH_CODES = 2**12


class DepthScale(NamedTuple):
    """How the 12 bits of a depth video stand for distances. The defaults are LeRobot's, in metres."""

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True


@lru_cache(maxsize=16)
def millimetres_of_codes(scale: DepthScale) -> NDArray[np.float32]:
    """The codes are evenly spaced, in the logarithm of the shifted distance or else in the distance itself."""
    near, far, shift, use_log = scale
    if use_log:
        metres = np.geomspace(near + shift, far + shift, _DEPTH_CODES) - shift
    else:
        metres = np.linspace(near, far, _DEPTH_CODES)
    return np.rint(metres * 1000).clip(0, 2**16 - 1).astype(np.float32)


@dataclass(frozen=True, slots=True)
class Feature:
    key: str
    dtype: str  # "video", "image", "string", or a NumPy type
    shape: tuple[int, ...]
    depth: DepthScale | None = None
    in_metres: bool = False  # of depth images
    steps: tuple[int, ...] | None = None  # from the sample's row to each that is read, if the user has given deltas

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")

    @property
    def is_still(self) -> bool:
        """Whether LeRobot gives this camera with no time axis."""
        return self.steps is None or (self.dtype == "video" and len(self.steps) == 1)

    def places(self, place: int, length: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the places in its episode that are read for a sample, and which of them stand in for one outside."""
        asked = np.add(self.steps or (0,), place)
        places = np.minimum(np.maximum(asked, 0), length - 1)
        return places, places != asked


def read_features(described: Mapping[str, Any]) -> list[Feature]:
    features = []
    for key, feature in described.items():
        info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
        depth = None
        if info.get("is_depth_map") or info.get("video.is_depth_map"):
            given = {name: info.get(f"video.{name}") for name in DepthScale._fields}
            depth = DepthScale(**{name: value for name, value in given.items() if value is not None})
        shape = tuple(map(int, feature["shape"]))
        features.append(Feature(key, str(feature["dtype"]), shape, depth, info.get("depth_unit") == "m"))
    return features


def with_deltas(
    features: Sequence[Feature], deltas: Mapping[str, Sequence[float]] | None, fps: float, tolerance_s: float
) -> tuple[Feature, ...]:
    if deltas is not None and not isinstance(deltas, Mapping):
        raise UsageError('delta_timestamps is a dict from features to seconds, such as {"action": [0.0, 0.1]}')
    by_key = {feature.key: feature for feature in features}
    for key, seconds in (deltas or {}).items():
        if key not in by_key:
            raise UsageError(f"delta_timestamps names {key!r}, but the features are {', '.join(by_key)}")
        by_key[key] = replace(by_key[key], steps=_steps(key, seconds, fps, tolerance_s))
    return tuple(by_key.values())


def _steps(key: str, given: Any, fps: float, tolerance_s: float) -> tuple[int, ...]:
    try:
        seconds = [] if isinstance(given, str) else [float(each) for each in given]
    except (TypeError, ValueError):
        seconds = []
    if not seconds or not all(math.isfinite(each) and abs(each * fps) < 2**31 for each in seconds):
        raise UsageError(f"delta_timestamps[{key!r}] must be a list of seconds, not {given!r:.80}")
    for each in seconds:
        if abs(each - (nearest := round(each * fps) / fps)) > tolerance_s:
            raise UsageError(
                f"delta_timestamps[{key!r}] has {each:g}, but rows are 1/{fps:g} s apart, and the nearest is at "
                f"{nearest:g}. Write each as a number of rows divided by {fps:g}"
            )
    return tuple(round(each * fps) for each in seconds)
