import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_MODE="offline", OMP_NUM_THREADS="1")
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real ASSISTments files that KTBENCH_REAL_DATA names."""
    if "KTBENCH_REAL_DATA" not in os.environ:
        pytest.skip("KTBENCH_REAL_DATA is not set")
    return Path(os.environ["KTBENCH_REAL_DATA"])


def pytest_collection_modifyitems(items):
    # Real data makes the longest tests; started last, they would leave the other core idle.
    longest = {item.path for item in items if "real_data" in item.fixturenames}
    items.sort(key=lambda item: item.path not in longest)
