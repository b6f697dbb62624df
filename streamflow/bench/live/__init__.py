"""The live benchmark: streamflow beside one OpenCV thread for each camera."""

from streamflow.bench.live.command import main

__all__ = ["main"]
