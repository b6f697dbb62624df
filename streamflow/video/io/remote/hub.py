"""A file on the Hugging Face Hub, read from its HTTP address. The Hub's file system would call its API each time."""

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
        self._system: Any = None

    def resolve(self, url: str) -> tuple[Any, Any]:
        with self._lock:
            self._system = self._system or file_system(url)[0]
            try:
                return self._system, self._system.resolve_path(url)
            except Exception as error:  # the errors of its HTTP client have no base in common with OSError
                self._system.invalidate_cache()
                raise unreadable(url, error) from None

    def stop(self) -> None:
        pass


class HubOrigin(HttpOrigin):
    def _address(self) -> tuple[str, str | None]:
        return self._resolved

    @cached_property
    def _resolved(self) -> tuple[str, str | None]:
        system, file = current_session().keep(_Hub).resolve(self.url)
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        if hasattr(file, "bucket_id"):
            url = f"{system.endpoint}/buckets/{file.bucket_id}/resolve/{quote(file.path)}"
        else:
            where = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": system.endpoint}
            url = hf_hub_url(file.repo_id, file.path_in_repo, **where)
        return url, build_hf_headers(token=system.token).get("authorization")
