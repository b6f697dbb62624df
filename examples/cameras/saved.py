"""What was set up on the page, kept for the next start."""

import json
import os
import tempfile
from pathlib import Path

VERSION = 1


class Saved:
    """The addresses hold passwords, so only the file's owner can read it."""

    def __init__(self, folder):
        self.file = Path(folder, "cameras.json").absolute()
        self.addresses, self.recorded = {}, set()  # by the cameras' names
        if self.file.exists():
            try:
                content = json.loads(self.file.read_text(encoding="utf-8"))
                self.addresses, self.recorded = dict(content["addresses"]), set(content["recorded"])
                if content["version"] != VERSION:
                    raise ValueError
            except (ValueError, TypeError, KeyError):
                raise OSError(f"{self.file} is not this app's list of cameras. Mend it, or move it away.") from None

    def write(self):
        self.file.parent.mkdir(parents=True, exist_ok=True)
        content = {"version": VERSION, "addresses": self.addresses, "recorded": sorted(self.recorded)}
        descriptor, new = tempfile.mkstemp(dir=self.file.parent, prefix=".")  # with the mode 600
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                json.dump(content, file, indent=2)
            os.replace(new, self.file)
        finally:
            Path(new).unlink(missing_ok=True)
