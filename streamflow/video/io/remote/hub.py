"""A file on the Hugging Face Hub, read from its HTTP address. The Hub's file system would call its API each time."""

import math
import threading
from functools import cached_property
from typing import Any
from urllib.parse import quote

from streamflow.video.io.remote.buckets import file_system
from streamflow.video.io.remote.http import HttpOrigin
from streamflow.video.io.remote.session import current_session
from streamflow.video.io.storage import unreadable


class _Hub:
    """One file system for all threads. fsspec gives each its own, and each asks whether a repository exists."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._systems: dict[object, Any] = {}

    def resolve(self, url: str) -> tuple[Any, Any]:
        with self._lock:
            own = file_system(url)[0]
            system = self._systems.setdefault((own.endpoint, own.token), own)
            try:
                return system, system.resolve_path(url)
            except Exception as error:  # the errors of its HTTP client have no base in common with OSError
                system.invalidate_cache()
                raise unreadable(url, error) from None

    def stop(self) -> None:
        pass


class HubOrigin(HttpOrigin):
    version_holds_s = math.inf  # the Hub limits how often it is asked

    def _address(self) -> tuple[str, str | None]:
        return self._resolved

    @cached_property
    def _resolved(self) -> tuple[str, str | None]:
        system, file = current_session().keep(_Hub).resolve(self.url)
        from huggingface_hub.utils import build_hf_headers

        if hasattr(file, "bucket_id"):
            url = f"{system.endpoint}/buckets/{file.bucket_id}/resolve/{quote(file.path)}"
        else:
            repository = file.repo_id if file.repo_type == "model" else f"{file.repo_type}s/{file.repo_id}"
            url = f"{system.endpoint}/{repository}/resolve/{quote(file.revision, safe='')}/{quote(file.path_in_repo)}"
        return url, build_hf_headers(token=system.token).get("authorization")
