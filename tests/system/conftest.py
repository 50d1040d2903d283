import pytest

from tests.system.hosts import two_hosts
from tests.system.small_run import metrics_on_one_node


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    return metrics_on_one_node(tmp_path_factory.mktemp("reference"))
