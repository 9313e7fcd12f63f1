import pytest
from dask_cluster import running_cluster
from jupyter_lab import running_lab


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """One JupyterLab per test module: Playwright holds the thread's event loop for as long as it is open."""
    with running_lab(tmp_path_factory.mktemp("lab")) as started:
        yield started


@pytest.fixture(scope="module")
def dask_client():
    with running_cluster() as client:
        yield client
