from functools import cache

import pytest

from tests.video.kinds import KINDS


@pytest.fixture(scope="session")
def file_of_kind(tmp_path_factory):
    return cache(lambda name: KINDS[name].make(tmp_path_factory.mktemp("kind") / name))
