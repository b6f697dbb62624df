"""How many requests can be answered within a time, going by those that have been."""

import math

_MARGIN = 0.8  # of the time, since answers vary
_WEIGHT = 0.2  # of the newest answer


class Forecast:
    """A request takes one turn for each that is ahead of it, and at least one for each that can be worked on at once.

    `width` is that number. The turn is measured from whole answers, so it includes every wait and overhead.
    """

    def __init__(self) -> None:
        self._turn_s = 0.0
        self._answers = 0

    def note(self, seconds: float, ahead: int, width: int, *, answered: bool) -> None:
        """Learn from a request. One that ran out of time shows only that it would have taken longer."""
        turn_s = seconds / max(ahead + 1, width)
        if answered or turn_s > self._turn_s:
            self._answers += 1  # the second replaces the first, in which a model may have warmed up
            self._turn_s += (turn_s - self._turn_s) * (_WEIGHT if self._answers > 2 else 1.0)

    def places(self, within_s: float, width: int) -> float:
        """Return how many requests may be under way. Those that need not queue always may, so it goes on learning."""
        return max(width, int(_MARGIN * within_s / self._turn_s)) if self._turn_s else math.inf
