import pytest

import ktbench
from tests.handoff.chains import begin


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    """The path of a model that has learned the first school. Tests leave it as it is."""
    path = tmp_path_factory.mktemp("models") / "first.ktb"
    begin(to=path)
    return path


@pytest.fixture(scope="session")
def model(first):
    return ktbench.load_model(first)
