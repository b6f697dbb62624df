"""What `prepare` has written into a folder, so that it goes on after a stop and replaces no file but its own."""

import hashlib
import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from streamflow.errors import StreamflowError, UsageError

JOURNAL = ".prepared.jsonl"
_VERSION = 1

Record = dict[str, Any]


class Journal:
    """A line is written before its copy takes its name, so a kill leaves no copy that the journal doesn't know."""

    def __init__(self, folder: str, file: TextIO) -> None:
        self.names: dict[str, str] = {}  # the last that each source had
        self._folder, self._file = folder, file
        self._records: defaultdict[str, list[Record]] = defaultdict(list)  # by name
        self._lock = threading.Lock()
        file.seek(0)
        for line in file:
            with suppress(json.JSONDecodeError, KeyError, TypeError, AttributeError):  # a line that a kill cut short
                record = json.loads(line)
                if record.get("version", _VERSION) != _VERSION:
                    raise UsageError(f"{folder}: another version of streamflow wrote this folder. Choose a new one")
                if not os.path.isabs(name := record["name"]) and ".." not in name.split("/"):
                    self.names[record["source"]] = name
                    self._records[name].append(record)
        print("\n" + json.dumps({"version": _VERSION}), file=file, flush=True)

    def record_of(self, name: str) -> Record | None:
        """Return what is known of the file of this name, or None if it is missing or not as it was written."""
        path = os.path.join(self._folder, name)
        with suppress(OSError, KeyError, TypeError):
            size, changed = _stamp(path)
            alike = [record for record in reversed(self._records[name]) if record["stamp"][0] == size]
            if alike and not os.path.islink(path):
                # Copying the folder changes the times. A record with no digest has only its size to go by.
                digest = alike[0].get("digest") if alike[0]["stamp"][1] == changed else _digest(path)
                return next((record for record in alike if record.get("digest", digest) == digest), None)
        return None

    def is_foreign(self, name: str) -> bool:
        return os.path.lexists(os.path.join(self._folder, name)) and self.record_of(name) is None

    def add(self, draft: str, record: Record) -> None:
        """Give a finished draft the name that its record has."""
        output = os.path.join(self._folder, record["name"])
        if self.is_foreign(record["name"]):
            raise StreamflowError(f"{output}: something else has just written this file. Run prepare again")
        record = {**record, "stamp": _stamp(draft), "digest": _digest(draft)}
        with self._lock:
            print(json.dumps(record), file=self._file, flush=True)
            self._records[record["name"]].append(record)
        os.replace(draft, output)


@contextmanager
def journal_of(folder: str) -> Iterator[Journal]:
    """Hold the folder's journal open and locked."""
    path = os.path.join(folder, JOURNAL)
    try:
        os.makedirs(folder, exist_ok=True)
        if not os.path.exists(path) and any(name[0] != "." and name != "lost+found" for name in os.listdir(folder)):
            raise UsageError(f"{folder}: this folder holds files that prepare did not write. Choose a new or empty one")
        with open(path, "a+", encoding="ascii", errors="replace") as file:
            _lock(file, folder)
            yield Journal(folder, file)
    except OSError as error:
        raise StreamflowError(f"{error.filename or folder}: can't be written: {error.strerror}") from None


def _stamp(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_size, int(status.st_mtime)]


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


def _lock(file: TextIO, folder: str) -> None:
    with suppress(ImportError, OSError):  # not every system or network disk has locks
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"{folder}: another prepare is writing to this folder") from None
