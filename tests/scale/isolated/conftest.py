import os
from pathlib import Path

import pytest

from tests.footage import make_video
from tests.scale import namespaces
from tests.soak.faults import deadly_environment

if not namespaces.inside():
    pytest.skip("run tests/scale/test_isolated.py, which gives these a network of their own", allow_module_level=True)

os.environ |= {
    "PYTHONPATH": str(Path(__file__).parents[3]),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at its default of 15, workers starve beside the other tests
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes Ray's nodes use the loopback address
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "reader",
    "AWS_SECRET_ACCESS_KEY": "s3cret",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",  # any port is free, since the network is ours alone
    "AWS_DEFAULT_REGION": "us-east-1",
    "no_proxy": "*",
}


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for number, length in enumerate([40, 13, 70, 29]):
        make_video(folder / f"{number}.mp4", length, start=100 * number)
    return folder


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two nodes with a CPU each, and a head node with none, like a GPU host. Workers crash on opening `deadly.mp4`."""
    import ray
    from ray.cluster_utils import Cluster

    os.environ |= deadly_environment("deadly.mp4", tmp_path_factory.mktemp("site"))
    quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    cluster = Cluster()
    cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=quick_to_notice)
    cluster.add_node(num_cpus=1)
    cluster.add_node(num_cpus=1)
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()
