"""What a camera's figures say of its health. Some of that shows only from one reading to the next."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from streamflow.engine.stats.advice import Cause

# grafana/prometheus/alerts.yml has the same limits.
FROZEN_S = 30.0
SLOW_SHARE = 0.25  # of its usual rate. Some cameras halve it at night
FLAPS, FLAP_WINDOW_S = 3, 600.0

_SPAN_S, _SPAN_FRAMES = 5.0, 20  # the least that a rate is taken over


class _Trend(NamedTuple):
    frames: int  # at the start of this span, as is the next
    read_s: float  # for which it has been live, and was not held up by a full branch
    reconnections: int
    fps: float = 0.0  # of the last span
    usual_fps: float = 0.0
    returns: tuple[float, ...] = ()  # when it was seen to have reconnected


class CameraTrends:
    def __init__(self) -> None:
        self._trends: dict[str, _Trend] = {}

    def add_to(self, cameras: dict[str, dict[str, Any]], now: float) -> dict[str, dict[str, Any]]:
        """Return the figures with `fps`, `usual_fps` and `flaps` added."""
        self._trends = trends = {name: _follow(self._trends.get(name), each, now) for name, each in cameras.items()}
        return {
            name: cameras[name] | {"fps": trend.fps, "usual_fps": trend.usual_fps, "flaps": len(trend.returns)}
            for name, trend in trends.items()
        }


def _follow(trend: _Trend | None, figures: Mapping[str, Any], now: float) -> _Trend:
    frames, reconnections = figures["received"], figures["reconnections"]
    read_s = figures["up_s"] - figures["held_s"]
    if trend is None or frames < trend.frames:  # or another camera has taken its name
        return _Trend(frames, read_s, reconnections)
    returns = (*trend.returns, *[now] * (reconnections - trend.reconnections))
    trend = trend._replace(reconnections=reconnections, returns=tuple(t for t in returns if now - t < FLAP_WINDOW_S))
    span_s, count = read_s - trend.read_s, frames - trend.frames
    if span_s < _SPAN_S or max(count, trend.usual_fps * span_s) < _SPAN_FRAMES:
        return trend
    # A rate is usual once it has held for two spans, since a stream may begin with a burst.
    usual_fps = max(trend.usual_fps, min(trend.fps, count / span_s))
    return trend._replace(frames=frames, read_s=read_s, fps=count / span_s, usual_fps=usual_fps)


def camera_fault(figures: Mapping[str, Any]) -> Cause | None:
    if not figures["up"]:
        return None if figures["ended"] else Cause.CAMERA_DOWN
    if figures["still_s"] > FROZEN_S:
        return Cause.CAMERA_FROZEN
    return Cause.CAMERA_SLOW if figures["fps"] < SLOW_SHARE * figures["usual_fps"] else None


def saving_losses(figures: Mapping[str, Any]) -> list[str]:
    kinds = {"failed_saves": "event clips failed to save", "failed_recordings": "recordings failed"}
    kinds["lost_frames"] = "frames are missing from recordings"
    return [f"{figures[key]:,} {what}" for key, what in kinds.items() if figures.get(key)]
