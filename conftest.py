"""What holds for everything pytest runs here: the tests, the package's doctests and the notebooks."""

import os

import pytest


def pytest_configure(config):
    config.option.nbval_sanitize_with = str(config.rootpath / "tests" / "nbval_sanitize.cfg")
    os.environ["TQDM_DISABLE"] = "1"  # On a slow machine, a progress bar would be one more output of a cell.


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Flows write to ./journals by default, so each test starts in an empty folder of its own."""
    monkeypatch.chdir(tmp_path)
