"""Sentences as advice, which the diagnosis no longer reads. It goes with its last caller."""

from typing import NamedTuple

from streamflow.engine.stats.advice import Cause

__all__ = ["Cause", "Finding"]


class Finding(NamedTuple):
    cause: Cause
    reason: str
    steps: tuple[str, ...] = ()
