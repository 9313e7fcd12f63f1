import pytest

from simulation.fake_disk import scratch_root


@pytest.fixture
def root():
    with scratch_root() as path:
        yield path
