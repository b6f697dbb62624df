"""A block of text that is drawn again in place."""

import shutil
from typing import TextIO

from streamflow.engine.stats.table import printable


class Screen:
    """On a terminal each picture replaces the last. In a file or a pipe it follows it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._drawn = 0

    def show(self, text: str) -> None:
        lines = [printable(line) for line in text.split("\n")]
        if self._stream.isatty():
            # A line that wrapped, or a picture that scrolled, could not be found again to be erased.
            columns, rows = shutil.get_terminal_size()
            lines = [line[: columns - 1] for line in lines][-max(1, rows - 1) :]
            self._write(self._eraser() + "".join(f"{line}\n" for line in lines))
            self._drawn = len(lines)
        else:
            self._write("\n".join(lines) + "\n\n")

    def clear(self) -> None:
        self._write(self._eraser())
        self._drawn = 0

    def _eraser(self) -> str:
        return f"\x1b[{self._drawn}F\x1b[J" if self._drawn else ""

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
