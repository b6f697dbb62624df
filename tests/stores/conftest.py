import pytest

from streamflow.video.index import store
from streamflow.video.io.remote import retries


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache folder. No proxy is used, and a retry follows at once."""
    monkeypatch.setenv("STREAMFLOW_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(retries, "RETRY_WAITS_S", (0, 0, 0))
    return tmp_path / "cache"


@pytest.fixture
def scans(monkeypatch):
    """The names of the videos that have been indexed."""
    names, build = [], store.build_index
    monkeypatch.setattr(store, "build_index", lambda file: names.append(file.name) or build(file))
    return names
