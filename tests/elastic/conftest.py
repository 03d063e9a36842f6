import contextlib

import pytest


@pytest.fixture
def cluster(tmp_path):
    from tests.elastic.cluster import Cluster  # It skips the test where torchft has no wheel.

    with contextlib.closing(Cluster(tmp_path)) as cluster:
        yield cluster
