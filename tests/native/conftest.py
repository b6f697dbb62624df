import os

import pytest

from streamflow.video import native
from tests.conftest import missing
from tests.video.conftest import file_of_kind  # noqa: F401


@pytest.fixture(autouse=True)
def native_core():
    if native.support().no_decoder:
        missing(f"the native core ({native.describe()})")


@pytest.fixture(params=["fastest", "portable"])
def each_kernel_set(request, native_core):
    native.core.choose_kernels(request.param == "portable")
    yield
    native.core.choose_kernels(os.environ.get("STREAMFLOW_NATIVE") == "portable")
